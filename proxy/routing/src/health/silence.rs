//! A watchdog that tells a frozen upstream from a slow one, by how long it has been silent and by
//! what its probes and gauges show.

use crate::Seconds;

/// An engine shows no work until its step ends, and a step takes in about this much prompt.
const MAX_STEP_BYTES: u64 = 16 << 10;
/// About ten tokens a second, which a large model on a few cores still reaches.
const SLOWEST_BYTES_PER_SECOND: f64 = 40.0;
/// A step may take this many times longer than the upstream's past silences suggest.
const MARGIN: f64 = 3.0;
/// Requests that arrive later than this into a silence are not in the step that causes it.
const STEP_STARTS_WITHIN: Seconds = 1.0;

/// Why a silent upstream is taken to be frozen. Silence alone is never enough: a response that is
/// not streamed is silent until it is whole.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum FreezeEvidence {
    CountersStill,
    ProbesStall,
    /// The upstream takes no connections, so there are no probes or gauges to go by.
    Unreachable,
}

#[derive(Debug, Default)]
pub(crate) struct SilenceDetector {
    /// How long the upstream has owed output since its last sign of work.
    lasted: Seconds,
    /// The value of `lasted` when the token counters were last seen standing still.
    counters_still_for: Seconds,
    unreachable_for: Seconds,
    /// The size of the requests that were awaiting a response as the silence began.
    step_bytes: u64,
    /// The longest silence that ended in work.
    longest: Seconds,
    largest_served: u64,
}

impl SilenceDetector {
    pub fn end(&mut self) {
        self.longest = self.longest.max(self.lasted);
        self.restart();
    }

    /// Times the silence from zero again, although no work was seen.
    pub fn restart(&mut self) {
        (self.lasted, self.counters_still_for, self.unreachable_for) = (0.0, 0.0, 0.0);
    }

    pub fn responded(&mut self, bytes: u64) {
        self.largest_served = self.largest_served.max(bytes);
    }

    pub fn shorten(&mut self, by: Seconds) {
        self.lasted = (self.lasted - by).max(0.0);
        self.counters_still_for = self.counters_still_for.min(self.lasted);
    }

    pub fn counters_stood_still(&mut self) {
        self.counters_still_for = self.lasted;
    }

    pub fn lengthen(&mut self, elapsed: Seconds, awaiting_bytes: u64) {
        if self.lasted < STEP_STARTS_WITHIN {
            self.step_bytes = awaiting_bytes.min(MAX_STEP_BYTES);
        }
        self.lasted += elapsed;
    }

    pub fn note_reach(&mut self, elapsed: Seconds, is_unreachable: bool) {
        self.unreachable_for = if is_unreachable { self.unreachable_for + elapsed } else { 0.0 };
    }

    pub fn evidence(&self, limit: Seconds, probes_stall: bool) -> Option<FreezeEvidence> {
        if self.unreachable_for >= limit {
            Some(FreezeEvidence::Unreachable)
        } else if self.counters_still_for >= limit && self.counters_still_for >= self.longest_step()
        {
            Some(FreezeEvidence::CountersStill)
        } else {
            (probes_stall && self.lasted >= limit).then_some(FreezeEvidence::ProbesStall)
        }
    }

    /// The longest that the step under way could take on this upstream.
    fn longest_step(&self) -> Seconds {
        let at_worst = self.step_bytes as f64 / SLOWEST_BYTES_PER_SECOND;
        if self.largest_served == 0 {
            return at_worst;
        }
        let times_larger = (self.step_bytes as f64 / self.largest_served as f64).max(1.0);
        at_worst.min(MARGIN * self.longest * times_larger)
    }
}
