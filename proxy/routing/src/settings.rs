//! The router's settings, which the operator configures.

use std::time::Duration;

use plimsoll_protocol::Priority;

use crate::PolicyKind;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RouterSettings {
    pub policy: PolicyKind,
    pub max_queued: usize,
    pub queue_timeout: Duration,
    /// How many upstreams may start a request and fail it. Those that never took the request do not
    /// count.
    pub max_attempts: u32,
    /// How long an upstream may hold requests with no sign of work before they are moved.
    pub frozen_after: Duration,
    /// The highest priority that any key has. Upstreams keep room for it even while it sends nothing.
    pub top_priority: Priority,
}

impl Default for RouterSettings {
    fn default() -> Self {
        Self {
            policy: PolicyKind::LeastLoaded,
            max_queued: 1024,
            queue_timeout: Duration::from_secs(60),
            max_attempts: 3,
            frozen_after: Duration::from_secs(20),
            top_priority: Priority::Normal,
        }
    }
}
