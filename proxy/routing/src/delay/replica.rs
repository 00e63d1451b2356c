//! One replica as the planner pictures it: its speeds, its KV cache and its backlog.

use super::backlog::{Backlog, STEPS_TO_FIRST_TOKEN};
use super::cost::{Outlook, context_steps};
use super::learning::{Hardware, Mean, Places, Traffic};
use crate::{Seconds, UpstreamEstimates};

/// Until anything is learned only the ratios matter, and nothing is held.
pub(super) const FIRST_PREFILL: f32 = 7e-6;
const FIRST_STEP_IN_BYTES: f32 = 1000.0;
const FIRST_BYTES_PER_TOKEN: f32 = 4.0;
const FIRST_CAPACITY: f32 = 2e6;

/// Enough backlog, in empty steps, that the next step is never short of prefill.
const LOOKAHEAD_STEPS: f32 = 12.0;
/// A first token is overdue when late by this many steps plus this share of the work.
const LATE_STEPS: f32 = 1.5;
const LATE_SHARE: f32 = 0.3;
/// The price of an engine's last place to run a request, in steps. It sends short prompts elsewhere first.
const LAST_PLACE_STEPS: f32 = 12.0;
/// The rest is left for running answers to grow into.
const KV_FILL: f32 = 0.99;
const KV_READING_LIFETIME: Seconds = 20.0;
/// How far through their answers running requests are on average; long ones are the likelier seen.
const ANSWER_PROGRESS: f32 = 0.7;
/// With more than this share of others' requests, they would take all the room that we wait for.
const OTHERS_SHARE: f32 = 0.25;
/// A new byte is as likely as not to evict a wanted one when the wanted are this many cachefuls.
const HALF_CROWDED_AT: f32 = 2.0;

#[derive(Debug, Clone, Copy)]
pub(super) struct Speeds {
    pub prefill: f32,
    pub empty_step: f32,
    pub bytes_per_token: f32,
}

#[derive(Debug, Clone, Copy)]
struct KvReading {
    usage: f32,
    /// The bytes of our prompts that it included.
    ours: f32,
    at: Seconds,
}

#[derive(Debug, Default)]
pub(super) struct Replica {
    pub hardware: Hardware,
    pub hit_rate: Mean<32>,
    pub places: Places,
    pub backlog: Backlog,
    pub kv_tokens: Option<u64>,
    kv: Option<KvReading>,
    /// The prompts in flight, with shared prefixes counted for each.
    pub context_bytes: u64,
    /// A longer prompt than any it has answered may be refused, so until then the bytes that such
    /// prompts add evict nothing.
    pub longest_answered: u32,
    pub doubtful_bytes: u64,
    /// Bytes of finished prompts whose follow-ups may still come, as of `rested_at`.
    pub resting: f32,
    rested_at: Seconds,
    pub in_flight: u32,
    /// Those in flight that are not streamed.
    pub silent: u32,
    pub others: f32,
    /// Beyond one for each request.
    pub extra_sequences: f32,
    /// A short prompt does not wait there for a long one.
    pub shares_steps: bool,
    /// Relative to the fleet's mean.
    pub weight: f32,
    pub life: u32,
    pub started_at: Option<f64>,
}

impl Replica {
    pub fn speeds(&self, fleet: &Hardware) -> Speeds {
        let own = &self.hardware;
        let prefill = own.prefill.or_fleets(&fleet.prefill).unwrap_or(FIRST_PREFILL);
        Speeds {
            prefill,
            empty_step: own.step.or_fleets(&fleet.step).unwrap_or(prefill * FIRST_STEP_IN_BYTES),
            bytes_per_token: own
                .bytes_per_token
                .or_fleets(&fleet.bytes_per_token)
                .unwrap_or(FIRST_BYTES_PER_TOKEN),
        }
    }

    pub fn learned(&self, fleet: &Hardware) -> Option<UpstreamEstimates> {
        fleet.prefill.get()?;
        let Speeds { prefill, empty_step, bytes_per_token } = self.speeds(fleet);
        Some(UpstreamEstimates {
            prefill_tokens_per_s: 1.0 / (prefill * bytes_per_token),
            decode_tokens_per_s: 1.0 / (empty_step + prefill * bytes_per_token),
            bytes_per_token,
            cache_bytes: self.capacity(fleet),
            max_running: self.places.limit(fleet),
        })
    }

    /// The KV cache's size in bytes of prompt, if anything tells.
    fn capacity(&self, fleet: &Hardware) -> Option<f32> {
        let from_tokens =
            self.kv_tokens.map(|tokens| tokens as f32 * self.speeds(fleet).bytes_per_token);
        let counted = from_tokens.filter(|_| fleet.bytes_per_token.get().is_some());
        counted.or(self.hardware.capacity.get()).or(from_tokens)
    }

    /// False for a prompt that is larger than the whole cache, and so is bound to be refused.
    pub fn could_hold(&self, length: f32, fleet: &Hardware) -> bool {
        length <= self.longest_answered as f32
            || length <= self.capacity(fleet).unwrap_or(FIRST_CAPACITY)
    }

    /// The part of the cache that our prompts can expect to keep.
    pub fn our_capacity(&self, fleet: &Hardware) -> f32 {
        let ours = self.in_flight as f32 + 1.0;
        self.capacity(fleet).unwrap_or(FIRST_CAPACITY) * (ours / (ours + self.others)).max(0.25)
    }

    /// Everyone's, taking others' prompts to be like ours.
    pub fn context(&self, traffic: &Traffic) -> f32 {
        self.context_bytes as f32 + self.others * traffic.prompt_bytes.get().unwrap_or(0.0)
    }

    /// `ours` is the bytes of our prompts that the engine has started. Against the share of the
    /// cache that they fill, they give its size with no tokenizer and no usage.
    pub fn read_kv(
        &mut self,
        usage: f32,
        ours: f32,
        fleet: &Hardware,
        traffic: &Traffic,
        now: Seconds,
    ) {
        self.kv = Some(KvReading { usage, ours, at: now });
        let is_telling = usage > 0.02 && ours > 0.0 && self.others * 10.0 <= self.in_flight as f32;
        if is_telling && let Some(answer_tokens) = traffic.answer_tokens.get() {
            let answer_bytes = answer_tokens * self.speeds(fleet).bytes_per_token;
            self.hardware
                .capacity
                .add((ours + ANSWER_PROGRESS * answer_bytes * self.in_flight as f32) / usage);
        }
    }

    pub fn restarted(&mut self) {
        (self.kv, self.places, self.resting) = (None, Places::default(), 0.0);
    }

    /// Whether a request that would not fit in its KV cache is better held.
    pub fn is_worth_waiting_for_room(&self, length: f32, fleet: &Hardware) -> bool {
        fleet.prefill.get().is_some()
            && self.could_hold(length, fleet)
            && self.in_flight > 0
            && self.others <= OTHERS_SHARE * self.in_flight as f32
    }

    /// How many more requests it may be sent, less one, given `places`. Others who keep its queue
    /// full would take every place that we wait for, so as many of ours may wait there as of theirs.
    fn openings(&self, places: f32) -> f32 {
        let (waiting, ours) = (-places, self.in_flight as f32);
        let ours_waiting =
            (self.backlog.requests() as f32).max(waiting * ours / (ours + self.others).max(1.0));
        places.max(waiting - 2.0 * ours_waiting - 1.0)
    }

    /// `in_use` is the bytes of our prompts in flight, with shared prefixes counted once.
    pub fn outlook(
        &mut self,
        in_use: f32,
        fleet: &Hardware,
        traffic: &Traffic,
        epoch: Seconds,
        now: Seconds,
    ) -> Outlook {
        self.backlog.expire(now);
        self.kv.take_if(|kv| now - kv.at > KV_READING_LIFETIME);
        let rested = (now - std::mem::replace(&mut self.rested_at, now)) as f32;
        self.resting *= traffic.pause.get().map_or(0.0, |pause| (-rested / pause.max(1e-3)).exp());

        let Speeds { prefill, empty_step, bytes_per_token } = self.speeds(fleet);
        let (per_token, load) = (prefill * bytes_per_token, self.in_flight as f32 + self.others);
        let streams = (load + self.extra_sequences) / self.weight;
        let step = empty_step * (1.0 + context_steps(self.context(traffic) / self.weight))
            + per_token * streams;
        let (pending_work, is_learned) = (self.backlog.work(), fleet.prefill.get().is_some());
        let due = self
            .backlog
            .next_due()
            .filter(|_| is_learned)
            .map_or(f32::MAX, |due| (due - epoch) as f32);
        let stuck_from = due + LATE_STEPS * step + LATE_SHARE * pending_work;
        let (duration, capacity) = (traffic.duration.get().unwrap_or(0.0), self.capacity(fleet));
        let room =
            |(kv, capacity): (KvReading, f32)| (KV_FILL - kv.usage) * capacity - (in_use - kv.ours);
        let limit = self.places.limit(fleet);
        let wanted = ((in_use + self.resting) / (HALF_CROWDED_AT * self.our_capacity(fleet)))
            .min(4.0)
            .powi(2);
        Outlook {
            free_at: (self.backlog.free_at() - epoch) as f32,
            stuck_from,
            // Room comes free as requests end, so a wait longer than a request has another cause.
            stuck_until: stuck_from + duration,
            pending_work,
            lookahead: if is_learned {
                LOOKAHEAD_STEPS * empty_step + STEPS_TO_FIRST_TOKEN * step
            } else {
                f32::MAX
            },
            prefill,
            empty_step,
            per_token,
            step,
            streams,
            room: self.kv.zip(capacity).map_or(f32::MAX, room),
            room_freeing: capacity.map_or(0.0, |capacity| duration / capacity),
            places: limit.map_or(f32::MAX, |limit| limit as f32 - load),
            openings: limit.map_or(f32::MAX, |limit| self.openings(limit as f32 - load)),
            place_freeing: limit.map_or(0.0, |limit| duration / limit as f32),
            place_price: limit.map_or(0.0, |limit| {
                LAST_PLACE_STEPS * step * (load / limit as f32).min(1.0).powi(6)
            }),
            crowding: wanted / (1.0 + wanted),
            hit_rate: self.hit_rate.get().unwrap_or(1.0),
        }
    }
}
