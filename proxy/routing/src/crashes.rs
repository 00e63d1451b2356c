//! The evidence that a request crashes upstreams, which `router/quarantine.rs` acts on.

use crate::{RequestId, Seconds, UpstreamId};

/// The crashes of upstreams that came soon after one request was placed on them.
#[derive(Debug, Clone, Default)]
pub(crate) struct CrashHistory {
    /// The time from each placement to its crash.
    pub delays: Vec<Seconds>,
    /// When and where the last crash happened.
    pub last: Option<(Seconds, UpstreamId)>,
    /// The last crash left other suspects too.
    pub has_other_suspects: bool,
    /// The request must not be placed yet.
    pub is_quarantined: bool,
}

impl CrashHistory {
    pub fn is_suspect(&self) -> bool {
        match self.delays[..] {
            [] | [_] => false,
            [first, second] => first.max(second) <= 2.0 * first.min(second) + 0.1,
            _ => true,
        }
    }

    /// Whether the delays are as close to each other as they would be if the request's own work
    /// caused the crashes.
    pub fn are_alike(&self) -> bool {
        self.delays.iter().all(|delay| *delay >= 0.85 * self.longest_delay() - 0.05)
    }

    pub fn longest_delay(&self) -> Seconds {
        self.delays.iter().copied().fold(0.0, f64::max)
    }
}

/// The one suspect that an upstream is running.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Isolation {
    pub request: RequestId,
    /// By this time a poison request would have crashed the upstream.
    pub until: Seconds,
}
