//! Attention over the paged cache with an online softmax, for prefill, decode and encoders alike.
//!
//! A task takes the queries that share one KV head, so each key is read once for its whole group.
//! Keys are taken in chunks at fixed positions, so the result does not depend on how a prompt was
//! split into steps.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use anyhow::Result;
use parking_lot::Mutex;

use super::gemm::PANEL;
use super::key_chunk::{AttentionScratch, CHUNK_KEYS, KeyChunk, OnlineSoftmax, TASK_QUERIES};
use super::kv_cache::LayerKv;
use super::memory::Grid;
use super::simd::{Element, Simd};
use super::thread_pool::ThreadPool;
use crate::backend::{Batch, NeededRows, SequenceRows};
use crate::shapes::{AttentionMask, BLOCK_TOKENS};

/// Query `q` of a sequence is head `q % group` of the KV head's group, for row `q / group`.
struct AttentionTask {
    sequence: usize,
    kv_head: usize,
    queries: Range<usize>,
}

pub struct CpuAttention<S: Simd> {
    simd: S,
    tasks: Vec<AttentionTask>,
    /// One for each thread, with room for heads of `largest_head`.
    scratch: Vec<Mutex<AttentionScratch<S::Element>>>,
    largest_head: usize,
}

impl<S: Simd> CpuAttention<S> {
    pub fn new(simd: S) -> Self {
        Self { simd, tasks: Vec::new(), scratch: Vec::new(), largest_head: 0 }
    }

    pub fn reserve(&mut self, head_size: usize, threads: usize) -> Result<()> {
        if head_size > self.largest_head {
            let scratch = |_| AttentionScratch::new(head_size).map(Mutex::new);
            self.scratch = (0..threads).map(scratch).collect::<Result<_>>()?;
            self.largest_head = head_size;
        }
        Ok(())
    }

    pub fn attend(
        &mut self,
        threads: &mut ThreadPool,
        batch: &Batch,
        cache: LayerKv,
        needed: NeededRows,
        qkv: &Grid<f32>,
        output: &mut Grid<S::Element>,
    ) {
        let (shape, group) = (cache.shape, cache.shape.group());
        assert!(shape.head_size <= self.largest_head);
        // With few rows and many threads, a group is split so that every thread has work.
        let task_queries =
            (batch.tokens.len() * shape.heads / threads.count()).clamp(1, TASK_QUERIES);
        self.tasks.clear();
        for (sequence, SequenceRows { rows, .. }) in batch.sequences.iter().enumerate() {
            let count = rows.len() * group;
            for kv_head in 0..shape.kv_heads {
                for first in (0..count).step_by(task_queries) {
                    let queries = first..count.min(first + task_queries);
                    let rows = rows.start + first / group..rows.start + queries.end.div_ceil(group);
                    if needed == NeededRows::All || has_logit_row(batch, rows) {
                        self.tasks.push(AttentionTask { sequence, kv_head, queries });
                    }
                }
            }
        }
        let (this, output) = (&*self, &*output);
        threads.run(this.tasks.len(), &|task, thread| {
            let scratch = &mut this.scratch[thread].lock();
            this.simd.enable(
                #[inline(always)]
                || this.run_task(task, batch, cache, qkv, output, scratch),
            );
        });
    }

    #[inline(always)]
    fn run_task(
        &self,
        task_index: usize,
        batch: &Batch,
        cache: LayerKv,
        qkv: &Grid<f32>,
        output: &Grid<S::Element>,
        scratch: &mut AttentionScratch<S::Element>,
    ) {
        let (simd, head_size, group) = (self.simd, cache.shape.head_size, cache.shape.group());
        let padded_head = head_size.next_multiple_of(PANEL);
        let task = &self.tasks[task_index];
        let (sequence, count) = (&batch.sequences[task.sequence], task.queries.len());
        let place = |query: usize| {
            let head = task.kv_head * group + query % group;
            (sequence.rows.start + query / group, head * head_size)
        };
        let mut states = [OnlineSoftmax::EMPTY; TASK_QUERIES];
        for (index, query) in task.queries.clone().enumerate() {
            let (row, column) = place(query);
            // Scores come out in powers of 2, ready for `exp2`.
            let scale = LOG2_E / (head_size as f32).sqrt();
            let values = &qkv.row(row)[column..][..head_size];
            scale_into(simd, values, scale, scratch.queries.row_mut(index));
            scratch.sums.row_mut(index)[..padded_head].fill(0.0);
            states[index].visible = visible_keys(cache.shape.mask, sequence, row);
        }
        let (start, end) = (states[0].visible.start, states[count - 1].visible.end);
        for first_key in (start / CHUNK_KEYS * CHUNK_KEYS..end).step_by(CHUNK_KEYS) {
            let keys = CHUNK_KEYS.min(end - first_key);
            let (blocks, later) = batch.block_table(task.sequence)[first_key / BLOCK_TOKENS..]
                .split_at(keys.div_ceil(BLOCK_TOKENS));
            let chunk = KeyChunk { cache, queries: count, kv_head: task.kv_head, blocks };
            chunk.score(simd, scratch);
            for (index, state) in states[..count].iter_mut().enumerate() {
                let scores = &mut scratch.scores.row_mut(index)[..keys.next_multiple_of(PANEL)];
                let sums = &mut scratch.sums.row_mut(index)[..padded_head];
                state.update(simd, first_key, scores, scratch.weights.row_mut(index), sums);
            }
            let upcoming = match self.tasks.get(task_index + 1) {
                Some(next) if later.is_empty() => (next.kv_head, batch.block_table(next.sequence)),
                _ => (task.kv_head, later),
            };
            chunk.add_values(simd, upcoming, scratch);
        }
        for (index, query) in task.queries.clone().enumerate() {
            let (row, column) = place(query);
            // SAFETY: each task has its own rows and heads.
            let output = unsafe { output.part_mut(row, column, head_size) };
            let sums = &scratch.sums.row(index)[..head_size];
            scale_into(simd, sums, states[index].total.recip(), output);
        }
    }
}

fn has_logit_row(batch: &Batch, rows: Range<usize>) -> bool {
    let first = batch.logit_rows.partition_point(|&row| row < rows.start);
    batch.logit_rows.get(first).is_some_and(|&row| row < rows.end)
}

/// The positions that the batch's `row`, which belongs to `sequence`, attends to.
#[inline(always)]
fn visible_keys(mask: AttentionMask, sequence: &SequenceRows, row: usize) -> Range<usize> {
    let end = sequence.position + row - sequence.rows.start + 1;
    match mask {
        AttentionMask::Causal => 0..end,
        AttentionMask::SlidingWindow(tokens) => end.saturating_sub(tokens)..end,
        AttentionMask::Bidirectional => 0..sequence.positions().end,
    }
}

#[inline(always)]
fn scale_into<S: Simd>(simd: S, values: &[f32], scale: f32, output: &mut [S::Element]) {
    for at in (0..values.len() / S::LANES).map(|step| step * S::LANES) {
        simd.store_elements(
            &mut output[at..],
            simd.mul(simd.load(&values[at..]), simd.splat(scale)),
        );
    }
    for index in values.len() / S::LANES * S::LANES..values.len() {
        output[index] = Element::from_f32(values[index] * scale);
    }
}
