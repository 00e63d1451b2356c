//! How an attempt can end, and why the router can refuse a request.

use std::fmt;
use std::time::Duration;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Success,
    /// The upstream rejected the request with a 4xx, which says nothing about the upstream's
    /// health.
    Rejected,
    /// The client left.
    Cancelled,
    /// The request goes on elsewhere, under the lease that [`try_move`](crate::Lease::try_move) gave.
    Moved,
    Failed(Failure),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// No connection could be made, so the upstream never saw the request.
    Connect,
    /// The connection broke after the request was sent.
    Disconnected,
    Timeout,
    /// A 5xx response, an error event or a malformed response, which the request may have caused.
    Error,
    /// A response that no request could have caused, such as a refusal of the proxy's own key.
    Invalid,
    /// The upstream lacks the route or the model.
    Unsupported,
    /// The upstream cannot continue this one stream, as when it has another chat template.
    Unfit,
    /// The upstream responded with 429 or 503.
    Busy,
    /// The router evicted the request.
    Frozen,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub fault: Fault,
    /// Shown to the operator as the reason for the upstream's state.
    pub detail: String,
}

impl Failure {
    pub fn new(fault: Fault, detail: impl Into<String>) -> Self {
        Self { fault, detail: detail.into() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    QueueFull {
        retry_after: Duration,
    },
    /// The request waited in the queue for as long as it may.
    Deadline {
        cause: String,
    },
    UnknownModel {
        known: Vec<String>,
    },
    /// There will be no further attempt, so the client gets the cause of the last failure.
    RetriesExhausted,
    /// Upstreams crashed or disconnected just after receiving the request, too often for chance.
    PoisonRequest,
    /// The request should ask for the fallback with this `index`. It `may_return` if its own model is
    /// only down.
    Fallback {
        index: usize,
        may_return: bool,
    },
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::QueueFull { .. } => f.write_str("no replica can take the request now, and the queue is full"),
            Self::Deadline { cause } => write!(f, "the request waited too long in the queue: {cause}"),
            Self::UnknownModel { known } => write!(f, "no replica serves this model; the models are: {}", known.join(", ")),
            Self::RetriesExhausted => f.write_str("no further replica could be tried"),
            Self::Fallback { .. } => f.write_str("only another model can serve the request"),
            Self::PoisonRequest => f.write_str("several replicas died or broke off just after receiving this request, so it was not sent to another"),
        }
    }
}

impl std::error::Error for Refusal {}
