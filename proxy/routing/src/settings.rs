//! What the operator configures.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PolicyKind {
    /// Fewest requests, ours and others', per unit of weight.
    #[default]
    LeastLoaded,
    /// Least delay added for everyone, holding requests until a replica can start them.
    LeastDelay,
    /// Each in turn, in proportion to weight.
    RoundRobin,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RouterSettings {
    pub policy: PolicyKind,
    pub max_queued: usize,
    pub queue_timeout: Duration,
    /// How many replicas may start a request and fail it. Those that never took it do not count.
    pub max_attempts: u32,
    /// How long a replica may hold requests with no sign of work before they are moved.
    pub frozen_after: Duration,
}

impl Default for RouterSettings {
    fn default() -> Self {
        Self {
            policy: PolicyKind::default(),
            max_queued: 1024,
            queue_timeout: Duration::from_secs(60),
            max_attempts: 3,
            frozen_after: Duration::from_secs(20),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct UpstreamSpec {
    /// An upstream keeps its id, counts and health across fleet changes while this stays the same.
    pub identity: String,
    /// Positive.
    pub weight: f64,
    pub max_in_flight: Option<u32>,
}

impl UpstreamSpec {
    pub fn new(identity: impl Into<String>) -> Self {
        Self { identity: identity.into(), weight: 1.0, max_in_flight: None }
    }
}
