//! The state machine that makes every decision.

mod blame;
mod dispatch;
mod fleet;
mod frozen;
mod holding;
mod lifecycle;
mod quarantine;

use std::collections::VecDeque;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use slab::Slab;

use crate::delay::{Booking, Planner};
use crate::exclusions::RouteKey;
use crate::pools::{ModelKey, Pools};
use crate::queue::{Queue, Waiter};
use crate::retry::{Attempts, Budget};
use crate::standings::Standings;
use crate::upstream::Upstream;
use crate::{
    Placement, PolicyKind, Refusal, RequestId, RouterSettings, RoutingRequest, Seconds, UpstreamId,
};
pub(crate) use quarantine::Isolated;

const TICK: Seconds = 0.05;

/// Read these with [`Router::next_decision`] after every call.
#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    /// Send it there. It is already counted.
    Place(UpstreamId, Placement),
    /// It must still be ended.
    Refuse(Refusal),
    /// Its replica has frozen: give the attempt up and retry.
    Move,
}

#[derive(Debug, Clone, Copy)]
enum Stage {
    /// Refused, or between two other stages.
    Idle,
    Queued {
        since: Seconds,
    },
    Placed(Attempt),
}

#[derive(Debug, Clone, Copy)]
struct Attempt {
    slot: usize,
    /// The replica may restart before the attempt is known to have failed.
    life: u32,
    placed_at: Seconds,
    answered: bool,
    /// It tests a replica that was ejected.
    is_trial: bool,
    /// Its client is not reading, and at some point was not.
    is_paused: bool,
    has_paused: bool,
    booking: Option<Booking>,
}

#[derive(Debug)]
struct Tracked {
    request: RoutingRequest,
    model: Option<ModelKey>,
    arrived_at: Seconds,
    stage: Stage,
    attempts: Attempts,
    /// It continues a broken stream, which only some engines can do.
    continuing: bool,
    unconfirmed: Vec<blame::Unconfirmed>,
    deaths: quarantine::Deaths,
}

impl Tracked {
    fn route_key(&self) -> RouteKey {
        (self.request.route, self.model)
    }
}

#[derive(Debug)]
pub struct Router {
    settings: RouterSettings,
    upstreams: Slab<Upstream>,
    standings: Standings,
    pools: Pools,
    requests: Slab<Tracked>,
    queue: Queue,
    /// Scratch space for going through the queue.
    order: Vec<Waiter>,
    planner: Planner,
    mean_weight: f32,
    /// When a held request may next become due.
    next_release: Seconds,
    rests_until: Seconds,
    budget: Budget,
    decisions: VecDeque<(RequestId, Decision)>,
    random: Xoshiro256PlusPlus,
    next_serial: u64,
    in_flight: usize,
    last_tick: Seconds,
}

impl Router {
    /// The same seed and events give the same decisions. Time starts at 0 and never goes back.
    pub fn new(settings: RouterSettings, seed: u64) -> Self {
        Self {
            settings,
            upstreams: Slab::new(),
            standings: Standings::default(),
            pools: Pools::default(),
            requests: Slab::new(),
            queue: Queue::default(),
            order: Vec::new(),
            planner: Planner::default(),
            mean_weight: 1.0,
            next_release: Seconds::INFINITY,
            rests_until: 0.0,
            budget: Budget::new(),
            decisions: VecDeque::new(),
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            next_serial: 0,
            in_flight: 0,
            last_tick: 0.0,
        }
    }

    pub fn configure(&mut self, settings: RouterSettings, now: Seconds) {
        self.settings = settings;
        self.next_release = Seconds::INFINITY;
        self.tick(now);
    }

    pub fn next_decision(&mut self) -> Option<(RequestId, Decision)> {
        self.decisions.pop_front()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// When [`tick`](Self::tick) is next due. Any call may bring it forward.
    pub fn next_tick(&self) -> Seconds {
        self.next_release.min(self.last_tick + TICK)
    }

    /// Does all that depends on time alone: deadlines, expiry, returns from ejection.
    pub fn tick(&mut self, now: Seconds) {
        if std::mem::replace(&mut self.next_release, Seconds::INFINITY) <= now
            && now < self.last_tick + TICK
        {
            return self.dispatch(now);
        }
        // If this process was itself stopped for a while, the replicas were not silent for that long.
        let elapsed = (now - self.last_tick).min(1.0);
        self.last_tick = now;
        self.budget.advance(elapsed);
        self.pools.advance(now);
        let limit = self.settings.frozen_after.as_secs_f64();
        let (mut frozen, mut stranded) = (Vec::new(), Vec::new());
        for (slot, upstream) in &mut self.upstreams {
            upstream.advance(elapsed, now);
            self.standings.update(upstream, now);
            self.planner.note(
                upstream,
                self.standings.others(slot),
                upstream.spec.weight as f32 / self.mean_weight,
            );
            let evidence = upstream.silence.evidence(limit, upstream.health.probes_stall());
            frozen.extend(evidence.map(|evidence| (slot, evidence)));
            let is_back = !upstream.health.is_down();
            stranded.extend(upstream.stranded_at.take_if(|_| is_back).map(|since| (slot, since)));
        }
        if self.settings.policy == PolicyKind::LeastDelay {
            self.planner.tick(now);
            self.stop_overtaking(now);
        }
        for (slot, evidence) in frozen {
            self.evacuate(slot, evidence, now);
        }
        for (slot, since) in stranded {
            self.move_stranded(slot, since);
        }
        if self.queue.special() > 0 {
            let special = self.queue.waiters().filter(|waiter| !waiter.is_ordinary);
            let waiting: Vec<_> = special.map(|waiter| waiter.request).collect();
            waiting.iter().for_each(|id| self.requests[id.0].attempts.advance(now));
            self.review_held(&waiting, now);
        }
        self.dispatch(now);
        self.expire_waiters(now);
    }

    /// `engine` is the same for replicas that run the same program, and `None` if that is unknown.
    pub fn set_engine(&mut self, id: UpstreamId, engine: Option<u8>) {
        if let Some(slot) = self.slot_of(id) {
            self.upstreams[slot].engine = engine;
        }
    }

    /// To be called after every change to an upstream.
    fn refresh(&mut self, slot: usize, now: Seconds) {
        let upstream = &self.upstreams[slot];
        self.standings.update(upstream, now);
        if self.settings.policy == PolicyKind::LeastDelay {
            self.planner.note(
                upstream,
                self.standings.others(slot),
                upstream.spec.weight as f32 / self.mean_weight,
            );
            self.planner.redraw(slot, now);
        }
        if upstream.removed && upstream.in_flight() + upstream.uncounted == 0 {
            self.planner.remove(slot);
            self.upstreams.remove(slot);
        }
    }

    fn slot_of(&self, id: UpstreamId) -> Option<usize> {
        self.upstreams.get(id.slot).filter(|upstream| upstream.id == id).map(|_| id.slot)
    }
}
