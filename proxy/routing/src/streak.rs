//! A replica's failures since its last success, sorted by how sure it is that they are its own.

use crate::Seconds;

const FAILURES_TO_EJECT: u32 = 3;
/// Higher, since nothing shows that those requests would have done better elsewhere.
const UNTESTED_TO_EJECT: u32 = 5;
const UNTESTED_REMEMBERED_FOR: Seconds = 60.0;

/// Names one streak, so that a verdict which arrives after the streak has ended is ignored.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct StreakId(u64);

#[derive(Debug, Default)]
pub(crate) struct Streak {
    id: StreakId,
    /// Failures known to be the replica's.
    confirmed: u32,
    /// Failures whose requests are being tried on another replica.
    pending: u32,
    /// Failures of requests that could not be tried again.
    untested: u32,
    last_untested_at: Option<Seconds>,
}

impl Streak {
    pub fn id(&self) -> StreakId {
        self.id
    }

    pub fn end(&mut self) {
        let id = StreakId(self.id.0 + 1);
        *self = Self { id, last_untested_at: self.last_untested_at, ..Self::default() };
    }

    pub fn add_pending(&mut self) {
        self.pending += 1;
    }

    pub fn remove_pending(&mut self, id: StreakId) {
        self.pending -= u32::from(id == self.id);
    }

    pub fn has_pending(&self) -> bool {
        self.pending > 0
    }

    /// Whether the pending failures would eject the replica if they were confirmed.
    pub fn may_eject(&self) -> bool {
        self.has_pending() && self.confirmed.saturating_add(self.pending) >= FAILURES_TO_EJECT
    }

    /// Returns whether the streak is long enough for an ejection.
    pub fn add_confirmed(&mut self) -> bool {
        self.confirmed = self.confirmed.saturating_add(1);
        self.confirmed >= FAILURES_TO_EJECT
    }

    /// Returns whether the streak is long enough for an ejection.
    pub fn add_untested(&mut self, now: Seconds) -> bool {
        self.untested = self.untested.saturating_add(1);
        self.last_untested_at = Some(now);
        self.untested >= UNTESTED_TO_EJECT
    }

    pub fn had_untested_lately(&self, now: Seconds) -> bool {
        self.last_untested_at.is_some_and(|at| now - at < UNTESTED_REMEMBERED_FOR)
    }
}
