//! Logits and sampling on the GPU. Only token ids and log-probabilities come back.

use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::adjust::{Adjustment, Adjustments};
use super::attention::Attention;
use super::event::Event;
use super::gpu::{Gpu, arguments};
use super::kernels::Kernels;
use super::linear::{Linear, Product};
use super::matrix::{BLOCK_ROWS, Matrix};
use super::memory::{Memory, Pinned, Upload};
use super::plan::{Plan, padded};
use crate::sampling::{MAX_TOP_LOGPROBS, Noise};
use crate::{Logprobs, ModelLimits, Pick, Sampled, Sampling, SequenceInput, SequenceOutput, picks};

/// The fewest rows of logits kept at once. Scoring a prompt reads the head once for this many.
const MIN_LOGIT_ROWS: usize = 128;

/// Mirrors the struct in sample.cu.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Draw {
    target: i32,
    top: i32,
    result: u32,
    sequence: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    noise: Noise,
    adjustment: Adjustment,
}

impl Draw {
    fn sampling(sampling: &Sampling, position: usize, adjustment: Adjustment) -> Self {
        Self {
            target: -1,
            top: sampling.logprobs.map_or(-1, |top| top as i32),
            temperature: if sampling.is_greedy() { 0.0 } else { sampling.temperature },
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            noise: Noise::new(sampling.seed, position),
            adjustment,
            ..Self::zeroed()
        }
    }

    /// A token, its log-probability, and a pair for each of the likeliest.
    fn result_words(&self) -> usize {
        2 + 2 * self.top.max(0) as usize
    }
}

/// One step's results on their way to the host.
struct Pending {
    draws: Vec<Draw>,
    sequences: usize,
    results: Pinned,
    done: Event,
}

impl Pending {
    fn outputs(&mut self) -> Result<Vec<SequenceOutput>> {
        self.done.wait()?;
        let results = self.results.as_mut::<u32>();
        let mut outputs = vec![SequenceOutput::default(); self.sequences];
        for draw in &self.draws {
            let words = &results[draw.result as usize..][..draw.result_words()];
            let logprobs = (draw.top >= 0).then(|| Logprobs {
                logprob: f32::from_bits(words[1]),
                top: words[2..].chunks(2).map(|pair| (pair[0], f32::from_bits(pair[1]))).collect(),
            });
            let output = &mut outputs[draw.sequence as usize];
            if draw.target < 0 {
                output.sampled = Some(Sampled { token: words[0], logprobs });
            } else {
                output.prompt_logprobs.extend(logprobs);
            }
        }
        Ok(outputs)
    }
}

pub struct Sampler {
    /// Each sequence's latest token, where the next step's embedding finds it.
    pub sampled: Memory,
    upload: Upload,
    picked_rows: Vec<u32>,
    adjustments: Adjustments,
    picked: Memory,
    logits: Memory,
    logit_rows: usize,
    /// The blocks in one launch of `sample`, each of which has a row of the next two. A
    /// multiprocessor runs one at a time, so more would only take memory.
    blocks: usize,
    originals: Memory,
    counts: Memory,
    results: Memory,
    idle: Vec<Pending>,
    in_flight: VecDeque<Pending>,
    vocab_size: usize,
    kernels: Rc<Kernels>,
    gpu: Rc<Gpu>,
}

impl Sampler {
    pub fn new(
        gpu: &Rc<Gpu>,
        kernels: &Rc<Kernels>,
        hidden_size: usize,
        limits: ModelLimits,
    ) -> Result<Self> {
        let ModelLimits { vocab_size, max_step_tokens: tokens, max_sequences: sequences, .. } =
            limits;
        let logit_rows = padded(sequences.max(MIN_LOGIT_ROWS));
        let blocks = logit_rows.min(gpu.multiprocessors);
        let row_bytes = vocab_size.next_multiple_of(BLOCK_ROWS) * 4;
        let result_bytes = tokens * (2 + 2 * MAX_TOP_LOGPROBS) * 4;
        let pending = || -> Result<Pending> {
            let (results, done) = (Pinned::new(gpu, result_bytes)?, Event::new(gpu)?);
            Ok(Pending { draws: Vec::new(), sequences: 0, results, done })
        };
        let adjustments = Adjustments::new(vocab_size);
        let [mask_bytes, bias_bytes] = adjustments.capacity(sequences);
        let lists = [tokens * 4, tokens * size_of::<Draw>(), mask_bytes, bias_bytes];
        Ok(Self {
            sampled: Memory::zeroed(gpu, sequences * 4)?,
            upload: Upload::new(gpu, &lists)?,
            picked_rows: Vec::new(),
            adjustments,
            picked: Memory::zeroed(gpu, logit_rows * hidden_size * 2)?,
            logits: Memory::uninitialized(gpu, logit_rows * row_bytes)?,
            logit_rows,
            blocks,
            originals: Memory::uninitialized(gpu, blocks * row_bytes)?,
            counts: Memory::zeroed(gpu, blocks * row_bytes)?,
            results: Memory::uninitialized(gpu, result_bytes)?,
            idle: vec![pending()?, pending()?],
            in_flight: VecDeque::new(),
            vocab_size,
            kernels: kernels.clone(),
            gpu: gpu.clone(),
        })
    }

    /// Whether the step before the last has been collected, and so its uploads are done with.
    pub fn has_room(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Follows the pass that `attention` has planned.
    pub fn submit(
        &mut self,
        step: &[SequenceInput],
        attention: &Attention,
        hidden: &Memory,
        head: &Matrix,
        linear: &mut Linear,
    ) -> Result<()> {
        let mut pending = self.idle.pop().context("two steps are already in flight")?;
        let words = self.describe(step, &attention.plan, &mut pending);
        if words > 0 {
            self.launch(&pending.draws, attention, hidden, head, linear)?;
            // SAFETY: the buffer is not touched again before `done` has been waited for.
            unsafe { self.results.start_read(&mut pending.results.as_mut::<u32>()[..words]) }?;
        }
        pending.done.record()?;
        self.in_flight.push_back(pending);
        Ok(())
    }

    pub fn collect(&mut self) -> Result<Vec<SequenceOutput>> {
        let mut pending = self.in_flight.pop_front().context("no step is in flight")?;
        let outputs = pending.outputs()?;
        self.idle.push(pending);
        Ok(outputs)
    }

    /// Lists the step's draws, and returns the size of their results in words.
    fn describe(&mut self, step: &[SequenceInput], plan: &Plan, pending: &mut Pending) -> usize {
        let compacted = !plan.kept.is_empty();
        pending.sequences = step.len();
        pending.draws.clear();
        self.picked_rows.clear();
        self.adjustments.clear();
        let mut words = 0;
        for (index, row, pick) in picks(step) {
            let draw = match pick {
                Pick::Sample(sampling) => {
                    let length = step[index].end();
                    let adjustment = self.adjustments.add(sampling, plan.tables[index], length);
                    Draw::sampling(sampling, length, adjustment)
                }
                Pick::Score { target, top } => {
                    Draw { target: target as i32, top: top as i32, ..Draw::zeroed() }
                }
            };
            pending.draws.push(Draw { result: words as u32, sequence: index as u32, ..draw });
            self.picked_rows.push(if compacted { self.picked_rows.len() } else { row } as u32);
            words += draw.result_words();
        }
        words
    }

    fn launch(
        &mut self,
        draws: &[Draw],
        attention: &Attention,
        hidden: &Memory,
        head: &Matrix,
        linear: &mut Linear,
    ) -> Result<()> {
        let Adjustments { masks, biases, .. } = &self.adjustments;
        let lists = [
            cast_slice(&self.picked_rows),
            cast_slice(draws),
            cast_slice(masks),
            cast_slice(biases),
        ];
        // SAFETY: a `Pending` was idle, so at most one earlier step is uncollected.
        let [rows, draws_address, masks, biases] = unsafe { self.upload.send(lists) }?;
        for first in (0..draws.len()).step_by(self.logit_rows) {
            let count = self.logit_rows.min(draws.len() - first);
            let rows = rows + 4 * first as u64;
            let arguments = arguments![self.picked.address, hidden.address, rows, head.width / 8];
            self.gpu.launch(&self.kernels.gather, count, arguments)?;
            let (output, input, tokens) = (&self.logits, &self.picked, padded(count));
            linear.multiply(Product { output, input, matrix: head, tokens, f32_output: true })?;
            for row in (0..count).step_by(self.blocks) {
                let arguments = arguments![
                    self.results.address,
                    self.sampled.address,
                    self.logits.address + (row * head.height * 4) as u64,
                    draws_address + ((first + row) * size_of::<Draw>()) as u64,
                    masks,
                    biases,
                    attention.lists.pages,
                    attention.history(),
                    self.originals.address,
                    self.counts.address,
                    self.vocab_size,
                    head.height,
                ];
                self.gpu.launch(&self.kernels.sample, self.blocks.min(count - row), arguments)?;
            }
        }
        Ok(())
    }
}
