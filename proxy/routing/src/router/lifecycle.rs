//! News about requests: arrival, first token, failure and end.

use super::{Attempt, Router, Stage, Tracked};
use crate::delay::Fate;
use crate::pools::ModelKey;
use crate::retry::Attempts;
use crate::standings::Tier;
use crate::{Failure, Fault, Outcome, Refusal, RequestId, RoutingRequest, Seconds, TokenUsage};

impl Router {
    /// A [`Decision`] follows, now or later. Every id must be passed to [`end`](Self::end) once.
    pub fn admit(&mut self, mut request: RoutingRequest, now: Seconds) -> RequestId {
        let model = request.model.take().map(|name| ModelKey::of(&name));
        let tracked = Tracked {
            request,
            model,
            arrived_at: now,
            stage: Stage::Idle,
            attempts: Attempts::default(),
            continuing: false,
            unconfirmed: Vec::new(),
            deaths: Default::default(),
        };
        let id = RequestId(self.requests.insert(tracked));
        self.budget.admitted();
        self.submit(id, now);
        id
    }

    pub fn first_token(&mut self, id: RequestId, now: Seconds) {
        let tracked = &mut self.requests[id.0];
        let route = tracked.route_key();
        let Stage::Placed(attempt) = &mut tracked.stage else { return };
        if std::mem::replace(&mut attempt.answered, true) || !tracked.request.counted {
            return;
        }
        if let Some(booking) = &mut attempt.booking {
            self.planner.first_token(booking, now);
        }
        let slot = attempt.slot;
        let upstream = &mut self.upstreams[slot];
        upstream.settle(attempt.is_trial, tracked.request.body_bytes);
        upstream.showed_work();
        upstream.exclusions.served(route);
        upstream.silence.answered(tracked.request.body_bytes);
        upstream.health.answered(attempt.placed_at, now);
        self.end_isolation(id, slot);
        self.confirm_blame(id, now);
        self.refresh(slot, now);
        self.dispatch(now);
    }

    /// What the answer came to, told before its end: the events streamed, and usage if it had any.
    pub fn measured(
        &mut self,
        id: RequestId,
        events: u32,
        usage: Option<TokenUsage>,
        now: Seconds,
    ) {
        if let Stage::Placed(Attempt { booking: Some(booking), .. }) =
            &mut self.requests[id.0].stage
        {
            self.planner.measured(booking, events, usage, now);
        }
    }

    pub fn end(&mut self, id: RequestId, outcome: &Outcome, now: Seconds) {
        if *outcome == Outcome::Success {
            self.first_token(id, now);
            self.confirm_blame(id, now);
        } else if *outcome != Outcome::Rejected {
            self.leave_untested(id, now);
        }
        self.clear_pending(id, now);
        let released = self.release(id, outcome, now);
        if let Some(attempt) = &released {
            self.end_isolation(id, attempt.slot);
            if let Outcome::Failed(failure) = outcome {
                self.blame_finally(id, attempt, failure, now);
            }
        }
        self.requests.remove(id.0);
        self.decisions.retain(|(request, _)| *request != id);
        if let Some(attempt) = released {
            self.refresh(attempt.slot, now);
            self.dispatch(now);
        }
    }

    /// Ends the current attempt and seeks another replica; a [`Decision`] follows. A request that is
    /// `continuing` a broken stream goes only to engines that can do so.
    pub fn retry(&mut self, id: RequestId, failure: Failure, continuing: bool, now: Seconds) {
        let mut fault = failure.fault;
        let adds_load = matches!(fault, Fault::Error | Fault::Timeout);
        let Some(attempt) = self.release(id, &Outcome::Failed(failure.clone()), now) else {
            return;
        };
        self.defer_blame(id, &attempt, failure, now);
        // A request cannot have killed a replica that was dead when it came.
        let health = &self.upstreams[attempt.slot].health;
        if fault == Fault::Disconnected
            && !attempt.answered
            && health.had_died_before(attempt.placed_at)
        {
            fault = Fault::Error;
        }
        let was_isolated = self.end_isolation(id, attempt.slot);
        let mut verdict = match fault {
            Fault::Disconnected if !attempt.answered => {
                self.note_death(id, &attempt, was_isolated, now)
            }
            _ => Ok(()),
        };
        let upstream = &self.upstreams[attempt.slot];
        let singled_out =
            upstream.health.tier(0, now) >= Tier::LastResort || upstream.health.streak.may_eject();
        let tracked = &mut self.requests[id.0];
        tracked.continuing |= continuing;
        if attempt.answered {
            tracked.deaths = Default::default();
        }
        verdict = verdict.and(tracked.attempts.record(
            upstream,
            attempt.life,
            fault,
            attempt.answered,
            &self.settings,
            now,
        ));
        // Any other replica would answer 404 for a state that this one still holds.
        if tracked.request.pin == Some(upstream.id)
            && !matches!(fault, Fault::Connect | Fault::Disconnected | Fault::Frozen)
        {
            verdict = Err(Refusal::RetriesExhausted);
        }
        self.refresh(attempt.slot, now);

        // Moving off one bad replica onto a healthy one adds no load to the fleet, so it is free.
        let tracked = &self.requests[id.0];
        let free = !adds_load || (singled_out && self.has_healthy_choice(tracked));
        if verdict.is_ok() && (self.is_hopeless(tracked) || !(free || self.budget.spend())) {
            verdict = Err(Refusal::RetriesExhausted);
        }
        match verdict {
            Ok(()) => self.submit(id, now),
            Err(refusal) => self.refuse(id, refusal),
        }
        self.dispatch(now);
    }

    /// Takes it out of the queue or off its replica, which the caller must then refresh.
    fn release(&mut self, id: RequestId, outcome: &Outcome, now: Seconds) -> Option<Attempt> {
        let tracked = &mut self.requests[id.0];
        let attempt = match std::mem::replace(&mut tracked.stage, Stage::Idle) {
            Stage::Placed(attempt) => attempt,
            Stage::Queued { .. } => {
                self.queue.remove(tracked.request.key, id, false);
                return None;
            }
            Stage::Idle => return None,
        };
        let upstream = &mut self.upstreams[attempt.slot];
        if let (Some(booking), Some(prompt)) = (&attempt.booking, &tracked.request.prompt) {
            let fate = match outcome {
                _ if attempt.answered => Fate::Answered,
                Outcome::Cancelled => Fate::Abandoned,
                _ => Fate::Refused,
            };
            self.planner.release(booking, prompt, fate, now);
        }
        let counted = tracked.request.counted;
        if counted {
            self.in_flight -= 1;
            upstream.tally.ended += 1;
            if !attempt.answered {
                upstream.settle(attempt.is_trial, tracked.request.body_bytes);
            }
            upstream.paused -= u32::from(attempt.is_paused);
            if matches!(
                outcome,
                Outcome::Rejected
                    | Outcome::Failed(Failure {
                        fault: Fault::Busy | Fault::Error | Fault::Invalid | Fault::Unsupported,
                        ..
                    })
            ) {
                upstream.answered_with_error(now - attempt.placed_at);
            }
        } else {
            upstream.uncounted -= 1;
        }
        match outcome {
            Outcome::Success if counted => upstream.health.succeeded(),
            Outcome::Failed(failure) => {
                let is_refusal = matches!(failure.fault, Fault::Busy | Fault::Unsupported);
                upstream.failures += u64::from(counted && !is_refusal);
                upstream.health.failed(failure, now);
            }
            _ => {}
        }
        Some(attempt)
    }
}
