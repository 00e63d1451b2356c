//! What becomes of a frozen replica, and of the requests that it holds.

use super::{Attempt, Decision, Router, Stage, Tracked};
use crate::silence::Evidence;
use crate::{RequestId, Seconds};

impl Router {
    /// Whether a new request could be served.
    pub fn is_ready(&self, now: Seconds) -> bool {
        let mut upstreams = self.upstreams.iter().map(|(_, upstream)| upstream);
        upstreams.any(|upstream| !upstream.is_frozen && upstream.describe(now).0.can_serve())
    }

    /// The request's client has stopped taking its answer, or has begun again. Meanwhile the
    /// replica owes it nothing.
    pub fn set_paused(&mut self, id: RequestId, paused: bool) {
        let tracked = &mut self.requests[id.0];
        let Stage::Placed(attempt) = &mut tracked.stage else { return };
        if tracked.request.counted && std::mem::replace(&mut attempt.is_paused, paused) != paused {
            attempt.has_paused = true;
            let count = &mut self.upstreams[attempt.slot].paused;
            *count = if paused { *count + 1 } else { *count - 1 };
        }
    }

    pub(super) fn evacuate(&mut self, slot: usize, evidence: Evidence, now: Seconds) {
        let limit = self.settings.frozen_after.as_secs_f64();
        let any_healthy = self.pools.slots(None).any(|it| self.standings.get(it).tier.is_healthy());
        let upstream = &mut self.upstreams[slot];
        upstream.silence.restart();
        // An unknown server may answer no probe while it works, and with none healthy, probes that
        // stall beside answers show a fault in the probes.
        let probes_mislead = upstream.engine.is_none() || upstream.health.works_despite_probes();
        let sign = match evidence {
            Evidence::Unreachable => return self.evacuate_unreachable(slot, now),
            _ if upstream.health.probes_stall() && probes_mislead && !any_healthy => return,
            Evidence::CountersStill => "its token counters stand still",
            Evidence::ProbesStall => "its probes stall",
        };
        // With nowhere to go, requests wait one more period for it to recover, and then fail.
        let is_second_period = std::mem::replace(&mut upstream.is_frozen, true);
        upstream.health.eject(
            format!("frozen: no output for {limit:.0} s, and {sign}"),
            limit,
            now,
        );
        self.standings.update(upstream, now);
        self.move_requests(slot, |router, tracked, _| {
            is_second_period || router.has_healthy_choice(tracked)
        });
    }

    /// A server that is shutting down may still be writing an answer that is not streamed.
    fn evacuate_unreachable(&mut self, slot: usize, now: Seconds) {
        let is_withheld = self.upstreams[slot].health.is_withheld();
        self.upstreams[slot].stranded_at = Some(now);
        self.move_requests(slot, |router, tracked, attempt| {
            attempt.answered
                || tracked.request.streamed
                || (router.has_healthy_choice(tracked) && !is_withheld)
        });
    }

    /// A server answers at that address again, so requests from before `since` are with a dead one.
    pub(super) fn move_stranded(&mut self, slot: usize, since: Seconds) {
        self.move_requests(slot, |_, _, attempt| attempt.placed_at <= since);
    }

    fn move_requests(&mut self, slot: usize, moves: impl Fn(&Self, &Tracked, &Attempt) -> bool) {
        for (index, tracked) in &self.requests {
            if let Stage::Placed(attempt) = &tracked.stage
                && attempt.slot == slot
                && !attempt.is_paused
                && moves(self, tracked, attempt)
            {
                self.decisions.push_back((RequestId(index), Decision::Move));
            }
        }
    }
}
