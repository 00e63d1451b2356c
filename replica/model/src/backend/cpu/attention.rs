//! Attention over the paged cache with a running softmax, for prefill, decode and encoders alike.
//!
//! A task takes the queries that share one KV head, so each key is read once for its whole group.
//! Keys are taken in chunks at fixed positions, so the result does not depend on how a prompt was
//! split into steps.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use anyhow::Result;
use parking_lot::Mutex;

use super::batch::{Batch, Span};
use super::cache::KvCache;
use super::chunk::{CHUNK_KEYS, Chunk, Scratch, Softmax, TASK_QUERIES};
use super::memory::Grid;
use super::norm::normalize_head;
use super::pool::Pool;
use super::product::PANEL;
use super::simd::{Element, Simd};
use crate::BLOCK_TOKENS;
use crate::backend::HeadNorms;
use crate::config::ModelConfig;

/// Query `q` of a span is head `q % group` of the group, for row `q / group`.
struct Task {
    span: usize,
    kv_head: usize,
    queries: Range<usize>,
}

pub struct Attention<S: Simd> {
    simd: S,
    config: ModelConfig,
    tasks: Vec<Task>,
    scratch: Vec<Mutex<Scratch<S::Element>>>,
}

/// One layer of one step.
pub struct Layer<'a> {
    pub cache: &'a KvCache,
    pub index: usize,
    pub batch: &'a Batch,
}

impl<S: Simd> Attention<S> {
    pub fn new(simd: S, config: &ModelConfig, threads: usize) -> Result<Self> {
        let scratch = |_| Scratch::new(config.head_size).map(Mutex::new);
        Ok(Self {
            simd,
            config: config.clone(),
            tasks: Vec::new(),
            scratch: (0..threads).map(scratch).collect::<Result<_>>()?,
        })
    }

    /// Normalises and rotates queries and keys in place, and writes keys and values to the cache.
    pub fn store(
        &self,
        pool: &mut Pool,
        layer: &Layer,
        qkv: &mut Grid<f32>,
        norms: Option<&HeadNorms<Vec<f32>>>,
    ) {
        let ModelConfig { heads, kv_heads, head_size, norm_epsilon, .. } = self.config;
        let (simd, batch, qkv) = (self.simd, layer.batch, &*qkv);
        pool.run(batch.slots.len().div_ceil(BLOCK_TOKENS), &|task, _| {
            simd.enable(
                #[inline(always)]
                || {
                    for row in task * BLOCK_TOKENS..batch.slots.len().min((task + 1) * BLOCK_TOKENS)
                    {
                        // SAFETY: each task has its own rows.
                        let values =
                            unsafe { qkv.part_mut(row, 0, (heads + 2 * kv_heads) * head_size) };
                        let (rotated, values) = values.split_at_mut((heads + kv_heads) * head_size);
                        for (index, head) in rotated.chunks_exact_mut(head_size).enumerate() {
                            if let Some(norms) = norms {
                                normalize_head(
                                    simd,
                                    head,
                                    if index < heads { &norms.query } else { &norms.key },
                                    norm_epsilon,
                                );
                            }
                            if let Some(rotation) =
                                batch.rotations.get(row * head_size..(row + 1) * head_size)
                            {
                                rotate(simd, head, rotation);
                            }
                        }
                        let keys = rotated[heads * head_size..].chunks_exact(head_size);
                        for (head, (key, value)) in
                            keys.zip(values.chunks_exact(head_size)).enumerate()
                        {
                            // SAFETY: each row has its own slot, and nothing reads the cache meanwhile.
                            unsafe {
                                layer.cache.write(layer.index, batch.slots[row], head, key, value)
                            };
                        }
                    }
                },
            );
        });
    }

    /// With `picked_only`, rows that need no logits may be left unwritten.
    pub fn attend(
        &mut self,
        pool: &mut Pool,
        layer: &Layer,
        qkv: &Grid<f32>,
        output: &mut Grid<S::Element>,
        picked_only: bool,
    ) {
        let ModelConfig { heads, kv_heads, .. } = self.config;
        let group = heads / kv_heads;
        // With few rows and many threads, a group is split so that every thread has work.
        let task_queries =
            (layer.batch.slots.len() * heads / pool.threads()).clamp(1, TASK_QUERIES);
        self.tasks.clear();
        for (index, span) in layer.batch.spans.iter().enumerate() {
            let count = span.rows.len() * group;
            for kv_head in 0..kv_heads {
                for first in (0..count).step_by(task_queries) {
                    let queries = first..count.min(first + task_queries);
                    let rows = span.rows.start + first / group
                        ..span.rows.start + queries.end.div_ceil(group);
                    if !picked_only || layer.batch.is_any_picked(rows) {
                        self.tasks.push(Task { span: index, kv_head, queries });
                    }
                }
            }
        }
        let (this, output) = (&*self, &*output);
        pool.run(this.tasks.len(), &|task, thread| {
            let scratch = &mut this.scratch[thread].lock();
            this.simd.enable(
                #[inline(always)]
                || this.run_task(task, layer, qkv, output, scratch),
            );
        });
    }

    /// The keys that the span's row number `row` may see.
    #[inline(always)]
    fn visible(&self, span: &Span, row: usize) -> Range<usize> {
        let Some(decoder) = self.config.decoder() else { return 0..span.rows.len() };
        let end = span.position + row + 1;
        end.saturating_sub(decoder.sliding_window.unwrap_or(end))..end
    }

    #[inline(always)]
    fn run_task(
        &self,
        task_index: usize,
        layer: &Layer,
        qkv: &Grid<f32>,
        output: &Grid<S::Element>,
        scratch: &mut Scratch<S::Element>,
    ) {
        let (simd, head_size, group) =
            (self.simd, self.config.head_size, self.config.heads / self.config.kv_heads);
        let task = &self.tasks[task_index];
        let (span, count) = (&layer.batch.spans[task.span], task.queries.len());
        let place = |query: usize| {
            (span.rows.start + query / group, (task.kv_head * group + query % group) * head_size)
        };
        let mut states = [Softmax::EMPTY; TASK_QUERIES];
        for (index, query) in task.queries.clone().enumerate() {
            let (row, column) = place(query);
            // Scores come out in powers of 2, ready for `exp2`.
            let scale = LOG2_E / (head_size as f32).sqrt();
            scale_into(
                simd,
                &qkv.row(row)[column..][..head_size],
                scale,
                scratch.queries.row_mut(index),
            );
            scratch.sums.row_mut(index).fill(0.0);
            states[index].visible = self.visible(span, row - span.rows.start);
        }
        let (start, end) = (states[0].visible.start, states[count - 1].visible.end);
        for first_key in (start / CHUNK_KEYS * CHUNK_KEYS..end).step_by(CHUNK_KEYS) {
            let keys = CHUNK_KEYS.min(end - first_key);
            let (blocks, later) = layer.batch.table(task.span)[first_key / BLOCK_TOKENS..]
                .split_at(keys.div_ceil(BLOCK_TOKENS));
            let chunk = Chunk { layer, rows: count, kv_head: task.kv_head, blocks };
            chunk.score(simd, head_size, scratch);
            for (index, state) in states[..count].iter_mut().enumerate() {
                let scores = &mut scratch.scores.row_mut(index)[..keys.next_multiple_of(PANEL)];
                state.update(
                    simd,
                    first_key,
                    scores,
                    scratch.weights.row_mut(index),
                    scratch.sums.row_mut(index),
                );
            }
            let upcoming = match self.tasks.get(task_index + 1) {
                Some(next) if later.is_empty() => (next.kv_head, layer.batch.table(next.span)),
                _ => (task.kv_head, later),
            };
            chunk.add_values(simd, head_size, upcoming, scratch);
        }
        for (index, query) in task.queries.clone().enumerate() {
            let (row, column) = place(query);
            // SAFETY: each task has its own rows and heads.
            let output = unsafe { output.part_mut(row, column, head_size) };
            scale_into(
                simd,
                &scratch.sums.row(index)[..head_size],
                states[index].total.recip(),
                output,
            );
        }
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

#[inline(always)]
fn rotate<S: Simd>(simd: S, head: &mut [f32], rotation: &[f32]) {
    let half = head.len() / 2;
    let ((first, second), (cosines, sines)) = (head.split_at_mut(half), rotation.split_at(half));
    let whole = half / S::LANES * S::LANES;
    for at in (0..whole).step_by(S::LANES) {
        let (x, y) = (simd.load(&first[at..]), simd.load(&second[at..]));
        let (cos, sin) = (simd.load(&cosines[at..]), simd.load(&sines[at..]));
        simd.store(&mut first[at..], simd.sub(simd.mul(x, cos), simd.mul(y, sin)));
        simd.store(&mut second[at..], simd.mul_add(x, sin, simd.mul(y, cos)));
    }
    for at in whole..half {
        (first[at], second[at]) = (
            first[at] * cosines[at] - second[at] * sines[at],
            first[at] * sines[at] + second[at] * cosines[at],
        );
    }
}
