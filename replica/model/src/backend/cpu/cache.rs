//! The paged KV cache, stored in the layout that [`Product`](super::product::Product) reads.
//!
//! One head of one block is its keys, as `[head_size / 2][16 tokens]` pairs of dimensions, and
//! then its values, as `[dimensions / 32][8][32 dimensions]` pairs of tokens.

use anyhow::Result;
use half::bf16;

use super::memory::Grid;
use super::pool::Pool;
use super::product::{GROUP, PANEL, Pair};
use super::simd::Element;
use crate::BLOCK_TOKENS;
use crate::config::ModelConfig;

const _: () = assert!(BLOCK_TOKENS == GROUP, "a block's keys are one group of columns");

/// One head of this many consecutive blocks lies together, to be read as a stream. All layers of
/// those blocks follow, so the memory in use grows with the blocks in use.
const SLAB_BLOCKS: usize = 16;

pub struct KvCache {
    heads: Grid<Pair>,
    layers: usize,
    kv_heads: usize,
    key_pairs: usize,
    /// Which slabs have memory behind them.
    provided: Vec<bool>,
}

fn head_pairs(config: &ModelConfig) -> usize {
    (config.head_size + config.head_size.next_multiple_of(PANEL)) * BLOCK_TOKENS / 2
}

impl KvCache {
    pub fn block_bytes(config: &ModelConfig) -> usize {
        config.layers * config.kv_heads * head_pairs(config) * size_of::<Pair>()
    }

    pub fn new(config: &ModelConfig, layers: usize, blocks: usize) -> Result<Self> {
        let heads = Grid::dense(
            blocks.next_multiple_of(SLAB_BLOCKS).saturating_mul(layers * config.kv_heads),
            head_pairs(config),
        )?;
        Ok(Self {
            heads,
            layers,
            kv_heads: config.kv_heads,
            key_pairs: config.head_size * BLOCK_TOKENS / 2,
            provided: vec![false; blocks.div_ceil(SLAB_BLOCKS)],
        })
    }

    /// Gets memory for `slots` on all threads at once. Left to the writes, every thread would meet
    /// the same missing page together, and each would clear a copy of it.
    pub fn provide(&mut self, pool: &mut Pool, slots: &[usize]) {
        let rows = SLAB_BLOCKS * self.layers * self.kv_heads;
        for slab in slots.iter().map(|slot| slot / BLOCK_TOKENS / SLAB_BLOCKS) {
            if !std::mem::replace(&mut self.provided[slab], true) {
                pool.run(rows, &|row, _| {
                    // SAFETY: each task has its own row, and nothing has used this slab.
                    unsafe { self.heads.part_mut(slab * rows + row, 0, 1)[0] = Pair::default() };
                });
            }
        }
    }

    #[inline(always)]
    pub fn keys(&self, layer: usize, block: u32, head: usize) -> *mut Pair {
        let (slab, block) = (block as usize / SLAB_BLOCKS, block as usize % SLAB_BLOCKS);
        self.heads
            .pointer(((slab * self.layers + layer) * self.kv_heads + head) * SLAB_BLOCKS + block, 1)
    }

    /// The 32 dimensions of the values from `dimension` on.
    #[inline(always)]
    pub fn values(&self, layer: usize, block: u32, head: usize, dimension: usize) -> *mut Pair {
        self.keys(layer, block, head).wrapping_add(self.key_pairs + dimension * BLOCK_TOKENS / 2)
    }

    /// `slot` counts tokens from the start of block 0.
    ///
    /// # Safety
    /// `key` and `value` must be one head long, and nothing else may use this slot and head.
    #[inline(always)]
    pub unsafe fn write(&self, layer: usize, slot: usize, head: usize, key: &[f32], value: &[f32]) {
        let (block, token) = ((slot / BLOCK_TOKENS) as u32, slot % BLOCK_TOKENS);
        let mut rounded = [bf16::ZERO; PANEL];
        let keys = self.keys(layer, block, head);
        for (panel, (key, value)) in key.chunks(PANEL).zip(value.chunks(PANEL)).enumerate() {
            round(key, &mut rounded);
            for (pair, &dimensions) in rounded[..key.len()].as_chunks().0.iter().enumerate() {
                // SAFETY: within the head's keys, in the caller's slot.
                unsafe {
                    keys.add((panel * PANEL / 2 + pair) * BLOCK_TOKENS + token).write(dimensions)
                };
            }
            round(value, &mut rounded);
            let values =
                self.values(layer, block, head, panel * PANEL).wrapping_add(token / 2 * PANEL);
            for (dimension, &value) in rounded[..value.len()].iter().enumerate() {
                // SAFETY: within the head's values, in the caller's half of a pair of slots.
                unsafe { values.add(dimension).cast::<bf16>().add(token % 2).write(value) };
            }
        }
    }
}

#[inline(always)]
fn round(values: &[f32], rounded: &mut [bf16]) {
    for (rounded, &value) in rounded.iter_mut().zip(values) {
        *rounded = Element::from_f32(value);
    }
}
