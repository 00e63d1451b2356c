//! Tells a frozen replica from a slow one, by how long it has been silent and what else it shows.

use crate::Seconds;

/// An engine shows no work until its step ends, and a step takes in about this much prompt.
const MOST_BYTES_IN_A_STEP: u64 = 16 << 10;
/// About ten tokens a second, which a large model on a few cores still reaches.
const SLOWEST_BYTES_PER_SECOND: f64 = 40.0;
/// How many times longer than its own record suggests a step may take.
const MARGIN: f64 = 3.0;
/// Requests that arrive later than this into a silence are not in the step that causes it.
const STEP_STARTS_WITHIN: Seconds = 1.0;

/// Why a silent replica is taken to be frozen. Silence alone is never enough: an answer that is
/// not streamed is silent until it is whole.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Evidence {
    CountersStill,
    ProbesStall,
    /// It takes no connections, so it can be asked nothing.
    Unreachable,
}

#[derive(Debug, Default)]
pub(crate) struct Silence {
    /// Time spent owing output since the last sign of work.
    lasted: Seconds,
    /// The value of `lasted` when the token counters were last seen standing still.
    counters_still_for: Seconds,
    unreachable_for: Seconds,
    /// The size of the requests that were unanswered as the silence began.
    step_bytes: u64,
    /// The longest silence that ended in work, and the largest request that was answered.
    longest: Seconds,
    largest_answered: u64,
}

impl Silence {
    pub fn end(&mut self) {
        self.longest = self.longest.max(self.lasted);
        self.restart();
    }

    /// Counts from zero again, although no work was seen.
    pub fn restart(&mut self) {
        (self.lasted, self.counters_still_for, self.unreachable_for) = (0.0, 0.0, 0.0);
    }

    pub fn answered(&mut self, bytes: u64) {
        self.largest_answered = self.largest_answered.max(bytes);
    }

    pub fn shorten(&mut self, by: Seconds) {
        self.lasted = (self.lasted - by).max(0.0);
        self.counters_still_for = self.counters_still_for.min(self.lasted);
    }

    pub fn counters_stood_still(&mut self) {
        self.counters_still_for = self.lasted;
    }

    pub fn lengthen(&mut self, elapsed: Seconds, unanswered_bytes: u64) {
        if self.lasted < STEP_STARTS_WITHIN {
            self.step_bytes = unanswered_bytes.min(MOST_BYTES_IN_A_STEP);
        }
        self.lasted += elapsed;
    }

    pub fn note_reach(&mut self, elapsed: Seconds, is_unreachable: bool) {
        self.unreachable_for = if is_unreachable { self.unreachable_for + elapsed } else { 0.0 };
    }

    pub fn evidence(&self, limit: Seconds, probes_stall: bool) -> Option<Evidence> {
        if self.unreachable_for >= limit {
            Some(Evidence::Unreachable)
        } else if self.counters_still_for >= limit && self.counters_still_for >= self.longest_step()
        {
            Some(Evidence::CountersStill)
        } else {
            (probes_stall && self.lasted >= limit).then_some(Evidence::ProbesStall)
        }
    }

    /// The longest that the step under way could take on this replica.
    fn longest_step(&self) -> Seconds {
        let at_worst = self.step_bytes as f64 / SLOWEST_BYTES_PER_SECOND;
        if self.largest_answered == 0 {
            return at_worst;
        }
        let times_larger = (self.step_bytes as f64 / self.largest_answered as f64).max(1.0);
        at_worst.min(MARGIN * self.longest * times_larger)
    }
}
