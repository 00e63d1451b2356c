//! Moves requests off an upstream that is still alive, make before break.
//!
//! A request that is told to move asks for a second entry in the router, placed on another upstream.
//! Both are counted until it ends one of them, so a move that fails costs the request nothing.

use super::placement::choose_among;
use super::{Decision, Router};
use crate::candidates::Candidates;
use crate::tracked::{OpenAttempt, RequestStage, TrackedRequest};
use crate::{ContinuationSpec, DrainMode, Failure, Fault, Outcome, RequestId, Seconds, UpstreamId};

/// A replay pauses the client for as long as the answer has taken so far, so an older stream stays.
const MAX_REPLAYED_AGE: Seconds = 20.0;

impl Router {
    /// `None` ends a drain.
    pub fn set_drain(&mut self, id: UpstreamId, drain: Option<DrainMode>, now: Seconds) {
        let Some(slot) = self.fleet.slot_of(id) else { return };
        if drain == Some(DrainMode::Move) && !self.fleet.upstreams[slot].is_emptying() {
            self.ask_to_move(|_, attempt| attempt.slot == slot);
        }
        self.change(id, now, |upstream| upstream.drain = drain);
    }

    /// The request's upstream has said in the response that it is shutting down. Its streams move. Its
    /// other requests finish, since they would have to start again from nothing.
    pub fn stopping_under(&mut self, id: RequestId, now: Seconds) {
        let tracked = &self.requests[id.0];
        let RequestStage::Placed(OpenAttempt { slot, incarnation, .. }) = tracked.stage else {
            return;
        };
        if tracked.moves.is_handed_back {
            return;
        }
        // A slow client may hear of a shutdown only after the next process has started at that address.
        self.ask_to_move(|tracked, attempt| {
            attempt.slot == slot
                && attempt.incarnation <= incarnation
                && tracked.request.streamed
                && !std::mem::replace(&mut tracked.moves.is_handed_back, true)
        });
        let upstream = &self.fleet.upstreams[slot];
        if upstream.health.liveness.incarnation == incarnation {
            self.change(upstream.id, now, |upstream| upstream.health.liveness.stopping(now));
        }
    }

    fn ask_to_move(&mut self, mut picks: impl FnMut(&mut TrackedRequest, OpenAttempt) -> bool) {
        for (index, tracked) in &mut self.requests {
            if let RequestStage::Placed(attempt) = tracked.stage
                && tracked.request.counted
                && picks(tracked, attempt)
            {
                tracked.moves.start_afresh();
                self.decisions.push_back((RequestId(index), Decision::Move));
            }
        }
    }

    /// Places a request that should move on a second upstream, which can serve it now, and returns its id
    /// there. To commit, end `id` as [`Outcome::Moved`]. With nowhere to go, [`Decision::Move`] comes
    /// again once there is somewhere. `continuation` is `None` if the client has had nothing.
    pub fn try_move(
        &mut self,
        id: RequestId,
        continuation: Option<ContinuationSpec>,
        now: Seconds,
    ) -> Option<RequestId> {
        let tracked = &mut self.requests[id.0];
        let RequestStage::Placed(attempt) = tracked.stage else { return None };
        let is_wanted = tracked.moves.is_wanted(&self.fleet.upstreams[attempt.slot]);
        let is_too_old = continuation.is_some_and(|it| it.is_replay)
            && now - attempt.placed_at > MAX_REPLAYED_AGE;
        if !is_wanted || is_too_old || tracked.moves.is_spent(self.settings.max_attempts) {
            return None;
        }
        tracked.moves.continuation = continuation;
        let targets = Candidates::for_move(&self.fleet, tracked, attempt.slot, now);
        let may_leave = continuation.is_some() || !is_held(tracked);
        let choice = may_leave.then(|| choose_among(&mut *self.policy, targets, now)).flatten();
        tracked.moves.awaits_target = choice.is_none();
        self.has_waiting_moves |= choice.is_none();
        let choice = choice?;
        let moved = tracked.for_move(continuation, attempt.responded);
        let moved = RequestId(self.requests.insert(moved));
        self.place(moved, choice, now);
        Some(moved)
    }

    /// Notes the failure of `moved`, which [`try_move`](Self::try_move) gave for `id`, and returns the
    /// outcome to end it with. A move has short timeouts, so its failure blames no upstream.
    pub fn move_failed(
        &mut self,
        id: RequestId,
        moved: RequestId,
        failure: Failure,
        now: Seconds,
    ) -> Outcome {
        if let RequestStage::Placed(attempt) = self.requests[moved.0].stage {
            let (moves, target) =
                (&mut self.requests[id.0].moves, &self.fleet.upstreams[attempt.slot]);
            moves.record(target, attempt, failure.fault, now);
            moves.awaits_target = !moves.is_spent(self.settings.max_attempts);
            self.has_waiting_moves = true;
        }
        match failure.fault {
            // The other moves must not try an upstream that is full or gone.
            Fault::Busy | Fault::Connect => Outcome::Failed(failure),
            _ => Outcome::Rejected,
        }
    }

    /// Tells each request that could not move, and has somewhere to go, to try again.
    pub(super) fn review_moves(&mut self, now: Seconds) {
        if !self.fleet.loads.any_open() || !std::mem::take(&mut self.has_waiting_moves) {
            return;
        }
        for (index, tracked) in self.requests.iter_mut().filter(|it| it.1.moves.awaits_target) {
            let RequestStage::Placed(attempt) = tracked.stage else { continue };
            if !tracked.moves.is_wanted(&self.fleet.upstreams[attempt.slot]) {
                tracked.moves.awaits_target = false;
            } else if (attempt.responded || !is_held(tracked))
                && Candidates::for_move(&self.fleet, tracked, attempt.slot, now).has_healthy()
            {
                tracked.moves.awaits_target = false;
                self.decisions.push_back((RequestId(index), Decision::Move));
            } else {
                self.has_waiting_moves = true;
            }
        }
    }
}

/// Whether the request must not be sent again elsewhere: only its upstream has the stored response
/// that it names, or it may be a poison request.
fn is_held(tracked: &TrackedRequest) -> bool {
    tracked.request.pin.is_some() || tracked.crashes.is_suspect()
}
