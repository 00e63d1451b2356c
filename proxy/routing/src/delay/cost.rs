//! The price of a placement, in seconds of delay added for everyone.
//!
//! ```text
//! wait      the prefill ahead of it, and the time until there is KV room and a place to run
//! prefill   its uncached part, which also delays those who share its step or arrive behind it
//! streams   that prefill stalls every stream there; its context slows their steps, and theirs its
//! eviction  its new bytes push out prompts whose follow-ups are still to come
//! ```
//!
//! Every constant is a pure number: times come from the learned speeds.

use bytemuck::{Pod, Zeroable};

use super::learning::Traffic;
use crate::prefix::{Common, Match};

/// A prefill delays later arrivals by about this many times its length.
const FOLLOWERS: f32 = 3.0;
/// Room that comes free is contested, so it takes longer to get than to appear.
const CONTENTION: f32 = 2.0;
/// A second added to a running stream, against a second before a first token.
const STREAM_WEIGHT: f32 = 0.04;
/// The share of a prompt's follow-ups that stay where it goes, and so inherit the choice.
const FOLLOW_UPS_STAY: f32 = 0.5;
/// An evicted byte is prefilled again under load, and evicts another in its turn.
const EVICTION_WEIGHT: f32 = 25.0;
/// Copying a common prefix to one more replica is half price when this many prompts will reuse it.
const REUSES_TO_HALVE: f32 = 2.0;
/// Attention doubles the cost of prefill at this depth in bytes, and that of a step at this much
/// context in all. Both are an 8B model's; the learned speeds absorb another model's difference.
const PREFILL_DOUBLES_AT: f32 = 100_000.0;
const STEP_DOUBLES_AT: f32 = 560_000.0;
const FIRST_ANSWER_TOKENS: f32 = 200.0;

/// Uncached bytes, each weighted by the attention it pays to what precedes it.
pub(super) fn prefill_bytes(length: f32, cached: f32) -> f32 {
    (length - cached) * (1.0 + (length + cached) * (0.5 / PREFILL_DOUBLES_AT))
}

/// How many empty steps it takes to read this much context.
pub(super) fn context_steps(context_bytes: f32) -> f32 {
    context_bytes * (1.0 / STEP_DOUBLES_AT)
}

/// Unlike `f32::max`, a single instruction.
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// Lengths stay below 2^31, and the signed conversion is the one that vectorises.
fn length(bytes: u32) -> f32 {
    bytes as i32 as f32
}

/// A request, as far as its price depends on it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Job {
    pub length: f32,
    pub answer_tokens: f32,
    /// The start that many prompts share, and how much of prefilling it later ones will repay.
    common: f32,
    common_discount: f32,
    /// Prices for a byte of prefill, a second of step time, and a byte put in a crowded cache.
    followers_price: f32,
    step_price: f32,
    eviction_price: f32,
}

impl Job {
    /// Others pay at `usual_prefill`, the fleet's speed, since they avoid a replica that is slow.
    pub fn new(
        length: u32,
        max_tokens: Option<u32>,
        common: Common,
        traffic: &Traffic,
        usual_prefill: f32,
    ) -> Self {
        let usual_answer = traffic.answer_tokens.get().unwrap_or(FIRST_ANSWER_TOKENS);
        let answer_tokens = max_tokens.map_or(usual_answer, |most| usual_answer.min(most as f32));
        Self {
            length: length as f32,
            answer_tokens,
            common: common.length as f32,
            common_discount: common.reuses / (common.reuses + REUSES_TO_HALVE),
            followers_price: FOLLOWERS * usual_prefill,
            step_price: STREAM_WEIGHT
                * answer_tokens
                * (1.0 + FOLLOW_UPS_STAY * traffic.follow_ups()),
            eviction_price: EVICTION_WEIGHT * traffic.follow_ups() * usual_prefill,
        }
    }
}

/// One replica's near future: all that pricing reads. Moments count from the planner's epoch.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Outlook {
    /// When the last first token of what it has been sent is expected.
    pub free_at: f32,
    /// Between these a first token is overdue, and the engine is taken to be out of room.
    pub stuck_from: f32,
    pub stuck_until: f32,
    pub pending_work: f32,
    /// It is sent more only while its backlog is shorter than this.
    pub lookahead: f32,
    /// Seconds for each byte of prefill, for an empty step, and for each token in a step.
    pub prefill: f32,
    pub empty_step: f32,
    pub per_token: f32,
    /// Seconds for a step at its present load.
    pub step: f32,
    pub streams: f32,
    /// Free KV cache in bytes of prompt, and the seconds for each further byte to come free.
    pub room: f32,
    pub room_freeing: f32,
    /// How many more requests it can run, and the seconds for each further place to come free.
    pub places: f32,
    pub place_freeing: f32,
    /// Its places, or more where others keep its queue full. It is sent one request beyond these.
    pub openings: f32,
    /// What taking one of its last places costs those who will then find none.
    pub place_price: f32,
    /// From 0 to 1: how likely a new byte is to evict one that is still wanted.
    pub crowding: f32,
    /// The share of predicted cache hits that come true.
    pub hit_rate: f32,
}

/// What a request takes of a replica, or what those waiting for it will take.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Demand {
    pub work: f32,
    /// The part of `work` that is in prompts no longer than the replica's lookahead.
    pub short_work: f32,
    pub bytes: f32,
    pub places: f32,
}

impl Demand {
    pub fn is_long(&self) -> bool {
        self.short_work < self.work
    }
}

impl Outlook {
    pub fn is_stuck(&self, now: f32) -> bool {
        self.stuck_from <= now && now < self.stuck_until
    }

    /// Whether it could start some request now.
    pub fn is_open(&self, ahead: Demand, now: f32) -> bool {
        larger(self.free_at - now, 0.0) + ahead.work <= self.lookahead
            && ahead.places <= self.openings
            && !self.is_stuck(now)
    }

    #[inline(always)]
    pub fn demand(&self, prompt_bytes: f32, found: Match) -> Demand {
        let work = prefill_bytes(prompt_bytes, length(found.cached) * self.hit_rate) * self.prefill;
        let short_work = if work <= self.lookahead { work } else { 0.0 };
        Demand { work, short_work, bytes: prompt_bytes - length(found.in_use), places: 1.0 }
    }

    /// Seconds to a first token, apart from the request's own prefill.
    #[inline(always)]
    pub fn wait(&self, bytes: f32, ahead: Demand, now: f32) -> f32 {
        let overdue = smaller(now, self.stuck_until) - self.stuck_from;
        let stuck = self.step + self.pending_work + overdue;
        let backlog = if overdue >= 0.0 {
            stuck
        } else {
            larger(self.free_at - now, 0.5 * (self.step + self.pending_work))
        };
        let for_room = larger(bytes + ahead.bytes - self.room, 0.0) * self.room_freeing;
        let for_place = (ahead.places + 1.0 - self.places) * self.place_freeing;
        backlog + ahead.work + CONTENTION * larger(for_place, for_room) + self.step
    }

    #[inline(always)]
    pub fn cost(&self, job: &Job, found: Match, ahead: Demand, now: f32) -> f32 {
        let (own, cached) = (self.demand(job.length, found), length(found.cached) * self.hit_rate);
        let repaid = larger(job.common - cached, 0.0) * job.common_discount;
        let per_byte = self.prefill * (1.0 + STREAM_WEIGHT * self.streams) + job.followers_price;
        // A prefill that is already waiting may share its step, and so end later.
        let shared_step =
            if self.pending_work > 0.0 { smaller(own.work, self.lookahead) } else { 0.0 };
        let prefill = prefill_bytes(job.length, cached + repaid) * per_byte + shared_step;
        let slowing = self.per_token + self.empty_step * context_steps(job.length);
        let steps = job.step_price * (self.step + slowing * self.streams);
        let eviction = job.eviction_price * self.crowding * (job.length - cached);
        self.wait(own.bytes, ahead, now) + prefill + steps + eviction + self.place_price
    }
}
