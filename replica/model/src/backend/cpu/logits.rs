//! From a step's final hidden states to its sampled tokens and log-probabilities.

use anyhow::Result;
use parking_lot::Mutex;

use super::matrix::{CpuMatrix, LinearOutput};
use super::memory::Grid;
use super::sampler::CpuSampler;
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use crate::backend::{LogitsAction, LogitsRequest};
use crate::sampling::Sampled;

/// Rows of logits held at once.
const LOGIT_ROWS: usize = 64;

pub struct LogitsProcessor<S> {
    simd: S,
    logits: Grid<f32>,
    /// One for each thread.
    samplers: Vec<Mutex<CpuSampler<S>>>,
}

impl<S: Simd> LogitsProcessor<S> {
    pub fn new(simd: S, vocab_size: usize, threads: usize) -> Result<Self> {
        let samplers =
            (0..threads).map(|_| Mutex::new(CpuSampler::new(simd, vocab_size))).collect();
        Ok(Self { simd, logits: Grid::padded(LOGIT_ROWS, vocab_size)?, samplers })
    }

    /// `hidden` has a row for each of `requests`.
    pub fn run(
        &mut self,
        threads: &mut ThreadPool,
        hidden: &Grid<S::Element>,
        head: &dyn CpuMatrix<S>,
        requests: &[LogitsRequest],
    ) -> Result<Vec<Sampled>> {
        let results = Mutex::new(vec![Sampled::default(); requests.len()]);
        for (first, requests) in (0..).step_by(LOGIT_ROWS).zip(requests.chunks(LOGIT_ROWS)) {
            let rows = first..first + requests.len();
            head.multiply(self.simd, threads, hidden, rows, LinearOutput::Sums(&mut self.logits))?;
            threads.run(requests.len(), &|row, thread| {
                // SAFETY: each task has its own row.
                let logits = unsafe { self.logits.part_mut(row, 0, self.logits.width) };
                let mut sampler = self.samplers[thread].lock();
                let result = match requests[row].action {
                    LogitsAction::Sample { ref sampling, position } => {
                        sampler.sample(logits, sampling, position)
                    }
                    LogitsAction::Score { target, top } => Sampled {
                        token: target,
                        logprobs: Some(sampler.score(logits, target, top)),
                    },
                };
                results.lock()[first + row] = result;
            });
        }
        Ok(results.into_inner())
    }
}
