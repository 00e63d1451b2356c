//! What the router is told about a request, and what it answers.

use std::fmt;
use std::time::Duration;

use crate::{Fingerprint, Seconds, UpstreamId};

/// Names a request from [`Router::admit`](crate::Router::admit) until
/// [`Router::end`](crate::Router::end), after which it is reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) usize);

impl RequestId {
    /// Small and dense, for keeping data beside the router's.
    pub fn index(self) -> usize {
        self.0
    }
}

#[derive(Debug, Clone)]
pub struct RoutingRequest {
    /// A request that names no model goes anywhere.
    pub model: Option<String>,
    /// Stands for the client's API key; the queue is shared fairly between keys.
    pub key: u64,
    pub prompt: Option<Fingerprint>,
    /// The replica that holds state this request needs. Ignored once that replica is down or gone,
    /// or has died or frozen under the request.
    pub pin: Option<UpstreamId>,
    pub streamed: bool,
    /// False for requests that are not load, such as tokenizing. They ignore `max_in_flight`.
    pub counted: bool,
    pub max_tokens: Option<u32>,
    /// Stands for the path, which not every replica may serve.
    pub route: u64,
    pub body_bytes: u64,
}

impl Default for RoutingRequest {
    fn default() -> Self {
        Self {
            model: None,
            key: 0,
            prompt: None,
            pin: None,
            streamed: false,
            counted: true,
            max_tokens: None,
            route: 0,
            body_bytes: 0,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TokenUsage {
    pub prompt_tokens: u64,
    pub cached_tokens: Option<u64>,
    pub completion_tokens: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Success,
    /// The replica blamed the request (4xx), which says nothing about the replica's health.
    Rejected,
    /// The client left.
    Cancelled,
    Failed(Failure),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// No connection could be made, so the replica never saw the request.
    Connect,
    /// The connection broke after the request was sent.
    Disconnected,
    Timeout,
    /// A 5xx answer, an error event or a malformed answer, which the request may have caused.
    Error,
    /// An answer that no request could have caused, such as a refusal of the proxy's own key.
    Invalid,
    /// The replica lacks the route or the model.
    Unsupported,
    /// 429 or 503.
    Busy,
    /// The router asked for the request to be moved.
    Frozen,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub fault: Fault,
    /// Shown to the operator as the reason for the replica's state.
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
    /// It waited in the queue as long as it may.
    Deadline {
        cause: String,
    },
    UnknownModel {
        known: Vec<String>,
    },
    /// There will be no further attempt: answer with the cause of the last failure.
    RetriesExhausted,
    /// Replicas died or broke off just after receiving it, too often for chance.
    PoisonRequest,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::QueueFull { .. } => f.write_str("no replica can take the request now, and the queue is full"),
            Self::Deadline { cause } => write!(f, "the request waited too long in the queue: {cause}"),
            Self::UnknownModel { known } => write!(f, "no replica serves this model; the models are: {}", known.join(", ")),
            Self::RetriesExhausted => f.write_str("no further replica could be tried"),
            Self::PoisonRequest => f.write_str("several replicas died or broke off just after receiving this request, so it was not sent to another"),
        }
    }
}

impl std::error::Error for Refusal {}

/// Why a request went where it did.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Placement {
    pub basis: PlacementReason,
    /// The replica's load before this request, ours and others'.
    pub load: f32,
    /// Time spent in the proxy's queue before this attempt.
    pub waited: Seconds,
    /// Counts from 1.
    pub attempt: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PlacementReason {
    LeastLoaded,
    RoundRobin,
    LeastDelay {
        cached_share: f32,
        first_token_in: f32,
    },
    Pinned,
    /// No healthy replica was left.
    LastResort,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.basis {
            PlacementReason::LeastLoaded => f.write_str("least loaded")?,
            PlacementReason::RoundRobin => f.write_str("next in turn")?,
            PlacementReason::LeastDelay { cached_share, first_token_in } => {
                write!(
                    f,
                    "least delay: {:.0}% cached, first token expected in {first_token_in:.2} s",
                    cached_share * 100.0
                )?;
            }
            PlacementReason::Pinned => f.write_str("holds the previous response")?,
            PlacementReason::LastResort => f.write_str("no healthy replica was left")?,
        }
        write!(f, " (load {:.0})", self.load)?;
        if self.waited >= 0.005 {
            write!(f, ", after {:.2} s in the queue", self.waited)?;
        }
        if self.attempt > 1 {
            write!(f, ", attempt {}", self.attempt)?;
        }
        Ok(())
    }
}
