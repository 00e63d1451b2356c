//! Fault attribution. An error may be the request's fault, so it counts against an upstream only
//! once another upstream has served the same request.

use super::Router;
use crate::health::{AffectedKeys, ejection_time};
use crate::tracked::{OpenAttempt, UnconfirmedFailure};
use crate::{Failure, Fault, RequestId, Seconds};

impl Router {
    /// Notes the failure of a request that is about to be tried elsewhere, where the result will
    /// show whose fault it was.
    pub(super) fn defer_attribution(
        &mut self,
        id: RequestId,
        attempt: &OpenAttempt,
        failure: Failure,
        now: Seconds,
    ) {
        if failure.fault == Fault::Invalid {
            return self.attribute_unretried(id, attempt, &failure, now);
        }
        let is_error = self.may_be_upstreams_fault(id, attempt, failure.fault);
        if !is_error && failure.fault != Fault::Unsupported {
            return;
        }
        // A request that fails twice is the likelier cause of both failures.
        let is_repeat = is_error && self.clear_pending(id, now);
        let upstream = &mut self.fleet.upstreams[attempt.slot];
        let is_pending = is_error && !is_repeat;
        if is_pending {
            upstream.health.streak.add_pending();
        }
        let (upstream, streak) = (upstream.id, upstream.health.streak.id());
        self.requests[id.0].unconfirmed.push(UnconfirmedFailure {
            upstream,
            streak,
            failure,
            is_pending,
        });
    }

    /// Notes the failure of a request that no other upstream will try.
    pub(super) fn attribute_unretried(
        &mut self,
        id: RequestId,
        attempt: &OpenAttempt,
        failure: &Failure,
        now: Seconds,
    ) {
        let slot = attempt.slot;
        if failure.fault == Fault::Invalid {
            self.fleet.upstreams[slot].health.confirmed_failure(failure, now);
        } else if self.may_be_upstreams_fault(id, attempt, failure.fault) {
            self.note_untested(id, slot, failure, now);
        }
    }

    /// Notes that the request is ending with a pending failure, before another upstream has served
    /// or failed it.
    pub(super) fn leave_untested(&mut self, id: RequestId, now: Seconds) {
        let pending = self.requests[id.0].unconfirmed.iter().find(|failed| failed.is_pending);
        let Some(failed) = pending else { return };
        let slot = self.fleet.slot_of(failed.upstream);
        if let Some(slot) =
            slot.filter(|&it| self.fleet.upstreams[it].health.streak.id() == failed.streak)
        {
            self.note_untested(id, slot, &failed.failure.clone(), now);
            self.fleet.update_load(slot, now);
        }
    }

    /// Failures under a single key may be that client's fault, so they change only where its
    /// requests go.
    fn note_untested(&mut self, id: RequestId, slot: usize, failure: &Failure, now: Seconds) {
        let (route, key) = (self.requests[id.0].route_key(), self.requests[id.0].request.key);
        let affected = self.fleet.upstreams[slot].health.streak.add_untested(key);
        let affected = affected.filter(|_| self.others_do_better(id, slot));
        let upstream = &mut self.fleet.upstreams[slot];
        match affected {
            Some(AffectedKeys::SeveralKeys) => upstream.health.eject_for(failure, now),
            Some(AffectedKeys::OneKey) if !upstream.exclusions.excludes(route, key) => {
                let times = &mut upstream.health.streak.key_exclusions;
                upstream.exclusions.exclude_key(key, &failure.detail, now + ejection_time(*times));
                *times += 1;
            }
            _ => {}
        }
    }

    /// An upstream has served the request, so its earlier failures were the fault of their
    /// upstreams.
    pub(super) fn confirm_attribution(&mut self, id: RequestId, now: Seconds) {
        self.clear_pending(id, now);
        let route = self.requests[id.0].route_key();
        for failed in std::mem::take(&mut self.requests[id.0].unconfirmed) {
            let Some(slot) = self.fleet.slot_of(failed.upstream) else { continue };
            let upstream = &mut self.fleet.upstreams[slot];
            if failed.failure.fault == Fault::Unsupported {
                upstream.exclusions.missed(route, &failed.failure.detail, now);
            } else if upstream.health.streak.id() == failed.streak {
                upstream.health.confirmed_failure(&failed.failure, now);
            }
            self.fleet.update_load(slot, now);
        }
    }

    /// Takes the request's failures out of their streaks' pending counts. Returns whether it has
    /// failed with an error before.
    pub(super) fn clear_pending(&mut self, id: RequestId, now: Seconds) -> bool {
        let unconfirmed = &mut self.requests[id.0].unconfirmed;
        for failed in unconfirmed.iter_mut() {
            if std::mem::take(&mut failed.is_pending)
                && let Some(slot) = self.fleet.slot_of(failed.upstream)
            {
                self.fleet.upstreams[slot].health.streak.remove_pending(failed.streak);
                self.fleet.update_load(slot, now);
            }
        }
        unconfirmed.iter().any(|failed| failed.failure.fault != Fault::Unsupported)
    }

    /// A pause excuses the upstream, which may drop a response that its client stopped reading.
    fn may_be_upstreams_fault(&self, id: RequestId, attempt: &OpenAttempt, fault: Fault) -> bool {
        matches!(fault, Fault::Disconnected | Fault::Error | Fault::Timeout)
            && self.requests[id.0].request.counted
            && !attempt.has_paused
    }

    /// Whether the upstream in `slot` fails while most others do not. Bad requests fail everywhere,
    /// and a bad upstream fails alone.
    fn others_do_better(&self, id: RequestId, slot: usize) -> bool {
        let others = self.fleet.pools.slots(self.requests[id.0].model);
        let healthy = others.filter(|&other| other != slot && self.fleet.tier(other).is_healthy());
        let failing = |&other: &usize| self.fleet.upstreams[other].health.streak.has_untested();
        let (failing, sound): (Vec<_>, Vec<_>) = healthy.partition(failing);
        sound.len() >= failing.len().max(1)
    }
}
