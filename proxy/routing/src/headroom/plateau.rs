//! Finds how many requests an upstream is worth sending at once, from whole responses alone.
//!
//! It is the last resort, for requests that are not streamed to an engine that reports nothing. The
//! search is hill climbing: the level rises while that gets more done, then falls while that loses nothing.

use crate::Seconds;

pub(super) const FIRST_LEVEL: f64 = 8.0;
const STEP_UP: f64 = 2.0;
const STEP_DOWN: f64 = 1.4;
/// A step changes the output by at least this factor, if it matters at all.
const MIN_GAIN: f64 = 1.06;
const RESPONSES_PER_LEVEL: f64 = 2.0;
const MIN_RESPONSES: f64 = 32.0;

#[derive(Debug, Clone, Copy)]
struct MeasuredLevel {
    level: f64,
    tokens_per_s: f64,
}

#[derive(Debug)]
pub(super) struct PlateauSearch {
    level: f64,
    is_falling: bool,
    previous: Option<MeasuredLevel>,
    /// Requests sent before this time met the change of level. `None` until one sent at this level ends.
    settled_at: Option<Seconds>,
    level_since: Seconds,
    /// Sums over the responses since then.
    responses: f64,
    tokens: f64,
    seconds_per_request: Seconds,
}

impl Default for PlateauSearch {
    fn default() -> Self {
        Self::from_level(FIRST_LEVEL, 0.0)
    }
}

impl PlateauSearch {
    /// A search that starts from a level that the upstream is known to run.
    pub fn from_level(level: f64, now: Seconds) -> Self {
        Self::at(level.floor().max(FIRST_LEVEL), false, None, now)
    }

    fn at(level: f64, is_falling: bool, previous: Option<MeasuredLevel>, now: Seconds) -> Self {
        Self {
            level,
            is_falling,
            previous,
            settled_at: None,
            level_since: now,
            responses: 0.0,
            tokens: 0.0,
            seconds_per_request: 0.0,
        }
    }

    /// The most requests to have in flight.
    pub fn level(&self) -> f64 {
        self.level
    }

    /// A response of `tokens` has come to a request that was sent as one of `load`. Returns the level
    /// at which the plateau starts, once that is found.
    pub fn responded(
        &mut self,
        tokens: f64,
        load: f64,
        sent_at: Seconds,
        now: Seconds,
    ) -> Option<f64> {
        let is_at_level = sent_at >= self.level_since && load + 0.5 >= 0.9 * self.level;
        if !is_at_level || sent_at < *self.settled_at.get_or_insert(now) {
            return None;
        }
        self.responses += 1.0;
        self.tokens += tokens;
        self.seconds_per_request += (now - sent_at) / load;
        if self.responses < MIN_RESPONSES.max(RESPONSES_PER_LEVEL * self.level) {
            return None;
        }
        self.step(self.tokens / self.seconds_per_request, now)
    }

    fn step(&mut self, tokens_per_s: f64, now: Seconds) -> Option<f64> {
        let (level, previous) = (self.level, self.previous);
        let gain = previous.map_or(MIN_GAIN, |previous| tokens_per_s / previous.tokens_per_s);
        if !self.is_falling && gain >= MIN_GAIN {
            let measured = MeasuredLevel { level, tokens_per_s };
            *self = Self::at(level * STEP_UP, false, Some(measured), now);
            return None;
        }
        let previous = previous?;
        let has_lost = self.is_falling && gain * MIN_GAIN < 1.0;
        let enough = if has_lost { previous.level } else { level.min(previous.level) };
        if has_lost || enough == 1.0 {
            *self = Self::at(enough, false, None, now);
            return Some(enough);
        }
        let best = MeasuredLevel { level: enough, tokens_per_s: previous.tokens_per_s };
        *self = Self::at((enough / STEP_DOWN).round().min(enough - 1.0), true, Some(best), now);
        None
    }
}
