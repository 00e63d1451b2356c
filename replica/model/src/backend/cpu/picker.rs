//! From a step's final hidden rows to its sampled tokens and log-probabilities.

use anyhow::Result;
use parking_lot::Mutex;

use super::batch::Batch;
use super::matrix::{Matrix, Output};
use super::memory::Grid;
use super::pool::Pool;
use super::sampler::Sampler;
use super::simd::Simd;
use crate::{Pick, SequenceInput, SequenceOutput, picks};

/// Rows of logits held at once.
const LOGIT_ROWS: usize = 64;

pub struct Picker<S> {
    simd: S,
    logits: Grid<f32>,
    /// One for each thread.
    samplers: Vec<Mutex<Sampler<S>>>,
}

impl<S: Simd> Picker<S> {
    pub fn new(simd: S, vocab_size: usize, threads: usize) -> Result<Self> {
        let samplers = (0..threads).map(|_| Mutex::new(Sampler::new(simd, vocab_size))).collect();
        Ok(Self { simd, logits: Grid::padded(LOGIT_ROWS, vocab_size)?, samplers })
    }

    /// `hidden` has only the picked rows.
    pub fn pick(
        &mut self,
        pool: &mut Pool,
        step: &[SequenceInput],
        batch: &Batch,
        hidden: &Grid<S::Element>,
        head: &Matrix,
    ) -> Result<Vec<SequenceOutput>> {
        let mut outputs = vec![SequenceOutput::default(); step.len()];
        for (sequence, output) in step.iter().zip(&mut outputs) {
            output.prompt_logprobs.resize(
                sequence.prompt_logprobs.map_or(0, |asked| asked.targets.len()),
                Default::default(),
            );
        }
        let outputs = Mutex::new(outputs);
        let picks: Vec<_> = picks(step).collect();
        for (first, picks) in (0..).step_by(LOGIT_ROWS).zip(picks.chunks(LOGIT_ROWS)) {
            let rows = first..first + picks.len();
            head.multiply(self.simd, pool, hidden, rows, Output::Wide(&mut self.logits))?;
            pool.run(picks.len(), &|task, thread| {
                let (index, row, pick) = picks[task];
                // SAFETY: each task has its own row.
                let logits = unsafe { self.logits.part_mut(task, 0, self.logits.width) };
                let mut sampler = self.samplers[thread].lock();
                match pick {
                    Pick::Sample(sampling) => {
                        let sampled = sampler.sample(logits, sampling, step[index].end());
                        outputs.lock()[index].sampled = Some(sampled);
                    }
                    Pick::Score { target, top } => {
                        let logprobs = sampler.score(logits, target, top);
                        outputs.lock()[index].prompt_logprobs
                            [row - batch.spans[index].rows.start] = logprobs;
                    }
                }
            });
        }
        Ok(outputs.into_inner())
    }
}
