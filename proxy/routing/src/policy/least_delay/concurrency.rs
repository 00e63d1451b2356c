//! Infers how many requests an engine runs at once, which no engine reports.

use super::estimates::HardwareEstimates;
use crate::Seconds;

/// A limit is inferred when requests wait although the engine is running the most that it ever has.
/// A false limit does not last: one request beyond it may always be sent, and it lapses unless
/// requests keep being seen to wait.
#[derive(Debug, Default)]
pub(super) struct ConcurrencyLimit {
    most_seen: u32,
    limit: Option<u32>,
    valid_until: Seconds,
}

impl ConcurrencyLimit {
    /// How long a limit stays valid for each second that requests were seen to wait.
    const VALIDITY_PER_SECOND: Seconds = 100.0;
    const MAX_VALIDITY: Seconds = 600.0;

    /// `blocked_for` is the time that this observation stands for if requests were waiting, else 0.
    pub fn observe(&mut self, running: u32, blocked_for: Seconds, now: Seconds) {
        self.most_seen = self.most_seen.max(running);
        self.limit = self.limit.filter(|&limit| running <= limit && now < self.valid_until);
        if blocked_for > 0.0
            && running > 0
            && running.saturating_add(running / 32) >= self.most_seen
        {
            let from = if self.limit.is_some() { self.valid_until } else { now };
            self.valid_until =
                (from + Self::VALIDITY_PER_SECOND * blocked_for).min(now + Self::MAX_VALIDITY);
            self.limit = self.limit.max(Some(running));
        }
    }

    /// Gauges are read seldom, and a request in them may be waiting only for the step to end. So
    /// they count only if the same large maximum recurs, or if first tokens are overdue too.
    pub fn observe_gauges(&mut self, running: u32, waiting: u32, is_overdue: bool, now: Seconds) {
        let recurs = running == self.most_seen && running >= 16;
        let is_blocked = (recurs && waiting > 0) || (is_overdue && waiting > 1);
        self.observe(running, if is_blocked { 0.2 } else { 0.0 }, now);
    }

    pub fn own_limit(&self) -> Option<u32> {
        self.limit
    }

    /// Upstreams tend to be set up alike, so the fleet's limit applies until this upstream exceeds
    /// it.
    pub fn limit(&self, fleet: &HardwareEstimates) -> Option<u32> {
        self.limit.or(fleet.max_running.filter(|&limit| self.most_seen <= limit))
    }
}
