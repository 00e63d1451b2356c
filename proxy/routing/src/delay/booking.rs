//! Follows each attempt from placement to its end, and learns from how long its stages take.

use super::Planner;
use super::backlog::{STEPS_TO_FIRST_TOKEN, Serial};
use super::cost::{context_steps, prefill_bytes};
use crate::prefix::Match;
use crate::{Fingerprint, Seconds, TokenUsage};

/// Bounds the index, however large the caches are.
const MOST_IDLE_RUNS: usize = 200_000;
/// In less, the template and the round trip outweigh the text.
const LEAST_TELLING_BYTES: f32 = 256.0;
const LEAST_TELLING_TOKENS: f32 = 8.0;
/// Caches work in blocks, so a short match may truly give no hit.
const LEAST_TELLING_MATCH: f32 = 1024.0;

/// How far an attempt got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Answered,
    /// The client left first, perhaps after the prefill.
    Abandoned,
    /// The replica turned it away or failed, so it has not cached the prompt.
    Refused,
}

/// What was expected of one attempt, to compare with what happens.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Booking {
    serial: Serial,
    slot: usize,
    streamed: bool,
    length: f32,
    cached: f32,
    /// Its part in the replica's `doubtful_bytes`.
    doubtful_bytes: u32,
    placed_at: Seconds,
    /// Nothing was waiting for prefill ahead of it.
    went_first: bool,
    expected_first_token: f32,
    /// The replica at the first token, or at placement until then.
    decoding_from: Moment,
    answer_bytes: u32,
}

#[derive(Debug, Clone, Copy)]
struct Moment {
    at: Seconds,
    work_done: Seconds,
    streams: f32,
    context: f32,
}

impl Planner {
    fn moment(&self, slot: usize, now: Seconds) -> Moment {
        let replica = &self.replicas[slot];
        let (streams, context) =
            (replica.in_flight as f32 + replica.others, replica.context(&self.traffic));
        Moment { at: now, work_done: replica.backlog.work_done(now), streams, context }
    }

    pub fn book(
        &mut self,
        slot: usize,
        prompt: &Fingerprint,
        streamed: bool,
        now: Seconds,
    ) -> Booking {
        let (found, idle_since) = self.index.acquire(slot, prompt);
        let (length, cached) = (prompt.length() as f32, prompt.cached_given(found.cached) as f32);
        if self.replicas[slot].could_hold(length, &self.fleet) {
            self.traffic.prompt_bytes.add(length);
            self.traffic.uncached_bytes.add(length - cached);
        }
        if let Some(since) = idle_since.filter(|_| cached > 0.0) {
            self.traffic.pause.add((now - since) as f32);
        }

        let (decoding_from, most_runs) =
            (self.moment(slot, now), MOST_IDLE_RUNS / self.replicas.len());
        let (replica, outlook) = (&mut self.replicas[slot], &self.outlooks[slot]);
        let went_first = replica.backlog.requests() == 0;
        let hit = Match { cached: prompt.cached_given(found.cached), ..found };
        let demand = outlook.demand(length, hit);
        let serial = replica.backlog.push(demand, streamed, outlook.step, now);
        replica.silent += u32::from(!streamed);
        replica.context_bytes += u64::from(prompt.length());
        let is_doubtful = prompt.length() > replica.longest_answered;
        let doubtful_bytes = if is_doubtful { prompt.length() - found.cached } else { 0 };
        replica.doubtful_bytes += u64::from(doubtful_bytes);
        let capacity = replica.our_capacity(&self.fleet) as u64;
        self.index.trim(slot, capacity.saturating_add(replica.doubtful_bytes), most_runs);
        let expected_first_token = (replica.backlog.free_at() - now) as f32;
        Booking {
            serial,
            slot,
            streamed,
            length,
            cached,
            doubtful_bytes,
            placed_at: now,
            went_first,
            expected_first_token,
            decoding_from,
            answer_bytes: 0,
        }
    }

    pub fn first_token(&mut self, booking: &mut Booking, now: Seconds) {
        let replica = &mut self.replicas[booking.slot];
        replica.longest_answered = replica.longest_answered.max(booking.length as u32);
        replica.doubtful_bytes -= u64::from(std::mem::take(&mut booking.doubtful_bytes));
        if !booking.streamed {
            return;
        }
        let (slot, outlook) = (booking.slot, self.outlooks[booking.slot]);
        self.replicas[slot].backlog.prefilled(booking.serial, outlook.step, now);
        booking.decoding_from = self.moment(slot, now);
        // A short prefill is lost in the time that the steps around it take.
        let enough = self.traffic.uncached_bytes.get().unwrap_or(0.0).max(LEAST_TELLING_BYTES);
        if booking.went_first && booking.length - booking.cached >= 0.99 * enough {
            let took = (now - booking.placed_at) as f32;
            let steps = self.fleet.step.get().map_or(0.0, |_| STEPS_TO_FIRST_TOKEN * outlook.step);
            let bytes = prefill_bytes(booking.length, booking.cached * outlook.hit_rate);
            self.learn_prefill(slot, (took - steps).max(took / 4.0) / bytes);
        }
    }

    /// The answer is complete. Without usage, each event is taken for a token.
    pub fn measured(
        &mut self,
        booking: &mut Booking,
        events: u32,
        usage: Option<TokenUsage>,
        now: Seconds,
    ) {
        let (slot, outlook) = (booking.slot, self.outlooks[booking.slot]);
        let is_telling = booking.length >= LEAST_TELLING_BYTES;
        if let Some(usage) = usage.filter(|usage| is_telling && usage.prompt_tokens > 0) {
            let (replica, bytes_per_token) =
                (&mut self.replicas[slot], booking.length / usage.prompt_tokens as f32);
            replica.hardware.bytes_per_token.add(bytes_per_token);
            self.fleet.bytes_per_token.add(bytes_per_token);
            if let Some(cached) =
                usage.cached_tokens.filter(|_| booking.cached >= LEAST_TELLING_MATCH)
            {
                replica.hit_rate.add((cached as f32 * bytes_per_token / booking.cached).min(1.0));
            }
        }
        let tokens = usage.map_or(events as f32, |usage| usage.completion_tokens as f32);
        booking.answer_bytes =
            (tokens * self.replicas[slot].speeds(&self.fleet).bytes_per_token) as u32;
        self.traffic.duration.add((now - booking.placed_at) as f32);
        if booking.streamed || usage.is_some() {
            self.traffic.answer_tokens.add(tokens);
        }

        let (from, to) = (booking.decoding_from, self.moment(slot, now));
        let (took, stalled) = ((to.at - from.at) as f32, (to.work_done - from.work_done) as f32);
        let for_tokens = outlook.per_token * (from.streams + to.streams) / 2.0;
        let empty_steps = 1.0 + context_steps((from.context + to.context) / 2.0);
        if booking.streamed && tokens >= LEAST_TELLING_TOKENS {
            let (step, stall) = (took / (tokens - 1.0), stalled / (tokens - 1.0));
            self.learn_step(slot, (step - stall - for_tokens).max(step / 8.0) / empty_steps);
        } else if !booking.streamed && is_telling && usage.is_some() {
            // Only the sum shows, so both speeds are scaled alike.
            let decoding = tokens * (outlook.empty_step * empty_steps + for_tokens);
            let slowness = took / (stalled.max(booking.expected_first_token) + decoding);
            self.learn_prefill(slot, outlook.prefill * slowness);
            self.learn_step(slot, outlook.empty_step * slowness);
        }
    }

    pub fn release(&mut self, booking: &Booking, prompt: &Fingerprint, fate: Fate, now: Seconds) {
        let (replica, in_use) = (&mut self.replicas[booking.slot], self.index.in_use(booking.slot));
        replica.backlog.withdraw(booking.serial, fate == Fate::Answered, now);
        replica.doubtful_bytes -= u64::from(booking.doubtful_bytes);
        replica.silent -= u32::from(!booking.streamed);
        replica.context_bytes -= u64::from(prompt.length());
        if fate == Fate::Refused {
            return self.index.withdraw(booking.slot, prompt, now);
        }
        self.index.release(booking.slot, prompt, booking.answer_bytes, now);
        replica.resting +=
            (in_use - self.index.in_use(booking.slot)) as f32 + booking.answer_bytes as f32;
    }

    fn learn_prefill(&mut self, slot: usize, sample: f32) {
        self.replicas[slot].hardware.prefill.add(sample);
        self.fleet.prefill.add(sample);
    }

    fn learn_step(&mut self, slot: usize, sample: f32) {
        self.replicas[slot].hardware.step.add(sample);
        self.fleet.step.add(sample);
    }
}
