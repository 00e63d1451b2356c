//! The CPU back end: bf16 weights and KV cache, f32 sums and residual.
//!
//! A sequence's results are the same to the bit whatever else is in its batch, however its prompt
//! was chunked, and on any number of threads.

mod attention;
mod batch;
mod cache;
mod chunk;
mod instructions;
mod matrix;
mod memory;
mod norm;
mod panels;
mod picker;
mod pool;
mod product;
mod sampler;
mod simd;

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;

use self::attention::{Attention, Layer};
use self::batch::Batch;
use self::cache::KvCache;
pub use self::instructions::InstructionSet;
use self::matrix::{Matrix, Output};
use self::memory::{Arena, Grid};
use self::norm::Norm;
use self::panels::{Packer, Panels};
use self::picker::Picker;
use self::pool::Pool;
use self::simd::Simd;
use super::{Activation, Backend, Embeddings, HeadNorms, LayerNorm, Role};
use crate::config::ModelConfig;
use crate::{
    BLOCK_TOKENS, EncoderInput, InputTokens, ModelLimits, ModelOptions, SequenceInput,
    SequenceOutput, Tensor, picks,
};

/// Rows in one task of a norm.
const NORM_ROWS: usize = 16;
/// The KV cache's default size, unless one full-length sequence needs more.
const KV_CACHE_BYTES: usize = 1 << 30;

enum Buffer<E> {
    Wide(Grid<f32>),
    MatrixInput(Grid<E>),
}

/// The grid in a buffer whose role the forward pass fixes.
macro_rules! grid {
    ($role:ident, $buffer:expr) => {
        match $buffer {
            Buffer::$role(grid) => grid,
            _ => unreachable!("a buffer is used outside its role"),
        }
    };
}

struct Cpu<S: Simd> {
    simd: S,
    pool: Pool,
    weights: Arena,
    /// `None` where matrices are packed as they are loaded.
    packer: Option<Packer>,
    config: ModelConfig,
    limits: ModelLimits,
    attention: Attention<S>,
    /// Until a decoder's is allocated, one layer that holds one step, as an encoder needs.
    cache: KvCache,
    batch: Batch,
    /// How many rows the operations work on.
    rows: usize,
    picker: Picker<S>,
    /// What the latest step sampled for each of its sequences.
    sampled: Vec<u32>,
    finished: VecDeque<Vec<SequenceOutput>>,
}

impl<S: Simd> Cpu<S> {
    fn new(
        simd: S,
        config: &ModelConfig,
        limits: ModelLimits,
        options: &ModelOptions,
    ) -> Result<Self> {
        let threads = options.cpu_threads()?;
        let (weights, total) = (2 * config.parameters(), memory::total_bytes() as u64);
        ensure!(
            weights < total,
            "the model's weights take {}, but there is only {} of memory",
            HumanBytes(weights),
            HumanBytes(total)
        );
        // Serving from the checkpoint needs room for its file beside the packed copy.
        let serves_at_once = !options.wait_for_packing && 4 * weights <= total;
        // The other threads are left for the tokenizer and the first requests.
        let packer = serves_at_once.then(|| Packer::start(threads.div_ceil(2))).transpose();
        Ok(Self {
            simd,
            packer: packer.context("cannot start the CPU threads")?,
            pool: Pool::new(threads).context("cannot start the CPU threads")?,
            weights: Arena::new(weights as usize)?,
            config: config.clone(),
            limits,
            attention: Attention::new(simd, config, threads)?,
            cache: KvCache::new(
                config,
                1,
                limits.max_step_tokens / BLOCK_TOKENS + limits.max_sequences,
            )?,
            batch: Batch::default(),
            rows: 0,
            picker: Picker::new(simd, config.vocab_size, threads)?,
            sampled: Vec::new(),
            finished: VecDeque::new(),
        })
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer<S::Element>,
        delta: Option<&Buffer<S::Element>>,
        weight: &[f32],
        bias: Option<&[f32]>,
        output: &mut Buffer<S::Element>,
    ) {
        let (residual, output) = (&*grid!(Wide, residual), &*grid!(MatrixInput, output));
        let delta = delta.map(|delta| grid!(Wide, delta));
        let norm = Norm {
            weight,
            bias,
            width: self.config.hidden_size,
            epsilon: self.config.norm_epsilon,
        };
        let (simd, rows) = (self.simd, self.rows);
        self.pool.run(rows.div_ceil(NORM_ROWS), &|task, _| {
            simd.enable(
                #[inline(always)]
                || {
                    for row in task * NORM_ROWS..rows.min((task + 1) * NORM_ROWS) {
                        // SAFETY: each task has its own rows.
                        let (residual, output) = unsafe {
                            (
                                residual.part_mut(row, 0, residual.width),
                                output.part_mut(row, 0, output.width),
                            )
                        };
                        norm.apply(simd, residual, delta.map(|delta| delta.row(row)), output);
                    }
                },
            );
        });
    }

    fn attend(
        &mut self,
        index: usize,
        qkv: &mut Buffer<S::Element>,
        norms: Option<&HeadNorms<Vec<f32>>>,
        output: &mut Buffer<S::Element>,
        picked_only: bool,
    ) {
        let (layer, qkv) =
            (Layer { cache: &self.cache, index, batch: &self.batch }, grid!(Wide, qkv));
        self.attention.store(&mut self.pool, &layer, qkv, norms);
        self.attention.attend(&mut self.pool, &layer, qkv, grid!(MatrixInput, output), picked_only);
    }
}

impl<S: Simd> Backend for Cpu<S> {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Buffer = Buffer<S::Element>;

    const STEPS_IN_FLIGHT: usize = 1;

    fn matrix(
        &mut self,
        parts: &[Tensor],
        bias: Option<&[f32]>,
        activation: Activation,
    ) -> Result<Matrix> {
        let panels = Arc::new(Panels::new(&mut self.weights, parts, activation)?);
        match &self.packer {
            Some(packer) if parts[0].random().is_none() => {
                parts.iter().for_each(Tensor::preload);
                packer.enqueue(&panels);
            }
            _ => panels.pack(&mut self.pool)?,
        }
        Ok(Matrix::new(panels, bias))
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        let mut padded = values.to_vec();
        padded.resize(values.len().next_multiple_of(product::PANEL), 0.0);
        Ok(padded)
    }

    fn buffer(&mut self, width: usize, role: Role) -> Result<Self::Buffer> {
        let rows = self.limits.max_step_tokens;
        Ok(match role {
            Role::MatrixInput => Buffer::MatrixInput(Grid::padded(rows, width)?),
            Role::Residual | Role::MatrixOutput => Buffer::Wide(Grid::padded(rows, width)?),
        })
    }

    fn allocate_kv_cache(&mut self, blocks: Option<usize>) -> Result<usize> {
        let block_bytes = KvCache::block_bytes(&self.config);
        let spare = memory::total_bytes().saturating_sub(2 * self.config.parameters() as usize);
        let one_sequence = self.limits.max_model_len.div_ceil(BLOCK_TOKENS);
        let usual = (KV_CACHE_BYTES / block_bytes)
            .clamp(one_sequence, one_sequence.saturating_mul(self.limits.max_sequences));
        let blocks = blocks.unwrap_or(usual.min(spare / 4 / block_bytes).max(1));
        let bytes = blocks.saturating_mul(block_bytes);
        ensure!(
            bytes <= spare,
            "the KV cache would take {}, but the weights leave {}; lower --kv-cache-tokens",
            HumanBytes(bytes as u64),
            HumanBytes(spare as u64)
        );
        self.cache = KvCache::new(&self.config, self.config.layers, blocks)?;
        Ok(blocks)
    }

    fn linear(
        &mut self,
        input: &Self::Buffer,
        matrix: &Matrix,
        output: &mut Self::Buffer,
    ) -> Result<()> {
        let output = match output {
            Buffer::Wide(grid) => Output::Wide(grid),
            Buffer::MatrixInput(grid) => Output::Activated(grid),
        };
        matrix.multiply(self.simd, &mut self.pool, grid!(MatrixInput, input), 0..self.rows, output)
    }

    fn run_step(
        &mut self,
        step: &[SequenceInput],
        mut pass: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let rope = &self.config.decoder().context("an encoder cannot generate")?.rope;
        let batch = &mut self.batch;
        batch.clear();
        for sequence in step {
            let tokens = match sequence.input {
                InputTokens::Tokens(tokens) => tokens,
                InputTokens::Previous(index) => &self.sampled[index..=index],
            };
            batch.push(tokens, sequence.position, sequence.blocks.iter().copied());
        }
        self.rows = batch.tokens.len();
        batch.rotations.resize(self.rows * self.config.head_size, 0.0);
        let positions = step.iter().flat_map(|sequence| sequence.position..sequence.end());
        positions
            .zip(batch.rotations.chunks_mut(self.config.head_size))
            .for_each(|(position, row)| rope.fill(position, row));
        self.cache.provide(&mut self.pool, &batch.slots);
        batch.picked.extend(picks(step).map(|(_, row, _)| row));
        pass(self)
    }

    fn embed(&mut self, table: &Matrix, residual: &mut Self::Buffer) -> Result<()> {
        self.packer.as_ref().map_or(Ok(()), Packer::check)?;
        let (residual, tokens) = (&*grid!(Wide, residual), &self.batch.tokens);
        self.pool.try_run(tokens.len(), &|row, _| {
            // SAFETY: each task has its own row.
            let output = unsafe { residual.part_mut(row, 0, residual.width) };
            output.fill(0.0);
            table.add_row(tokens[row] as usize, output)
        })
    }

    fn add_rms_norm(
        &mut self,
        residual: &mut Self::Buffer,
        delta: Option<&Self::Buffer>,
        weight: &Vec<f32>,
        output: &mut Self::Buffer,
    ) -> Result<()> {
        self.add_norm(residual, delta, weight, None, output);
        Ok(())
    }

    fn paged_attention(
        &mut self,
        layer: usize,
        qkv: &mut Self::Buffer,
        norms: Option<&HeadNorms<Vec<f32>>>,
        output: &mut Self::Buffer,
    ) -> Result<()> {
        self.attend(layer, qkv, norms, output, layer + 1 == self.config.layers);
        Ok(())
    }

    fn drop_unpicked_rows(
        &mut self,
        attended: &mut Self::Buffer,
        residual: &mut Self::Buffer,
    ) -> Result<()> {
        let (attended, residual) = (grid!(MatrixInput, attended), grid!(Wide, residual));
        for (to, &from) in self.batch.picked.iter().enumerate().filter(|&(to, &from)| to != from) {
            attended.copy_row(from, to);
            residual.copy_row(from, to);
        }
        self.rows = self.batch.picked.len();
        Ok(())
    }

    fn sample(
        &mut self,
        step: &[SequenceInput],
        hidden: &Self::Buffer,
        head: &Matrix,
    ) -> Result<()> {
        let outputs = self.picker.pick(
            &mut self.pool,
            step,
            &self.batch,
            grid!(MatrixInput, hidden),
            head,
        )?;
        self.sampled.clear();
        self.sampled.extend(
            outputs.iter().map(|output| output.sampled.as_ref().map_or(0, |sampled| sampled.token)),
        );
        self.finished.push_back(outputs);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<SequenceOutput>> {
        self.finished.pop_front().context("no step is in flight")
    }

    fn embed_batch(
        &mut self,
        batch: &[EncoderInput],
        tables: &Embeddings<Matrix>,
        residual: &mut Self::Buffer,
    ) -> Result<()> {
        self.batch.clear();
        for input in batch {
            self.batch.push(input.tokens, 0, self.batch.blocks.len() as u32..);
        }
        self.rows = self.batch.tokens.len();
        self.embed(&tables.word, residual)?;
        let residual = &*grid!(Wide, residual);
        self.pool.try_run(batch.len(), &|index, _| {
            for (position, row) in self.batch.spans[index].rows.clone().enumerate() {
                // SAFETY: each task has its own rows.
                let output = unsafe { residual.part_mut(row, 0, residual.width) };
                tables.position.add_row(position, output)?;
                tables.token_type.add_row(batch[index].token_types[position] as usize, output)?;
            }
            Ok(())
        })
    }

    fn add_layer_norm(
        &mut self,
        residual: &mut Self::Buffer,
        delta: Option<&Self::Buffer>,
        norm: &LayerNorm<Vec<f32>>,
        output: &mut Self::Buffer,
    ) -> Result<()> {
        self.add_norm(residual, delta, &norm.weight, Some(&norm.bias), output);
        Ok(())
    }

    fn full_attention(&mut self, qkv: &mut Self::Buffer, output: &mut Self::Buffer) -> Result<()> {
        self.attend(0, qkv, None, output, false);
        Ok(())
    }

    fn read(&mut self, residual: &Self::Buffer) -> Result<Vec<f32>> {
        let residual = grid!(Wide, residual);
        Ok((0..self.rows)
            .map(|row| &residual.row(row)[..self.config.hidden_size])
            .collect::<Vec<_>>()
            .concat())
    }
}
