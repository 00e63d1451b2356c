//! Ejects a frozen upstream, and evicts the requests that it holds. `health/silence.rs` detects the
//! freeze.

use super::{Decision, Router};
use crate::candidates::Candidates;
use crate::health::FreezeEvidence;
use crate::tracked::{OpenAttempt, RequestStage};
use crate::{RequestId, Seconds};

impl Router {
    /// Whether a new request could be served.
    pub fn is_ready(&self, now: Seconds) -> bool {
        let mut upstreams = self.fleet.upstreams.iter().map(|(_, upstream)| upstream);
        upstreams.any(|upstream| !upstream.is_frozen && upstream.describe(now).0.can_serve())
    }

    /// The request's client has stopped reading its response, or has begun again. During a pause
    /// the upstream's silence does not count against it.
    pub fn set_paused(&mut self, id: RequestId, paused: bool) {
        let tracked = &mut self.requests[id.0];
        let RequestStage::Placed(attempt) = &mut tracked.stage else { return };
        if tracked.request.counted && std::mem::replace(&mut attempt.is_paused, paused) != paused {
            attempt.has_paused = true;
            let count = &mut self.fleet.upstreams[attempt.slot].paused;
            *count = if paused { *count + 1 } else { *count - 1 };
        }
    }

    /// Evicts the requests of each upstream that is frozen, or that is back after being unreachable.
    pub(super) fn evacuate_frozen(&mut self, now: Seconds) {
        let limit = self.settings.frozen_after.as_secs_f64();
        let (mut frozen, mut stranded) = (Vec::new(), Vec::new());
        for (slot, upstream) in &mut self.fleet.upstreams {
            let liveness = &upstream.health.liveness;
            let evidence = upstream.silence.evidence(limit, liveness.probes_stall());
            frozen.extend(evidence.map(|evidence| (slot, evidence)));
            let stranded_at = upstream.stranded_at.take_if(|_| !liveness.is_down());
            stranded.extend(stranded_at.map(|since| (slot, since)));
        }
        for (slot, evidence) in frozen {
            self.evacuate(slot, evidence, now);
        }
        // A stranded upstream is up again, so requests placed before `since` are on a process that died.
        for (slot, since) in stranded {
            self.evict_requests(slot, |_, attempt| attempt.placed_at <= since);
        }
    }

    fn evacuate(&mut self, slot: usize, evidence: FreezeEvidence, now: Seconds) {
        let limit = self.settings.frozen_after.as_secs_f64();
        let any_healthy = self.fleet.pools.slots(None).any(|it| self.fleet.tier(it).is_healthy());
        let is_hosted = self.fleet.pools.is_hosted(slot);
        let upstream = &mut self.fleet.upstreams[slot];
        upstream.silence.restart();
        // Stalled probes may mislead: an unknown engine may ignore probes while it works, and a
        // response between two stalls shows a fault in the probes.
        let probes_mislead =
            upstream.engine.is_none() || upstream.health.liveness.works_despite_probes();
        let sign = match evidence {
            FreezeEvidence::Unreachable => return self.evacuate_unreachable(slot, now),
            // A hosted API's model list is not served by what runs its models.
            _ if is_hosted => return,
            _ if upstream.health.liveness.probes_stall() && probes_mislead && !any_healthy => {
                return;
            }
            FreezeEvidence::CountersStill => "its token counters stand still",
            FreezeEvidence::ProbesStall => "its probes stall",
        };
        // Requests with nowhere to go wait one more period for the upstream to recover, and then
        // fail.
        let is_second_period = std::mem::replace(&mut upstream.is_frozen, true);
        upstream.health.breaker.eject(
            format!("frozen: no output for {limit:.0} s, and {sign}"),
            limit,
            now,
        );
        self.fleet.update_load(slot, now);
        self.evict_requests(slot, |candidates, _| is_second_period || candidates.has_alternative());
    }

    /// An unstreamed request stays unless it has somewhere to go, since a server that is shutting
    /// down may still be writing its response.
    fn evacuate_unreachable(&mut self, slot: usize, now: Seconds) {
        let is_withheld = self.fleet.upstreams[slot].health.liveness.is_withheld();
        self.fleet.upstreams[slot].stranded_at = Some(now);
        self.evict_requests(slot, |candidates, attempt| {
            attempt.responded
                || candidates.tracked.request.streamed
                || (candidates.has_alternative() && !is_withheld)
        });
    }

    fn evict_requests(&mut self, slot: usize, evicts: impl Fn(Candidates, &OpenAttempt) -> bool) {
        for (index, tracked) in &self.requests {
            if let RequestStage::Placed(attempt) = &tracked.stage
                && attempt.slot == slot
                && !attempt.is_paused
                && evicts(Candidates::new(&self.fleet, tracked), attempt)
            {
                self.decisions.push_back((RequestId(index), Decision::Evict));
            }
        }
    }
}
