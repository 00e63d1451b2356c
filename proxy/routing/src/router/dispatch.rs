//! Choosing a replica, and what happens to requests that must wait for one.

use std::time::Duration;

use foldhash::HashSet;

use super::{Attempt, Decision, Router, Stage, Tracked};
use crate::pools::ModelKey;
use crate::queue::Waiter;
use crate::standings::Tier;
use crate::upstream::Upstream;
use crate::{Placement, PlacementReason, PolicyKind, Refusal, RequestId, Seconds};

impl Tracked {
    pub(super) fn may_use(&self, upstream: &Upstream) -> bool {
        self.suits(upstream) && !self.attempts.avoids(upstream)
    }

    /// Whether its engine could answer, healthy or not.
    fn suits(&self, upstream: &Upstream) -> bool {
        (upstream.continues || !self.continuing)
            && !upstream.exclusions.excludes(self.route_key(), self.request.key)
            && !self.attempts.rules_out_engine(upstream)
    }
}

impl Router {
    /// Places, queues or refuses.
    pub(super) fn submit(&mut self, id: RequestId, now: Seconds) {
        // Unless it is being held, what is queued cannot be placed, so nothing is overtaken.
        let planned = self.is_planned(&self.requests[id.0]);
        let joins_others = planned && self.queue.len() > 0;
        let placed = !joins_others && self.try_place(id, false, now);
        self.planner.clear_reservations();
        if placed {
            return;
        }
        let tracked = &mut self.requests[id.0];
        if self.pools.is_unknown(tracked.model) {
            return self.refuse(id, Refusal::UnknownModel { known: self.pools.names() });
        }
        let (key, model, is_new) =
            (tracked.request.key, tracked.model, tracked.attempts.failed() == 0);
        let holdable = planned && is_new;
        let prompt = tracked.request.prompt.as_ref().filter(|_| holdable);
        let rank = tracked.arrived_at
            + prompt
                .map_or(0.0, |prompt| self.planner.handicap(prompt, tracked.request.max_tokens));
        let is_ordinary = is_new && tracked.request.counted && tracked.request.pin.is_none();
        let arrived_at = tracked.arrived_at;
        let waiter = Waiter { request: id, model, arrived_at, rank, holdable, is_ordinary };
        self.queue.push(key, waiter);
        tracked.stage = Stage::Queued { since: now };
        if planned {
            self.dispatch(now);
        }
        // A request that was once accepted is not turned away because its replica failed.
        let has_grown = is_new && matches!(self.requests[id.0].stage, Stage::Queued { .. });
        if has_grown && self.queue.len() > self.settings.max_queued && !self.send_one_on(now) {
            let surplus = self
                .queue
                .surplus(key, &waiter)
                .filter(|other| self.requests[other.0].attempts.failed() == 0);
            self.refuse(
                surplus.unwrap_or(id),
                Refusal::QueueFull { retry_after: Duration::from_secs(1) },
            );
        }
    }

    /// Sends on every queued request that can now be placed.
    pub(super) fn dispatch(&mut self, now: Seconds) {
        if !self.could_dispatch() {
            return;
        }
        if self.settings.policy == PolicyKind::LeastDelay {
            return self.dispatch_held(now);
        }
        let mut blocked = HashSet::default();
        while let Some((id, (slot, basis))) = self.next_placeable(&mut blocked) {
            self.place(id, slot, basis, now);
        }
    }

    /// A quick test that spares a search of the queue while every replica is full.
    pub(super) fn could_dispatch(&self) -> bool {
        self.queue.len() > 0 && (self.queue.special() > 0 || self.standings.any_open())
    }

    /// `blocked` gathers the models that have no room for an ordinary request.
    fn next_placeable(
        &self,
        blocked: &mut HashSet<Option<ModelKey>>,
    ) -> Option<(RequestId, (usize, PlacementReason))> {
        let (any_open, mut special_left) = (self.standings.any_open(), self.queue.special());
        for waiter in self.queue.waiters() {
            let all_blocked = !any_open || blocked.len() == self.queue.models();
            if all_blocked && special_left == 0 {
                break;
            }
            if waiter.is_ordinary && (all_blocked || blocked.contains(&waiter.model)) {
                continue;
            }
            let tracked = &self.requests[waiter.request.0];
            match self.choose(tracked) {
                Some(choice) => return Some((waiter.request, choice)),
                None if waiter.is_ordinary && self.is_restricted(tracked) => {}
                None if waiter.is_ordinary => drop(blocked.insert(waiter.model)),
                None => special_left -= 1,
            }
        }
        None
    }

    /// Whether some replica of its model excludes it, and so may have room for other requests.
    pub(super) fn is_restricted(&self, tracked: &Tracked) -> bool {
        self.pools.slots(tracked.model).any(|slot| !tracked.suits(&self.upstreams[slot]))
    }

    /// A request that is held instead leaves a reservation with the planner. An `urgent` one never is.
    pub(super) fn try_place(&mut self, id: RequestId, urgent: bool, now: Seconds) -> bool {
        let choice = if !self.is_planned(&self.requests[id.0]) {
            self.choose(&self.requests[id.0])
        } else if let Some(offer) = self.offer(id, now) {
            if !(offer.can_start || urgent) && self.may_hold(&self.requests[id.0]) {
                self.planner.reserve(&offer);
                return false;
            }
            Some((offer.slot, offer.basis))
        } else {
            None
        };
        choice.map(|(slot, basis)| self.place(id, slot, basis, now)).is_some()
    }

    fn choose(&self, tracked: &Tracked) -> Option<(usize, PlacementReason)> {
        if tracked.deaths.is_held {
            return None;
        }
        // Replicas that fail fast look idle, so several could use up all of a request's attempts.
        let is_proven = |slot: usize| {
            self.upstreams[slot].health.is_proven && self.standings.get(slot).tier.is_healthy()
        };
        let proven = tracked.attempts.drew_error.then(|| self.choose_among(tracked, is_proven));
        proven.flatten().or_else(|| self.choose_among(tracked, |_| true))
    }

    /// A pin overrides `is_candidate`.
    pub(super) fn choose_among(
        &self,
        tracked: &Tracked,
        is_candidate: impl Fn(usize) -> bool,
    ) -> Option<(usize, PlacementReason)> {
        let counted = tracked.request.counted;
        if let Some(slot) = tracked.request.pin.and_then(|id| self.slot_of(id)) {
            // Even a draining replica takes these, since no other can answer them.
            let upstream = &self.upstreams[slot];
            if !tracked.attempts.avoids(upstream) && !upstream.health.is_down() {
                return (!counted || !upstream.is_full())
                    .then_some((slot, PlacementReason::Pinned));
            }
        }
        let slots = self.pools.slots(tracked.model);
        let allowed = |slot| is_candidate(slot) && tracked.may_use(&self.upstreams[slot]);
        if !counted {
            // They take no turn, since that could send every counted request to the same replica.
            let load = |slot: usize| {
                let upstream = &self.upstreams[slot];
                (self.standings.load(slot) + upstream.uncounted as f32)
                    / upstream.spec.weight as f32
            };
            return Some((
                self.standings.best(slots, load, allowed)?,
                PlacementReason::LeastLoaded,
            ));
        }
        let (slot, basis) = if self.settings.policy == PolicyKind::RoundRobin {
            (self.standings.best(slots, |_| 0.0, allowed)?, PlacementReason::RoundRobin)
        } else {
            (self.standings.least_loaded(slots, allowed)?, PlacementReason::LeastLoaded)
        };
        self.standings.get(slot).tier.is_open().then_some((slot, basis))
    }

    /// Choosing and counting are one step: this is the only increment.
    pub(super) fn place(
        &mut self,
        id: RequestId,
        slot: usize,
        basis: PlacementReason,
        now: Seconds,
    ) {
        let tracked = &mut self.requests[id.0];
        let mut waited = 0.0;
        if let Stage::Queued { since } = tracked.stage {
            self.queue.remove(tracked.request.key, id, true);
            waited = now - since;
        }
        let request = &tracked.request;
        let prompt = request
            .prompt
            .as_ref()
            .filter(|_| request.counted && self.settings.policy == PolicyKind::LeastDelay);
        let booking = prompt.map(|prompt| self.planner.book(slot, prompt, request.streamed, now));
        let is_trial = request.counted && self.upstreams[slot].health.begin_trial();
        tracked.stage = Stage::Placed(Attempt {
            slot,
            life: self.upstreams[slot].health.life,
            placed_at: now,
            answered: false,
            is_trial,
            is_paused: false,
            has_paused: false,
            booking,
        });
        let basis =
            if basis == PlacementReason::Pinned || self.standings.get(slot).tier.is_healthy() {
                basis
            } else {
                PlacementReason::LastResort
            };
        let placement = Placement {
            basis,
            load: self.standings.load(slot),
            waited,
            attempt: tracked.attempts.failed() + 1,
        };
        let upstream = &mut self.upstreams[slot];
        if tracked.deaths.is_suspect() {
            upstream.isolated = None;
        }
        if tracked.request.counted {
            self.in_flight += 1;
            upstream.tally.placed += 1;
            upstream.unanswered += 1;
            upstream.unanswered_bytes += tracked.request.body_bytes;
            if self.settings.policy == PolicyKind::RoundRobin || self.standings.weights_differ {
                self.standings.take_stride(slot, || self.pools.slots(tracked.model));
            } else {
                self.standings.take_turn(slot);
            }
        } else {
            upstream.uncounted += 1;
        }
        self.decisions.push_back((id, Decision::Place(upstream.id, placement)));
        self.refresh(slot, now);
    }

    pub(super) fn refuse(&mut self, id: RequestId, refusal: Refusal) {
        let tracked = &mut self.requests[id.0];
        debug_assert!(!matches!(tracked.stage, Stage::Placed(_)), "its count would leak");
        if let Stage::Queued { .. } = std::mem::replace(&mut tracked.stage, Stage::Idle) {
            self.queue.remove(tracked.request.key, id, false);
        }
        self.decisions.push_back((id, Decision::Refuse(refusal)));
    }

    pub(super) fn expire_waiters(&mut self, now: Seconds) {
        let timeout = self.settings.queue_timeout.as_secs_f64();
        let verdicts = self.queue.waiters().filter_map(|waiter| {
            let tracked = &self.requests[waiter.request.0];
            let refusal = if tracked.attempts.failed() > 0 && self.is_hopeless(tracked) {
                Refusal::RetriesExhausted
            } else if self.pools.is_unknown(tracked.model) {
                Refusal::UnknownModel { known: self.pools.names() }
            } else if matches!(tracked.stage, Stage::Queued { since } if now - since >= timeout) {
                let cause = if self.has_healthy_choice(tracked) {
                    "every replica is busy"
                } else {
                    "no replica is ready"
                };
                if tracked.deaths.is_held && tracked.deaths.is_suspect() {
                    Refusal::PoisonRequest
                } else {
                    Refusal::Deadline { cause: cause.into() }
                }
            } else {
                return None;
            };
            Some((waiter.request, refusal))
        });
        for (id, refusal) in verdicts.collect::<Vec<_>>() {
            // Holding never turns into a refusal.
            if !(matches!(refusal, Refusal::Deadline { .. }) && self.try_place(id, true, now)) {
                self.refuse(id, refusal);
            }
        }
    }

    pub(super) fn healthy_choices(&self, tracked: &Tracked) -> impl Iterator<Item = usize> {
        self.pools.slots(tracked.model).filter(|&slot| {
            self.standings.get(slot).tier.is_healthy() && tracked.may_use(&self.upstreams[slot])
        })
    }

    pub(super) fn has_healthy_choice(&self, tracked: &Tracked) -> bool {
        self.healthy_choices(tracked).next().is_some()
    }

    /// A failed request has no replica left to try, and none to wait for.
    pub(super) fn is_hopeless(&self, tracked: &Tracked) -> bool {
        let waits = tracked.attempts.awaits_return;
        let mut slots = self.pools.slots(tracked.model).peekable();
        if slots.peek().is_none() {
            return !waits;
        }
        !slots.any(|slot| {
            let upstream = &self.upstreams[slot];
            let is_left = self.standings.get(slot).tier != Tier::Out
                && !tracked.attempts.rules_out(upstream)
                && !upstream.is_frozen;
            let may_return = upstream.health.is_absent() || upstream.health.is_between_lives();
            tracked.suits(upstream) && (is_left || (waits && may_return))
        })
    }
}
