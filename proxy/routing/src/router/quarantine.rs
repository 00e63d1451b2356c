//! Finds the request that kills replicas among the bystanders that die with it.
//!
//! Such a request takes about as long to kill each replica, whereas a bystander meets deaths at any
//! point. A request whose two deaths came after similar delays is a suspect. Suspects wait until
//! replicas have stopped dying and then run apart from each other, so that one more death names one.

use super::{Attempt, Router, Tracked};
use crate::{Refusal, RequestId, Seconds, UpstreamId};

/// A death this soon after a request arrives, before its first token, may be its doing.
const CLOSELY_FOLLOWS: Seconds = 5.0;
/// A death this soon is seldom chance, so two of them need no third.
const AT_ONCE: Seconds = 0.5;
/// Time for deaths that share a cause to happen, and for all their requests to be reported.
const SETTLES_WITHIN: Seconds = 0.25;
/// After this, suspects that have not had their turn go on like any other request.
const LONGEST_HOLD: Seconds = 15.0;
const MOST_DEATHS: usize = 6;

/// The deaths that closely followed one request.
#[derive(Debug, Default)]
pub(super) struct Deaths {
    /// From each placement to the death.
    delays: Vec<Seconds>,
    /// When the last one happened, and where.
    last: Option<(Seconds, UpstreamId)>,
    /// The last death left other suspects too.
    has_company: bool,
    /// It must not be placed yet.
    pub is_held: bool,
}

impl Deaths {
    pub fn is_suspect(&self) -> bool {
        match self.delays[..] {
            [] | [_] => false,
            [first, second] => first.max(second) <= 2.0 * first.min(second) + 0.1,
            _ => true,
        }
    }

    /// Whether the delays are as close as a request's own work would make them.
    fn are_alike(&self) -> bool {
        self.delays.iter().all(|delay| *delay >= 0.85 * self.longest_delay() - 0.05)
    }

    fn longest_delay(&self) -> Seconds {
        self.delays.iter().copied().fold(0.0, f64::max)
    }
}

/// The one suspect that a replica is running.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Isolated {
    request: RequestId,
    /// By then it would have killed the replica.
    until: Seconds,
}

impl Router {
    /// Notes that a replica died before it had answered.
    pub(super) fn note_death(
        &mut self,
        id: RequestId,
        attempt: &Attempt,
        was_isolated: bool,
        now: Seconds,
    ) -> Result<(), Refusal> {
        let delay = now - attempt.placed_at;
        if delay >= CLOSELY_FOLLOWS {
            return Ok(());
        }
        let deaths = &mut self.requests[id.0].deaths;
        deaths.delays.push(delay);
        if was_isolated || deaths.delays.len() >= MOST_DEATHS {
            return Err(Refusal::PoisonRequest);
        }
        deaths.last = Some((now, self.upstreams[attempt.slot].id));
        deaths.has_company = false;
        deaths.is_held = deaths.is_suspect() || delay < AT_ONCE;
        Ok(())
    }

    /// Returns whether `id` was the one suspect on `slot`, which it no longer is.
    pub(super) fn end_isolation(&mut self, id: RequestId, slot: usize) -> bool {
        self.upstreams[slot].isolated.take_if(|isolated| isolated.request == id).is_some()
    }

    /// Lets go, isolates or refuses each held request whose time has come.
    pub(super) fn review_held(&mut self, waiting: &[RequestId], now: Seconds) {
        let held = waiting.iter().copied().filter(|id| self.requests[id.0].deaths.is_held);
        let (suspects, others): (Vec<_>, Vec<_>) =
            held.partition(|id| self.requests[id.0].deaths.is_suspect());
        for id in others {
            let deaths = &mut self.requests[id.0].deaths;
            deaths.is_held = deaths.last.is_some_and(|(at, _)| now - at < SETTLES_WITHIN);
        }
        if suspects.is_empty() {
            return;
        }
        let losses = self.upstreams.iter().filter_map(|(_, upstream)| upstream.health.lost_at);
        let last_loss = losses.fold(Seconds::NEG_INFINITY, f64::max);
        let mut has_room = true;
        for &id in &suspects {
            self.requests[id.0].deaths.has_company |= suspects.len() > 1;
            let tracked = &self.requests[id.0];
            let Some((at, upstream)) = tracked.deaths.last else { continue };
            let is_alone = !tracked.deaths.has_company;
            if now - at < SETTLES_WITHIN {
                continue;
            }
            // A request that only breaks its own connection takes no bystanders with it.
            let has_survived = self
                .slot_of(upstream)
                .is_some_and(|slot| self.upstreams[slot].health.has_survived(at));
            if tracked.deaths.longest_delay() < AT_ONCE && (is_alone || has_survived) {
                self.refuse(id, Refusal::PoisonRequest);
            } else if is_alone
                && tracked.deaths.are_alike()
                && self.healthy_choices(tracked).nth(1).is_none()
            {
                // The last replica is not risked on the only suspect: it waits for a second.
            } else if now - at >= LONGEST_HOLD.min(self.settings.queue_timeout.as_secs_f64() / 2.0)
            {
                self.requests[id.0].deaths.is_held = false;
            } else if has_room && now - at.max(last_loss) >= CLOSELY_FOLLOWS {
                has_room = self.isolate(id, now);
            }
        }
    }

    /// Places it where no other suspect is, if there is such a replica.
    fn isolate(&mut self, id: RequestId, now: Seconds) -> bool {
        let tracked: &Tracked = &self.requests[id.0];
        let is_free = |slot: usize| self.upstreams[slot].isolated.is_none_or(|it| now >= it.until);
        let Some((slot, basis)) = self.choose_among(tracked, is_free) else { return false };
        let until = now + (2.0 * tracked.deaths.longest_delay() + 0.25).min(CLOSELY_FOLLOWS);
        let is_shared = !is_free(slot);
        self.requests[id.0].deaths.is_held = false;
        self.place(id, slot, basis, now);
        self.upstreams[slot].isolated = (!is_shared).then_some(Isolated { request: id, until });
        true
    }
}
