//! The few bytes per replica that a decision reads, packed so that a thousand scan in microseconds.

use crate::Seconds;
use crate::fanout::Fanout;
use crate::herding::Herding;
use crate::upstream::Upstream;

/// A request goes to the best tier that has a replica for it, or waits if that tier is closed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    Preferred,
    /// Warming up and past its allowance, or with failures that are being tried elsewhere.
    Overflow,
    /// Healthy but without room, and worth waiting for.
    Full,
    /// Ejected or doubted.
    LastResort,
    LastResortFull,
    #[default]
    Out,
}

impl Tier {
    pub fn is_open(self) -> bool {
        matches!(self, Self::Preferred | Self::Overflow | Self::LastResort)
    }

    pub fn is_healthy(self) -> bool {
        self <= Self::Full
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Standing {
    pub tier: Tier,
    others_known: bool,
    others: u32,
    in_flight: u32,
    /// Sequences beyond one for each request, and how many requests they are worth.
    extra_sequences: f32,
    extra_load: f32,
    /// All three as of the last report.
    extra_sequences_then: f32,
    in_flight_then: u32,
    others_then: Option<u32>,
    /// Random in [0, 1), so that proxies with the same reports do not all pick the same replica.
    scatter: f32,
    pub weight: f32,
    /// The lowest goes next, among equals.
    pub turn: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Standings {
    by_slot: Vec<Standing>,
    others_sum: u64,
    others_known: u32,
    mean_others: f32,
    herding: Herding,
    fanout: Fanout,
    last_turn: f64,
    /// Then turns are taken by stride.
    pub weights_differ: bool,
}

impl Standings {
    pub fn get(&self, slot: usize) -> &Standing {
        &self.by_slot[slot]
    }

    /// False if no replica at all can take a request that is counted and not pinned.
    pub fn any_open(&self) -> bool {
        self.by_slot.iter().any(|standing| standing.tier.is_open())
    }

    /// `offset`, random in [0, 1), keeps several proxies from breaking ties in the same order.
    pub fn add(&mut self, slot: usize, offset: f64) {
        if slot >= self.by_slot.len() {
            self.by_slot.resize(slot + 1, Standing::default());
        }
        self.by_slot[slot] =
            Standing { turn: self.last_turn + offset * 1e-3, ..Standing::default() };
    }

    pub fn update(&mut self, upstream: &Upstream, now: Seconds) {
        let tier = upstream.tier(now);
        let others = upstream.reports.others().filter(|_| tier != Tier::Out);
        let standing = &mut self.by_slot[upstream.id.slot];
        if others != standing.others_known.then_some(standing.others) {
            self.others_sum =
                self.others_sum + u64::from(others.unwrap_or(0)) - u64::from(standing.others);
            self.others_known =
                self.others_known + u32::from(others.is_some()) - u32::from(standing.others_known);
            self.mean_others = self.others_sum as f32 / self.others_known.max(1) as f32;
        }
        let extra_sequences = upstream.reports.extra_sequences(upstream.tally);
        *standing = Standing {
            tier,
            others_known: others.is_some(),
            others: others.unwrap_or(0),
            in_flight: upstream.in_flight(),
            extra_sequences,
            extra_load: self.fanout.in_requests(extra_sequences),
            weight: upstream.spec.weight as f32,
            ..*standing
        };
    }

    /// Follows the update that a load report caused.
    pub fn reported(&mut self, slot: usize, scatter: f32) {
        let standing = &mut self.by_slot[slot];
        let others = standing.others_known.then_some(standing.others);
        if let Some((then, now)) = standing.others_then.zip(others) {
            let ours = standing.in_flight as f32 - standing.in_flight_then as f32;
            let others = now as f32 - then as f32;
            self.herding.observe(ours, others);
            let sequences = standing.extra_sequences - standing.extra_sequences_then;
            self.fanout.observe(ours + others, sequences);
        }
        standing.extra_sequences_then = standing.extra_sequences;
        standing.extra_load = self.fanout.in_requests(standing.extra_sequences);
        (standing.in_flight_then, standing.others_then, standing.scatter) =
            (standing.in_flight, others, scatter);
    }

    /// A replica with no usable report is assumed to carry the fleet's mean.
    pub fn others(&self, slot: usize) -> f32 {
        let standing = &self.by_slot[slot];
        if standing.others_known { standing.others as f32 } else { self.mean_others }
    }

    pub fn load(&self, slot: usize) -> f32 {
        let standing = &self.by_slot[slot];
        standing.in_flight as f32 + standing.extra_load + self.others(slot)
    }

    pub fn least_loaded(
        &self,
        slots: impl Iterator<Item = usize> + Clone,
        allowed: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let gain = self.herding.gain();
        let expected_load = |slot: usize, added: f32| {
            let standing = &self.by_slot[slot];
            let unseen = standing.in_flight.saturating_sub(standing.in_flight_then) as f32
                + standing.scatter;
            (self.load(slot) + added + gain * unseen) / standing.weight
        };
        let before = self.best(slots.clone(), |slot| expected_load(slot, 0.0), &allowed)?;
        if !self.weights_differ {
            return Some(before);
        }
        // An idle replica is the least loaded however light it is, but a heavier one may be the least
        // loaded once the request is counted. Turns keep to the weights between the two.
        let after = self.best(slots, |slot| expected_load(slot, 1.0), allowed)?;
        Some(if self.by_slot[after].turn < self.by_slot[before].turn { after } else { before })
    }

    /// The slot with the best tier, then the least cost, then the earliest turn.
    pub fn best(
        &self,
        slots: impl Iterator<Item = usize>,
        cost: impl Fn(usize) -> f32,
        allowed: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let mut best = None;
        let mut least = (Tier::Out, f32::NEG_INFINITY, 0.0);
        slots.for_each(|slot| {
            let standing = &self.by_slot[slot];
            if standing.tier <= least.0 {
                let rank = (standing.tier, cost(slot), standing.turn);
                if rank < least && allowed(slot) {
                    (best, least) = (Some(slot), rank);
                }
            }
        });
        best
    }

    pub fn take_turn(&mut self, slot: usize) {
        self.last_turn += 1.0;
        self.by_slot[slot].turn = self.last_turn;
    }

    /// Round robin, by stride scheduling. A replica that was away has no turns saved up: it catches
    /// up with its `rivals`, and not with the fleet, where other models' turns pass at another pace.
    pub fn take_stride<I: Iterator<Item = usize>>(
        &mut self,
        slot: usize,
        rivals: impl FnOnce() -> I,
    ) {
        let stride = |slot: usize| 1.0 / f64::from(self.by_slot[slot].weight);
        let mut turn = self.by_slot[slot].turn;
        if turn < self.last_turn {
            turn =
                rivals().map(|rival| self.by_slot[rival].turn - stride(rival)).fold(turn, f64::max);
        }
        self.by_slot[slot].turn = turn + stride(slot);
        self.last_turn = self.last_turn.max(turn);
    }
}
