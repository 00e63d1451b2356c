//! A modelled replica: the real scheduler, with a formula in place of the model.

mod answer;
mod engine;
mod server;

use plimsoll_scheduler::{Chunk, Limits, Request, Scheduler, Sequence, SequenceId, TooLong};

pub use answer::sampled_length;
pub use server::{Args, run};

/// The seconds that a step takes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CostModel {
    pub per_step: f64,
    pub per_token: f64,
    /// For each pair of a prefilled token and a token that it attends to.
    pub per_prefill_pair: f64,
    /// For each token of context of each decoding sequence.
    pub per_decode_context: f64,
}

impl CostModel {
    /// A roofline estimate, not a measurement, for an 8B model in bf16 on an H100.
    pub const H100_8B: Self = Self {
        per_step: 6.7e-3,
        per_token: 26.7e-6,
        per_prefill_pair: 1.05e-9,
        per_decode_context: 48e-9,
    };

    pub fn slowed(self, factor: f64) -> Self {
        Self {
            per_step: self.per_step * factor,
            per_token: self.per_token * factor,
            per_prefill_pair: self.per_prefill_pair * factor,
            per_decode_context: self.per_decode_context * factor,
        }
    }

    pub fn step_seconds(&self, chunks: &[Chunk]) -> f64 {
        let chunk_seconds = |chunk: &Chunk| {
            let (start, len) = (chunk.start as f64, chunk.len as f64);
            let attention = match chunk.len {
                1 => self.per_decode_context * start,
                _ => self.per_prefill_pair * len * (start + len / 2.0),
            };
            self.per_token * len + attention
        };
        self.per_step + chunks.iter().map(chunk_seconds).sum::<f64>()
    }
}

/// The KV cache that an 8B model leaves room for on an H100.
pub const H100_8B_KV_TOKENS: usize = 420_000;

/// Larger blocks make a simulation faster, and round cache hits down further.
pub fn limits(kv_tokens: usize, block_tokens: usize) -> Limits {
    Limits {
        block_tokens,
        blocks: kv_tokens / block_tokens,
        max_step_tokens: 8192,
        max_running: 256,
    }
}

#[derive(Debug)]
pub struct Generation<T> {
    pub data: T,
    pub produced: usize,
    wanted: usize,
}

impl<T> Generation<T> {
    pub fn is_finished(&self) -> bool {
        self.produced == self.wanted
    }
}

/// Keeps no clock: the caller waits out each step, in real or virtual time.
#[derive(Debug)]
pub struct ModelledReplica<T> {
    pub scheduler: Scheduler<Generation<T>>,
    cost: CostModel,
    step: Vec<Chunk>,
}

impl<T> ModelledReplica<T> {
    pub fn new(limits: Limits, cost: CostModel) -> Self {
        Self { scheduler: Scheduler::new(limits), cost, step: Vec::new() }
    }

    /// Generates exactly `max_new_tokens`. The block hashes may already cover the answer.
    pub fn add(&mut self, request: Request, data: T) -> Result<SequenceId, TooLong> {
        let wanted = request.max_new_tokens;
        // All in one group, so that it is first come, first served, as vLLM is.
        self.scheduler.add(0, request, Generation { data, produced: 0, wanted })
    }

    /// The seconds until `finish_step` is due, or `None` if there is nothing to do.
    pub fn start_step(&mut self) -> Option<f64> {
        self.scheduler.schedule(&mut self.step);
        (!self.step.is_empty()).then(|| self.cost.step_seconds(&self.step))
    }

    /// Calls `on_token` for each sequence that gained a token, and removes the finished ones.
    pub fn finish_step(&mut self, mut on_token: impl FnMut(&mut Sequence<Generation<T>>)) {
        for chunk in self.step.drain(..).filter(|chunk| chunk.samples) {
            let Some(sequence) = self.scheduler.get_mut(chunk.id) else { continue };
            sequence.data.produced += 1;
            on_token(sequence);
            if sequence.data.is_finished() {
                self.scheduler.remove(chunk.id);
            }
        }
    }
}
