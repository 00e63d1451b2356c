//! The `least_delay` policy: prices each placement, and says when a request is better held.

mod backlog;
mod booking;
mod columns;
mod cost;
mod learning;
mod observe;
mod replica;

pub(crate) use booking::{Booking, Fate};
use columns::Columns;
use cost::{Demand, Job, Outlook, context_steps, prefill_bytes};
use learning::{Hardware, Traffic};
use replica::{FIRST_PREFILL, Replica};

use crate::prefix::{Match, PrefixIndex};
use crate::standings::Standings;
use crate::{Fingerprint, PlacementReason, Seconds, UpstreamEstimates};

/// A held request is overtaken by one with a millisecond less work that arrives within this many
/// milliseconds of it. So the wait falls on the few largest, and the queue's deadline bounds theirs.
const PATIENCE: f32 = 1000.0;
/// With this share of the load from others, they are taken to be proxies like this one.
const SHARED_FROM: f32 = 0.2;
/// How much of a conversation's unseen turns, and of a first turn, counts as cached at its home.
const HOME_TRUST: f32 = 0.9;
const FIRST_TURN_LEAN: f32 = 0.5;

/// The best replica for a request.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Offer {
    pub slot: usize,
    pub basis: PlacementReason,
    /// Whether the replica could start it about now.
    pub can_start: bool,
    demand: Demand,
}

#[derive(Debug, Default)]
pub(crate) struct Planner {
    index: PrefixIndex,
    fleet: Hardware,
    traffic: Traffic,
    replicas: Vec<Replica>,
    outlooks: Vec<Outlook>,
    /// The same outlooks again.
    columns: Columns,
    /// A hash of each identity, the same for every proxy.
    names: Vec<u64>,
    /// When all outlooks were last drawn, and the fleet's prefill and step times then.
    epoch: Seconds,
    epoch_speeds: [Option<f32>; 2],
    ticked_at: Seconds,
    /// Of the prompt last looked up.
    matches: Vec<Match>,
    /// What held requests ahead in the queue are waiting to send to each replica.
    reserved: Vec<Demand>,
    has_reservations: bool,
}

impl Planner {
    fn look_up(&mut self, prompt: &Fingerprint, max_tokens: Option<u32>) -> Job {
        let common = self.index.look_up(prompt, &mut self.matches);
        self.matches.iter_mut().for_each(|found| found.cached = prompt.cached_given(found.cached));
        Job::new(
            prompt.length(),
            max_tokens,
            common,
            &self.traffic,
            self.fleet.prefill.get().unwrap_or(FIRST_PREFILL),
        )
    }

    /// Where several proxies share the fleet, each sees only some turns of a conversation. They agree
    /// on its home with no word between them, by rendezvous hashing, and take the unseen turns to be
    /// cached there. A first turn leans the same way, so that this comes true.
    fn presume_home(&mut self, prompt: &Fingerprint, slots: impl Iterator<Item = usize>) {
        let is_shared = self.traffic.others_share.get().is_some_and(|share| share > SHARED_FROM);
        let Some(conversation) = prompt.conversation().filter(|_| is_shared) else { return };
        let affinity =
            |&slot: &usize| (conversation ^ self.names[slot]).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let Some(home) = slots.max_by_key(affinity) else { return };
        let (presumed, trust) = match prompt.history() {
            0 => (prompt.length(), FIRST_TURN_LEAN * self.traffic.follow_ups().min(1.0)),
            history => (history, HOME_TRUST),
        };
        let cached = &mut self.matches[home].cached;
        *cached += (presumed.saturating_sub(*cached) as f32 * trust) as u32;
    }

    fn since_epoch(&self, now: Seconds) -> f32 {
        (now - self.epoch) as f32
    }

    /// The cheapest replica in the best tier.
    pub fn offer(
        &mut self,
        (prompt, max_tokens): (&Fingerprint, Option<u32>),
        standings: &Standings,
        slots: impl Iterator<Item = usize> + Clone,
        allowed: impl Fn(usize) -> bool,
        now: Seconds,
    ) -> Option<Offer> {
        let (job, now) = (self.look_up(prompt, max_tokens), self.since_epoch(now));
        self.presume_home(
            prompt,
            slots.clone().filter(|&slot| standings.get(slot).tier.is_healthy()),
        );
        if self.fleet.prefill.get().is_none() && self.matches.iter().all(|found| found.cached == 0)
        {
            let slot = standings.least_loaded(slots, allowed)?;
            return Some(Offer {
                slot,
                basis: PlacementReason::LeastLoaded,
                can_start: true,
                demand: Demand::default(),
            });
        }
        let costs = self.columns.costs(&job, &self.matches, now);
        let cost = |slot: usize| match self.reserved[slot] {
            Demand { places: 0.0, .. } => costs[slot],
            ahead => self.outlooks[slot].cost(&job, self.matches[slot], ahead, now),
        };
        let mut slot = standings.best(slots.clone(), cost, &allowed)?;
        if standings.weights_differ {
            // Prices within a step of each other are a tie, and ties keep to the weights.
            let tied = cost(slot) + self.outlooks[slot].step;
            slot = standings.best(slots, |slot| cost(slot).max(tied), allowed)?;
        }
        let (outlook, found, ahead) =
            (&self.outlooks[slot], self.matches[slot], self.reserved[slot]);
        let demand = outlook.demand(job.length, found);
        let lacks_room = demand.bytes + ahead.bytes > outlook.room
            && self.replicas[slot].is_worth_waiting_for_room(job.length, &self.fleet);
        let basis = PlacementReason::LeastDelay {
            cached_share: found.cached as f32 / job.length,
            first_token_in: outlook.wait(demand.bytes, ahead, now) + demand.work,
        };
        let overtakes = !demand.is_long() && self.is_open_to_short(slot);
        let can_start = (outlook.is_open(ahead, now) || overtakes) && !lacks_room;
        Some(Offer { slot, basis, can_start, demand })
    }

    /// Keeps a held request's place on the replica it waits for, against those behind it.
    pub fn reserve(&mut self, offer: &Offer) {
        let reserved = &mut self.reserved[offer.slot];
        reserved.work += offer.demand.work;
        reserved.short_work += offer.demand.short_work;
        reserved.bytes += offer.demand.bytes;
        reserved.places += offer.demand.places;
        self.has_reservations = true;
    }

    pub fn clear_reservations(&mut self) {
        if std::mem::take(&mut self.has_reservations) {
            self.reserved.fill(Demand::default());
        }
    }

    /// Whether it could start some request now.
    pub fn is_open(&self, slot: usize, now: Seconds) -> bool {
        self.outlooks[slot].is_open(self.reserved[slot], self.since_epoch(now))
            || self.is_open_to_short(slot)
    }

    /// Whether only long prompts keep it closed, and it would run a short one beside them.
    fn is_open_to_short(&self, slot: usize) -> bool {
        let (replica, outlook) = (&self.replicas[slot], &self.outlooks[slot]);
        let (ahead, short_work) = (self.reserved[slot], replica.backlog.work_beside_long());
        replica.shares_steps
            && short_work.is_some_and(|work| work + ahead.short_work <= outlook.lookahead)
            && ahead.places <= outlook.openings
    }

    /// When some replica's backlog next falls far enough to open it.
    pub fn next_opening(&self, now: Seconds) -> Seconds {
        let openings = self.outlooks.iter().map(|outlook| outlook.free_at - outlook.lookahead);
        self.epoch
            + f64::from(
                openings
                    .filter(|&moment| moment > self.since_epoch(now))
                    .fold(f32::INFINITY, f32::min),
            )
    }

    /// How much later than it did a request is taken to have arrived, so that less work goes first.
    pub fn handicap(&mut self, prompt: &Fingerprint, max_tokens: Option<u32>) -> Seconds {
        let Some(prefill) = self.fleet.prefill.get() else { return 0.0 };
        let job = self.look_up(prompt, max_tokens);
        let cached = self.matches.iter().map(|found| found.cached).max().unwrap_or(0);
        let decoding =
            job.answer_tokens * self.fleet.step.get().unwrap_or(0.0) * context_steps(job.length);
        f64::from(PATIENCE * (prefill * prefill_bytes(job.length, cached as f32) + decoding))
    }

    pub fn learned(&self, slot: usize) -> Option<UpstreamEstimates> {
        self.replicas[slot].learned(&self.fleet)
    }
}
