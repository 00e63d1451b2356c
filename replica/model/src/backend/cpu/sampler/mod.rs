//! The rule of [`crate::sampling`] on the CPU, in a few passes over a row and without sorting it.

mod edits;

use std::f32::consts::LOG2_E;

use self::edits::LogitEdits;
use super::simd::Simd;
use crate::sampling::{Logprobs, Noise, Sampled, Sampling};

/// Rows are padded to a multiple of this. A scan tests a whole chunk before it looks inside.
const CHUNK: usize = 32;

pub struct CpuSampler<S> {
    simd: S,
    vocab_size: usize,
    edits: LogitEdits,
    /// A copy of the logits before any edit, for log-probabilities.
    raw: Vec<f32>,
    candidates: Vec<(u32, f32)>,
}

impl<S: Simd> CpuSampler<S> {
    pub fn new(simd: S, vocab_size: usize) -> Self {
        Self {
            simd,
            vocab_size,
            edits: LogitEdits::new(vocab_size),
            raw: Vec::new(),
            candidates: Vec::new(),
        }
    }

    pub fn score(&mut self, logits: &mut [f32], target: u32, top: usize) -> Logprobs {
        logits[self.vocab_size..].fill(f32::NEG_INFINITY);
        let simd = self.simd;
        simd.enable(
            #[inline(always)]
            || {
                let largest = simd.largest(logits);
                let mut total = simd.splat(0.0);
                for chunk in logits.chunks_exact(S::LANES) {
                    total = simd.add(total, softmax_weights(simd, chunk, largest, 1.0));
                }
                let normalizer = largest + simd.sum_lanes(total).ln();
                self.select_largest(logits, top);
                self.candidates.sort_unstable_by(best_first);
                let top = self
                    .candidates
                    .iter()
                    .map(|&(token, logit)| (token, logit - normalizer))
                    .collect();
                Logprobs { logprob: logits[target as usize] - normalizer, top }
            },
        )
    }

    /// Overwrites `logits`.
    pub fn sample(&mut self, logits: &mut [f32], sampling: &Sampling, position: usize) -> Sampled {
        let mut raw = std::mem::take(&mut self.raw);
        if sampling.logprobs.is_some() {
            raw.clear();
            raw.extend_from_slice(logits);
        }
        logits[self.vocab_size..].fill(f32::NEG_INFINITY);
        for edit in self.edits.gather(sampling) {
            logits[edit.token as usize] =
                edit.apply(logits[edit.token as usize]).clamp(f32::MIN, f32::MAX);
        }
        let token = self.simd.enable(
            #[inline(always)]
            || self.choose(logits, sampling, Noise::new(sampling.seed, position)),
        );
        let logprobs = sampling.logprobs.map(|top| self.score(&mut raw, token, top));
        self.raw = raw;
        Sampled { token, logprobs }
    }

    #[inline(always)]
    fn choose(&mut self, logits: &mut [f32], sampling: &Sampling, noise: Noise) -> u32 {
        let simd = self.simd;
        if let Some(allowed) = sampling.allowed {
            mask(logits, allowed);
        }
        self.select_largest(logits, 1);
        let (likeliest, largest) = self.candidates.first().copied().unwrap_or_default();
        if sampling.is_greedy() {
            return likeliest;
        }
        for chunk in logits.chunks_exact_mut(S::LANES) {
            simd.store(chunk, softmax_weights(simd, chunk, largest, sampling.temperature));
        }
        // From here on a token is kept if its weight is at least `floor`. The largest weight is 1.
        let weights = &*logits;
        let mut floor = sampling.min_p.max(f32::MIN_POSITIVE);
        let top_k = sampling.top_k as usize;
        if (1..self.vocab_size).contains(&top_k) {
            self.select_largest(weights, top_k);
            floor = floor
                .max(self.candidates.iter().fold(1.0, |least, candidate| candidate.1.min(least)));
        }
        let nucleus = (sampling.top_p < 1.0).then(
            #[inline(always)]
            || sampling.top_p * mass_from(weights, floor),
        );
        // A winner outside the nucleus rules out itself and all below it, which on average is half
        // of what is left outside. The first winner inside would have won among the nucleus alone.
        while let Some(winner) = gumbel_max(simd, weights, floor, noise) {
            floor = weights[winner as usize].next_up();
            match nucleus {
                Some(nucleus) if floor <= 1.0 && mass_from(weights, floor) >= nucleus => {}
                _ => return winner,
            }
        }
        likeliest
    }

    /// Leaves the `count` largest in `candidates`, in any order; among equals, the lowest ids.
    #[inline(always)]
    fn select_largest(&mut self, values: &[f32], count: usize) {
        let candidates = &mut self.candidates;
        candidates.clear();
        if count == 0 {
            return;
        }
        let mut threshold = f32::NEG_INFINITY;
        for (index, chunk) in values.as_chunks::<CHUNK>().0.iter().enumerate() {
            if self.simd.largest(chunk) > threshold {
                let tokens = (index * CHUNK) as u32..;
                candidates.extend(tokens.zip(*chunk).filter(|&(_, value)| value > threshold));
                if candidates.len() >= 2 * count {
                    threshold = keep_best(candidates, count);
                }
            }
        }
        if candidates.len() > count {
            keep_best(candidates, count);
        }
    }
}

fn best_first(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// Returns the least value kept.
fn keep_best(candidates: &mut Vec<(u32, f32)>, count: usize) -> f32 {
    candidates.select_nth_unstable_by(count - 1, best_first);
    candidates.truncate(count);
    candidates[count - 1].1
}

/// `exp((logit - largest) / temperature)` of the first lanes of `logits`.
#[inline(always)]
fn softmax_weights<S: Simd>(simd: S, logits: &[f32], largest: f32, temperature: f32) -> S::Vector {
    simd.exp2(
        simd.mul(
            simd.sub(simd.load(logits), simd.splat(largest)),
            simd.splat(LOG2_E / temperature),
        ),
    )
}

#[inline(always)]
fn mask(logits: &mut [f32], allowed: &[u32]) {
    for (index, chunk) in logits.as_chunks_mut::<CHUNK>().0.iter_mut().enumerate() {
        let word = allowed.get(index).copied().unwrap_or(0);
        for (bit, logit) in chunk.iter_mut().enumerate() {
            *logit = if word & 1 << bit != 0 { *logit } else { f32::NEG_INFINITY };
        }
    }
}

#[inline(always)]
fn mass_from(weights: &[f32], floor: f32) -> f32 {
    let mut sums = [0.0; CHUNK];
    for chunk in weights.as_chunks::<CHUNK>().0 {
        for (sum, &weight) in sums.iter_mut().zip(chunk) {
            *sum += if weight >= floor { weight } else { 0.0 };
        }
    }
    sums.iter().sum()
}

/// The token with the largest `weight / exponential`, among weights of at least `floor`.
#[inline(always)]
fn gumbel_max<S: Simd>(simd: S, weights: &[f32], floor: f32, noise: Noise) -> Option<u32> {
    let (mut winner, mut best) = (None, 0.0);
    for (index, chunk) in weights.as_chunks::<CHUNK>().0.iter().enumerate() {
        // A token's uniform draw is a lower bound on its exponential one, and testing against that
        // avoids nearly every logarithm.
        let first = (index * CHUNK) as u32;
        let mut margins = [0.0; CHUNK];
        for (offset, (margin, &weight)) in margins.iter_mut().zip(chunk).enumerate() {
            let bound = weight - best * noise.uniform(first + offset as u32);
            *margin = if weight >= floor { bound } else { 0.0 };
        }
        if simd.largest(&margins) > 0.0 {
            for (offset, &weight) in
                chunk.iter().enumerate().filter(|&(offset, _)| margins[offset] > 0.0)
            {
                let score = weight / noise.exponential(first + offset as u32);
                if score > best {
                    (winner, best) = (Some(first + offset as u32), score);
                }
            }
        }
    }
    winner
}

#[cfg(test)]
mod tests;
