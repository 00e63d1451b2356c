//! A replica's failures since its last success, sorted by how sure it is that they are its own.

const FAILURES_TO_EJECT: u32 = 3;
/// Higher, since nothing shows that those requests would have done better elsewhere.
const UNTESTED_TO_ACT: u32 = 5;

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
    /// The key of the first of those, and whether any had another.
    untested_key: u64,
    has_several_keys: bool,
    /// How often that one key has been kept off the replica.
    pub key_exclusions: u32,
}

/// Whose requests a long streak of untested failures is made of.
pub(crate) enum Sufferers {
    OneKey,
    SeveralKeys,
}

impl Streak {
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

    /// Whether the pending failures would eject the replica if they were confirmed.
    pub fn may_eject(&self) -> bool {
        self.has_pending() && self.confirmed.saturating_add(self.pending) >= FAILURES_TO_EJECT
    }

    /// Returns whether the streak is long enough for an ejection.
    pub fn add_confirmed(&mut self) -> bool {
        self.confirmed = self.confirmed.saturating_add(1);
        self.confirmed >= FAILURES_TO_EJECT
    }

    /// `None` until the streak is long enough to act on.
    pub fn add_untested(&mut self, key: u64) -> Option<Sufferers> {
        if self.untested == 0 {
            self.untested_key = key;
        }
        self.has_several_keys |= key != self.untested_key;
        self.untested = self.untested.saturating_add(1);
        let sufferers =
            if self.has_several_keys { Sufferers::SeveralKeys } else { Sufferers::OneKey };
        (self.untested >= UNTESTED_TO_ACT).then_some(sufferers)
    }

    pub fn has_untested(&self) -> bool {
        self.untested > 0
    }
}
