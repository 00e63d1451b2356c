//! The KV cache, and the launches that make up attention.

use std::rc::Rc;

use anyhow::Result;

use super::gpu::{Gpu, arguments};
use super::kernels::{Kernels, TILE_QUERIES};
use super::memory::Memory;
use super::plan::Plan;
use crate::backend::HeadNorms;
use crate::config::ModelConfig;
use crate::{BLOCK_TOKENS, ModelLimits};

/// Blocks of `decode` to aim at for each multiprocessor: two rounds of the three that fit.
const DECODE_BLOCKS_PER_MULTIPROCESSOR: usize = 6;
/// Blocks of `prefill` that fit a multiprocessor at once.
const PREFILL_BLOCKS_PER_MULTIPROCESSOR: usize = 2;
/// Far more than any context, and safe to subtract from one in an `int`.
const NO_WINDOW: usize = 1 << 30;

/// Where the current step's lists are on the GPU.
#[derive(Default, Clone, Copy)]
pub struct Lists {
    pub rows: u64,
    pub splits: u64,
    pub tiles: u64,
    pub merges: u64,
    pub pages: u64,
    pub kept: u64,
}

const HISTORY_BLOCK_BYTES: usize = BLOCK_TOKENS * size_of::<u32>();

fn layer_block_bytes(config: &ModelConfig) -> usize {
    config.kv_heads * 2 * BLOCK_TOKENS * config.head_size * 2
}

/// Bytes of one KV block over all layers, with its tokens.
pub fn block_bytes(config: &ModelConfig) -> usize {
    config.layers * layer_block_bytes(config) + HISTORY_BLOCK_BYTES
}

pub struct Attention {
    pub plan: Plan,
    pub lists: Lists,
    /// The live splits, and in a graph some of the padding after them.
    pub launched_splits: usize,
    /// One for each layer. Never cleared: kernels do not read past a sequence's end.
    cache: Vec<Memory>,
    history: Option<Memory>,
    rope_table: Option<Memory>,
    /// The records of partial.cuh. A step's prefill is done with them before its decodes start.
    partials: Memory,
    arrivals: Memory,
    config: ModelConfig,
    window: usize,
    kernels: Rc<Kernels>,
    gpu: Rc<Gpu>,
}

impl Attention {
    pub fn new(
        gpu: &Rc<Gpu>,
        kernels: &Rc<Kernels>,
        config: &ModelConfig,
        limits: ModelLimits,
    ) -> Result<Self> {
        let decoder = config.decoder();
        let window = decoder.and_then(|decoder| decoder.sliding_window).unwrap_or(NO_WINDOW);
        let spare_splits =
            (gpu.multiprocessors * DECODE_BLOCKS_PER_MULTIPROCESSOR).div_ceil(config.kv_heads);
        let slots = match decoder {
            Some(_) if !gpu.switches.no_split => {
                gpu.multiprocessors * PREFILL_BLOCKS_PER_MULTIPROCESSOR / config.kv_heads
            }
            _ => 0,
        };
        let plan = Plan::new(config.heads / config.kv_heads, window, spare_splits, slots);
        let splits = plan.split_count(limits.max_sequences);
        let records = (splits * config.heads).max(slots * config.kv_heads * TILE_QUERIES);
        let rope_table =
            decoder.map(|decoder| Memory::holding(gpu, &decoder.rope.table(limits.max_model_len)));
        Ok(Self {
            plan,
            lists: Lists::default(),
            launched_splits: 0,
            cache: Vec::new(),
            history: None,
            rope_table: rope_table.transpose()?,
            partials: Memory::uninitialized(gpu, records * (config.head_size + 4) * 4)?,
            arrivals: Memory::zeroed(gpu, splits * config.kv_heads * 4)?,
            config: config.clone(),
            window,
            kernels: kernels.clone(),
            gpu: gpu.clone(),
        })
    }

    pub fn allocate_cache(&mut self, blocks: usize) -> Result<()> {
        let layer_bytes = blocks * layer_block_bytes(&self.config);
        self.cache = (0..self.config.layers)
            .map(|_| Memory::uninitialized(&self.gpu, layer_bytes))
            .collect::<Result<_>>()?;
        self.history = Some(Memory::uninitialized(&self.gpu, blocks * HISTORY_BLOCK_BYTES)?);
        Ok(())
    }

    /// The address of the token in each slot of the cache, which penalties read.
    pub fn history(&self) -> u64 {
        self.history.as_ref().map_or(0, |history| history.address)
    }

    /// Head norms and rope, and the step's keys and values into the cache.
    pub fn write_cache(
        &self,
        layer: usize,
        qkv: &Memory,
        norms: Option<&HeadNorms<Memory>>,
    ) -> Result<()> {
        let ModelConfig { heads, kv_heads, head_size, norm_epsilon, .. } = self.config;
        let kernel = &self.kernels.rope;
        let tokens = self.plan.rows.len();
        let threads = tokens * (heads + 2 * kv_heads) * (head_size / 16).next_power_of_two();
        let arguments = arguments![
            qkv.address,
            self.cache[layer].address,
            self.lists.rows,
            self.rope_table.as_ref().map_or(0, |table| table.address),
            norms.map_or(0, |norms| norms.query.address),
            norms.map_or(0, |norms| norms.key.address),
            tokens,
            heads,
            kv_heads,
            norm_epsilon,
        ];
        self.gpu.launch(kernel, threads.div_ceil(kernel.threads), arguments)
    }

    /// Over a layer's cache, or for an encoder over `qkv` itself.
    pub fn attend(&self, layer: Option<usize>, qkv: &Memory, output: &Memory) -> Result<()> {
        let ModelConfig { heads, kv_heads, head_size, .. } = self.config;
        let Lists { splits, tiles, merges, pages, .. } = self.lists;
        let (output, qkv, partials) = (output.address, qkv.address, self.partials.address);
        let cache = layer.map_or(0, |layer| self.cache[layer].address);
        let (group, window) = (heads / kv_heads, self.window);
        let scale = std::f32::consts::LOG2_E / (head_size as f32).sqrt();
        if !self.plan.tiles.is_empty() {
            let arguments = arguments![
                output, qkv, cache, tiles, pages, partials, kv_heads, group, window, scale
            ];
            self.gpu.launch(&self.kernels.prefill, self.plan.tiles.len() * kv_heads, arguments)?;
        }
        if !self.plan.merges.is_empty() {
            let blocks = self.plan.merges.len() * kv_heads * head_size / 4;
            let arguments = arguments![output, partials, merges, kv_heads, group];
            self.gpu.launch(&self.kernels.merge_tiles, blocks, arguments)?;
        }
        if self.launched_splits > 0 {
            let arrivals = self.arrivals.address;
            let arguments = arguments![
                output, qkv, cache, splits, pages, partials, arrivals, kv_heads, group, window,
                scale
            ];
            self.gpu.launch(&self.kernels.decode, self.launched_splits * kv_heads, arguments)?;
        }
        Ok(())
    }
}
