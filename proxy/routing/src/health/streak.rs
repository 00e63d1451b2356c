//! An upstream's consecutive failures, grouped by how certain it is that they are its fault.

const FAILURES_TO_EJECT: u32 = 3;
/// Untested failures need a longer streak, since nothing shows that their requests would have done
/// better elsewhere.
const UNTESTED_TO_ACT: u32 = 5;

/// Names one streak, so that a verdict which arrives after the streak has ended is ignored.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct StreakId(u64);

#[derive(Debug, Default)]
pub(crate) struct FailureStreak {
    id: StreakId,
    /// Failures known to be the upstream's fault.
    confirmed: u32,
    /// Failures whose requests are being tried on another upstream.
    pending: u32,
    /// Failures of requests that could not be tried again.
    untested: u32,
    /// The API key of the first untested failure.
    untested_key: u64,
    has_several_keys: bool,
    /// How often `untested_key` has been excluded from the upstream.
    pub key_exclusions: u32,
}

/// Whose requests a long streak of untested failures is made of.
pub(crate) enum AffectedKeys {
    OneKey,
    SeveralKeys,
}

impl FailureStreak {
    pub fn id(&self) -> StreakId {
        self.id
    }

    pub fn end(&mut self) {
        *self = Self { id: StreakId(self.id.0 + 1), ..Self::default() };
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

    /// Whether the pending failures would eject the upstream if they were confirmed.
    pub fn may_eject(&self) -> bool {
        self.has_pending() && self.confirmed.saturating_add(self.pending) >= FAILURES_TO_EJECT
    }

    /// Returns whether the streak is long enough for an ejection.
    pub fn add_confirmed(&mut self) -> bool {
        self.confirmed = self.confirmed.saturating_add(1);
        self.confirmed >= FAILURES_TO_EJECT
    }

    /// Returns `None` until the streak is long enough to act on.
    pub fn add_untested(&mut self, key: u64) -> Option<AffectedKeys> {
        if self.untested == 0 {
            self.untested_key = key;
        }
        self.has_several_keys |= key != self.untested_key;
        self.untested = self.untested.saturating_add(1);
        let affected =
            if self.has_several_keys { AffectedKeys::SeveralKeys } else { AffectedKeys::OneKey };
        (self.untested >= UNTESTED_TO_ACT).then_some(affected)
    }

    pub fn has_untested(&self) -> bool {
        self.untested > 0
    }
}
