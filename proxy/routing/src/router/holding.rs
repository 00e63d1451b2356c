//! Under `least_delay`, requests wait here until their best replica can start them. Once inside an
//! engine nobody can move or reorder them; here the least work can go first, to whichever replica
//! comes free.

use foldhash::{HashMap, HashSet};

use super::{Router, Tracked};
use crate::delay::Offer;
use crate::pools::ModelKey;
use crate::standings::Tier;
use crate::{PolicyKind, RequestId, Seconds};

/// One pass leaves this many requests of a model waiting, plus one for each replica, before it
/// takes the rest to be no luckier.
const LOOK_PAST: usize = 24;
const SHORTEST_PAUSE: Seconds = 0.002;
/// A pass that priced more placements than this, or went by more requests, is followed by a rest in
/// proportion, so that a long queue or a large fleet cannot keep the router to itself.
const PRICES_WITHOUT_REST: usize = 4096;
const REST_PER_PRICE: Seconds = 30e-9;

impl Router {
    /// Whether the planner, and not the count alone, decides where it goes.
    pub(super) fn is_planned(&self, tracked: &Tracked) -> bool {
        let request = &tracked.request;
        let has_prompt = request.prompt.as_ref().is_some_and(|prompt| prompt.length() > 0);
        self.settings.policy == PolicyKind::LeastDelay
            && has_prompt
            && request.counted
            && request.pin.is_none()
            && !tracked.attempts.drew_error
            && !tracked.deaths.is_held
    }

    /// Its best replica, if any has room under its cap.
    pub(super) fn offer(&mut self, id: RequestId, now: Seconds) -> Option<Offer> {
        let tracked = &self.requests[id.0];
        let job = (tracked.request.prompt.as_ref()?, tracked.request.max_tokens);
        let allowed = |slot| tracked.may_use(&self.upstreams[slot]);
        let offer = self.planner.offer(
            job,
            &self.standings,
            self.pools.slots(tracked.model),
            allowed,
            now,
        )?;
        self.standings.get(offer.slot).tier.is_open().then_some(offer)
    }

    /// No retry is held, and nothing while a replica of its model has nothing to do.
    pub(super) fn may_hold(&self, tracked: &Tracked) -> bool {
        let is_idle =
            |slot| self.standings.get(slot).tier.is_healthy() && self.standings.load(slot) == 0.0;
        tracked.attempts.failed() == 0 && !self.pools.slots(tracked.model).any(is_idle)
    }

    /// Goes through the queue in fair order, sending on what can start.
    pub(super) fn dispatch_held(&mut self, now: Seconds) {
        if now < self.rests_until {
            self.next_release = self.next_release.min(self.rests_until);
            return;
        }
        // `None` once a model has no room for any ordinary request.
        let mut looks_left = HashMap::<_, Option<usize>>::default();
        let (mut order, mut passed_over) = (std::mem::take(&mut self.order), 0);
        self.queue.fair_order(&mut order);
        for waiters in order.chunk_by(|a, b| a.model == b.model) {
            if !self.could_dispatch() {
                break;
            }
            let model = waiters[0].model;
            let looks = looks_left.entry(model).or_insert_with(|| Some(self.looks_for(model, now)));
            for waiter in waiters {
                let has_chance =
                    looks.map_or(!waiter.is_ordinary, |left| left > 0 || !waiter.holdable);
                if has_chance && !self.try_place(waiter.request, !waiter.holdable, now) {
                    let lacked_room = waiter.is_ordinary
                        && !waiter.holdable
                        && !self.is_restricted(&self.requests[waiter.request.0]);
                    *looks = looks.filter(|_| !lacked_room).map(|left| left.saturating_sub(1));
                    passed_over += 1;
                }
            }
        }
        self.planner.clear_reservations();
        let prices = order.len().max(looks_left.len().max(passed_over) * self.upstreams.len());
        self.order = order;
        self.rests_until = now + REST_PER_PRICE * prices.saturating_sub(PRICES_WITHOUT_REST) as f64;
        if self.queue.len() > 0 {
            self.next_release =
                self.next_release.min(self.planner.next_opening(now).max(now + SHORTEST_PAUSE));
        }
    }

    /// Makes room in the queue by no longer holding one request, if any is only being held.
    pub(super) fn send_one_on(&mut self, now: Seconds) -> bool {
        if self.settings.policy != PolicyKind::LeastDelay || !self.standings.any_open() {
            return false;
        }
        let mut models = HashSet::default();
        let firsts =
            self.queue.waiters().filter(|waiter| waiter.is_ordinary && models.insert(waiter.model));
        let firsts: Vec<_> = firsts.take(self.queue.models()).map(|first| first.request).collect();
        firsts.into_iter().any(|id| self.try_place(id, true, now))
    }

    /// Where no replica has room under its cap, a held request cannot be sent on at its deadline. So
    /// from half way there it is overtaken no more.
    pub(super) fn stop_overtaking(&mut self, now: Seconds) {
        let patience = self.settings.queue_timeout.as_secs_f64() / 2.0;
        let has_room = |model| {
            let tiers = self.pools.slots(model).map(|slot| self.standings.get(slot).tier);
            tiers.min().is_some_and(Tier::is_open)
        };
        let mut rooms = HashMap::default();
        self.queue.stop_holding(|waiter| {
            now - waiter.arrived_at >= patience
                && !*rooms.entry(waiter.model).or_insert_with(|| has_room(waiter.model))
        });
    }

    fn looks_for(&self, model: Option<ModelKey>, now: Seconds) -> usize {
        let mut slots = self.pools.slots(model);
        let replicas = slots.size_hint().0;
        let any_open = slots
            .any(|slot| self.standings.get(slot).tier.is_open() && self.planner.is_open(slot, now));
        if any_open { LOOK_PAST + replicas } else { 0 }
    }
}
