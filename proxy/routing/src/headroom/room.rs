//! Whether an upstream has room for a held request, and what a higher priority would meet there.

use plimsoll_protocol::Priority;

use super::plateau::FIRST_LEVEL;
use super::upstream::{RequestSize, UpstreamHeadroom};
use crate::Seconds;

/// Lower priorities obstruct an upstream once they delay a request by this much.
const OBSTRUCTION: Seconds = 0.25;
/// The delay that stands for an upstream which may be full.
const FULL_DELAY: Seconds = 2.0;
/// The KV cache keeps room for this many of the longest prompt of a higher priority, so that such
/// prompts can start, and stay cached between turns. That takes at most the given share of it.
const RESERVED_PROMPTS: f64 = 3.0;
const MAX_RESERVED_SHARE: f64 = 0.5;
/// Requests that are not streamed may exceed the most that the engine was seen to run by this factor
/// and this number. An upstream may always have the first few.
const UNCONFIRMED_FACTOR: f64 = 1.25;
const UNCONFIRMED_REQUESTS: f64 = 2.0;

/// The delay up to which an upstream is sent more of a held priority, and the share of its ceiling
/// that it may fill. Low has less of both, so that normal finds room.
fn limits(priority: Priority) -> (Seconds, f64) {
    if priority == Priority::Low { (0.1, 0.88) } else { (0.2, 0.94) }
}

/// Whether a held request may be sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Room {
    None,
    /// The request may obstruct the upstream.
    Risky,
    /// The request tries a lapsed ceiling again, and so is likely to fill the upstream.
    Probe,
    Ample,
}

impl UpstreamHeadroom {
    /// `rounding`, in [0, 1), is added to each share of a limit before that is rounded down.
    pub fn room(&self, priority: Priority, size: RequestSize, rounding: f64, now: Seconds) -> Room {
        let (held, (target_delay, share)) = (self.held(), limits(priority));
        let is_idle = held.requests < 1.0;
        if !is_idle && self.delay(now) >= target_delay {
            return Room::None;
        }
        let ceiling = self.ceiling.get();
        let is_within = |count: f64, limit: f64| count + 1.0 <= share * limit + rounding;
        // No prompt counts for more than half the limit, so none waits for the upstream to empty.
        let byte_limit = self.byte_limit(priority, share, now);
        let has_bytes = held.bytes + size.bytes.min(byte_limit) / 2.0 <= byte_limit;
        let fits = has_bytes && is_within(held.requests, ceiling.requests);
        let may_exceed = self.ceiling.has_lapsed(now) && (has_bytes || !self.ceiling.knows_cache());
        let is_open = (fits || may_exceed)
            && self.ceiling.cache_share(held.bytes, self.output_tokens()) < share
            && self.max_in_flight.is_none_or(|cap| is_within(self.own_requests(), cap.into()))
            && (size.is_streamed || self.takes_unstreamed(now));
        let is_risky = if size.is_streamed {
            self.first_tokens.delay_from(size.work) > OBSTRUCTION
        } else {
            self.pacer.delay_from(size.work) > OBSTRUCTION || self.is_unconfirmed(1.0, now)
        };
        if !is_open && !is_idle {
            Room::None
        } else if !fits && !is_idle {
            Room::Probe
        } else if !fits || is_risky || self.is_at_limit(1.0) {
            Room::Risky
        } else {
            Room::Ample
        }
    }

    /// The seconds that a prompt of `bytes` may wait for those before it, and for room.
    pub fn worst_delay(&self, bytes: f64, now: Seconds) -> Seconds {
        let may_be_full =
            self.is_full(bytes) || self.unstreamed > 0 && self.is_unconfirmed(1.0, now);
        self.delay(now) + if may_be_full { FULL_DELAY } else { 0.0 }
    }

    /// Whether requests below `priority` would hold up one of that priority.
    pub fn is_obstructed(&self, priority: Priority, now: Seconds) -> bool {
        let from_lower = self.first_tokens.work_below(priority) + self.pacer.delay(now);
        // An upstream that runs all it has counts as clear. Otherwise each one would be obstructed
        // at the most that it has run so far, and none could be sent more.
        self.has_below(priority)
            && (self.is_full(0.0)
                || self.unstreamed > 0 && self.is_unconfirmed(0.0, now)
                || self.delay(now).min(from_lower) > OBSTRUCTION)
    }

    fn byte_limit(&self, priority: Priority, share: f64, now: Seconds) -> f64 {
        let higher = Priority::ALL[..priority as usize].iter().map(|&it| self.longest(it, now));
        let (all, longest) = (self.ceiling.get().bytes, higher.fold(0.0, f64::max));
        (all - RESERVED_PROMPTS * longest).max((1.0 - MAX_RESERVED_SHARE) * all).min(share * all)
    }

    fn is_full(&self, bytes: f64) -> bool {
        self.is_at_limit(0.0) || self.held().bytes + bytes >= self.ceiling.get().bytes
    }

    /// Whether `more` requests would leave it no place for another.
    fn is_at_limit(&self, more: f64) -> bool {
        self.held().requests + more >= self.ceiling.get().requests
            || self.max_in_flight.is_some_and(|cap| self.own_requests() + more >= cap.into())
    }

    /// Whether gauges have yet to show the engine taking the requests that it has, and `more`.
    fn is_unconfirmed(&self, more: f64, now: Seconds) -> bool {
        self.ceiling.has_gauges(now)
            && self.held().requests + more >= self.ceiling.confirmed() + 1.0
    }

    /// Nothing shows at once that a request which is not streamed has to wait, so few are risked.
    fn takes_unstreamed(&self, now: Seconds) -> bool {
        if self.ceiling.is_observed(now) {
            let limit = UNCONFIRMED_FACTOR * self.ceiling.most_running() + UNCONFIRMED_REQUESTS;
            self.held().requests < limit.max(FIRST_LEVEL)
        } else {
            self.own_requests() < self.plateau.level()
        }
    }
}
