//! The names by which the router knows requests and upstreams.

/// Names a request from [`Router::admit`](crate::Router::admit) until
/// [`Router::end`](crate::Router::end), after which it is reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) usize);

impl RequestId {
    /// A small, dense number, for keeping data about requests in a vector.
    pub fn index(self) -> usize {
        self.0
    }
}

/// Never reused, so that a late probe of a removed upstream cannot be taken for another's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct UpstreamId {
    pub(crate) serial: u64,
    /// The upstream's index in every table of this crate. Slots are reused.
    pub(crate) slot: usize,
}
