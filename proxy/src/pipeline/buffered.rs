//! An upstream's response, or the start of one, in memory.

use crate::transport::{ContentKind, HeaderLines, Reservation};

pub struct BufferedResponse<'m> {
    pub status: u16,
    pub content_kind: ContentKind,
    /// The headers that go on to the client.
    pub headers: HeaderLines,
    pub body: Vec<u8>,
    pub is_complete: bool,
    pub reservation: Reservation<'m>,
}

impl BufferedResponse<'_> {
    /// Whether the status says that the upstream has no such route or model.
    pub fn lacks_route(&self) -> bool {
        matches!(self.status, 300..=399 | 404 | 405 | 501)
    }
}
