//! Whose fault a failure is. An error may be the request's, so it counts against a replica only
//! once another replica has answered the same request.

use super::{Attempt, Router};
use crate::health::backoff;
use crate::streak::{StreakId, Sufferers};
use crate::{Failure, Fault, RequestId, Seconds, UpstreamId};

/// A failed attempt whose request has not yet succeeded or ended.
#[derive(Debug)]
pub(super) struct Unconfirmed {
    upstream: UpstreamId,
    streak: StreakId,
    failure: Failure,
    /// It is counted in the streak's pending failures.
    is_pending: bool,
}

impl Router {
    /// For a request that is about to be tried elsewhere.
    pub(super) fn defer_blame(
        &mut self,
        id: RequestId,
        attempt: &Attempt,
        failure: Failure,
        now: Seconds,
    ) {
        if failure.fault == Fault::Invalid {
            return self.blame_finally(id, attempt, &failure, now);
        }
        let is_error = self.could_be_to_blame(id, attempt, failure.fault);
        if !is_error && failure.fault != Fault::Unsupported {
            return;
        }
        // A request that fails twice is the likelier cause of both failures.
        let is_repeat = is_error && self.clear_pending(id, now);
        let upstream = &mut self.upstreams[attempt.slot];
        let is_pending = is_error && !is_repeat;
        if is_pending {
            upstream.health.streak.add_pending();
        }
        let (upstream, streak) = (upstream.id, upstream.health.streak.id());
        self.requests[id.0].unconfirmed.push(Unconfirmed { upstream, streak, failure, is_pending });
    }

    /// For a failure on which no other replica will give a second opinion.
    pub(super) fn blame_finally(
        &mut self,
        id: RequestId,
        attempt: &Attempt,
        failure: &Failure,
        now: Seconds,
    ) {
        let slot = attempt.slot;
        if failure.fault == Fault::Invalid {
            self.upstreams[slot].health.blame(failure, now);
        } else if self.could_be_to_blame(id, attempt, failure.fault) {
            self.note_untested(id, slot, failure, now);
        }
    }

    /// The request ends before any other replica has judged it.
    pub(super) fn leave_untested(&mut self, id: RequestId, now: Seconds) {
        let pending = self.requests[id.0].unconfirmed.iter().find(|failed| failed.is_pending);
        let Some(failed) = pending else { return };
        let slot = self.slot_of(failed.upstream);
        if let Some(slot) =
            slot.filter(|&it| self.upstreams[it].health.streak.id() == failed.streak)
        {
            self.note_untested(id, slot, &failed.failure.clone(), now);
            self.standings.update(&self.upstreams[slot], now);
        }
    }

    /// One client's failures may be its own doing, so they change only where its requests go.
    fn note_untested(&mut self, id: RequestId, slot: usize, failure: &Failure, now: Seconds) {
        let (route, key) = (self.requests[id.0].route_key(), self.requests[id.0].request.key);
        let sufferers = self.upstreams[slot].health.streak.add_untested(key);
        let sufferers = sufferers.filter(|_| self.others_do_better(id, slot));
        let upstream = &mut self.upstreams[slot];
        match sufferers {
            Some(Sufferers::SeveralKeys) => upstream.health.eject_for(failure, now),
            Some(Sufferers::OneKey) if !upstream.exclusions.excludes(route, key) => {
                let times = &mut upstream.health.streak.key_exclusions;
                upstream.exclusions.exclude_key(key, &failure.detail, now + backoff(*times));
                *times += 1;
            }
            _ => {}
        }
    }

    /// A replica has answered the request, so its earlier failures were not its own.
    pub(super) fn confirm_blame(&mut self, id: RequestId, now: Seconds) {
        self.clear_pending(id, now);
        let route = self.requests[id.0].route_key();
        for failed in std::mem::take(&mut self.requests[id.0].unconfirmed) {
            let Some(slot) = self.slot_of(failed.upstream) else { continue };
            let upstream = &mut self.upstreams[slot];
            if failed.failure.fault == Fault::Unsupported {
                upstream.exclusions.missed(route, &failed.failure.detail, now);
            } else if upstream.health.streak.id() == failed.streak {
                upstream.health.blame(&failed.failure, now);
            }
            self.standings.update(upstream, now);
        }
    }

    /// Returns whether the request had failed with an error before.
    pub(super) fn clear_pending(&mut self, id: RequestId, now: Seconds) -> bool {
        let unconfirmed = &mut self.requests[id.0].unconfirmed;
        for failed in unconfirmed.iter_mut() {
            if std::mem::take(&mut failed.is_pending)
                && let Some(upstream) = self.upstreams.get_mut(failed.upstream.slot)
                && upstream.id == failed.upstream
            {
                upstream.health.streak.remove_pending(failed.streak);
                self.standings.update(upstream, now);
            }
        }
        unconfirmed.iter().any(|failed| failed.failure.fault != Fault::Unsupported)
    }

    /// A replica may drop an answer that its client stopped reading.
    fn could_be_to_blame(&self, id: RequestId, attempt: &Attempt, fault: Fault) -> bool {
        matches!(fault, Fault::Disconnected | Fault::Error | Fault::Timeout)
            && self.requests[id.0].request.counted
            && !attempt.has_paused
    }

    /// Bad requests fail on every replica, and a bad replica fails alone.
    fn others_do_better(&self, id: RequestId, slot: usize) -> bool {
        let others = self.pools.slots(self.requests[id.0].model);
        let healthy =
            others.filter(|&other| other != slot && self.standings.get(other).tier.is_healthy());
        let failing = |&other: &usize| self.upstreams[other].health.streak.has_untested();
        let (failing, sound): (Vec<_>, Vec<_>) = healthy.partition(failing);
        sound.len() >= failing.len().max(1)
    }
}
