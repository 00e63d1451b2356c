//! Whether a model fits the kernels and the card, and how much is left for its KV cache.

use anyhow::{Result, ensure};
use cudarc::driver::result::mem_get_info;

use super::attention::block_bytes;
use super::gpu::Gpu;
use super::memory::size;
use crate::BLOCK_TOKENS;
use crate::config::ModelConfig;

const DEFAULT_FRACTION: f64 = 0.9;
/// What the driver holds for a process beside its allocations: the context, library code, graphs.
const DRIVER_BYTES: usize = 1 << 30;
/// The part of that which it takes only once steps run.
const LATE_DRIVER_BYTES: usize = 1 << 29;
/// 16 million tokens. A tiny model would otherwise get more blocks than the host should track.
const MAX_BLOCKS: usize = 1 << 20;

/// Refuses the shapes that the kernels were not written for.
pub fn check_shape(config: &ModelConfig) -> Result<()> {
    let &ModelConfig { hidden_size, intermediate_size, head_size, heads, kv_heads, .. } = config;
    // The matrix-vector kernel takes 16 rows at a time, which for a gate are 8 and their 8 up rows.
    let (unit, multiple) = match config.decoder() {
        Some(_) => (8, "a multiple of 8"),
        None => (16, "a multiple of 16"),
    };
    let rules = [
        (
            head_size.is_multiple_of(16) && head_size <= 128,
            "head size",
            head_size,
            "a multiple of 16 up to 128",
        ),
        (
            hidden_size.is_multiple_of(16) && hidden_size <= 16_384,
            "hidden size",
            hidden_size,
            "a multiple of 16 up to 16384",
        ),
        (intermediate_size.is_multiple_of(unit), "intermediate size", intermediate_size, multiple),
        (
            heads / kv_heads <= 16,
            "number of query heads for each KV head",
            heads / kv_heads,
            "at most 16",
        ),
    ];
    for (holds, what, value, rule) in rules {
        ensure!(
            holds,
            "this model's {what} is {value}, and on CUDA it must be {rule}; --device cpu can run it"
        );
    }
    Ok(())
}

fn weight_bytes(config: &ModelConfig) -> usize {
    let (tables, mlp_matrices) = match config.decoder() {
        Some(decoder) => (if decoder.tied_embeddings { 1 } else { 2 }, 3),
        None => (1, 2),
    };
    let layer_rows = config.qkv_width()
        + config.heads * config.head_size
        + mlp_matrices * config.intermediate_size;
    (tables * config.vocab_size + config.layers * layer_rows).saturating_mul(config.hidden_size * 2)
}

/// A share of the card's total memory, so that replicas that start together do not race for it.
#[derive(Clone, Copy)]
pub struct Budget {
    fraction: f64,
}

impl Budget {
    pub fn new(fraction: Option<f64>) -> Result<Self> {
        let fraction = fraction.unwrap_or(DEFAULT_FRACTION);
        ensure!(
            fraction > 0.0 && fraction <= 1.0,
            "--gpu-memory-fraction is {fraction}; it must be above 0 and at most 1"
        );
        Ok(Self { fraction })
    }

    /// What may still be allocated, and the figures behind that in words.
    fn room(self, gpu: &Gpu) -> Result<(usize, String)> {
        let (free, total) = mem_get_info()?;
        let share = (total as f64 * self.fraction) as usize;
        let room = share
            .saturating_sub(DRIVER_BYTES + gpu.allocated.get())
            .min(free.saturating_sub(LATE_DRIVER_BYTES));
        let figures = format!(
            "the {} has {} free of {}, --gpu-memory-fraction {} allows {}, and the driver needs {} of that",
            gpu.name,
            size(free),
            size(total),
            self.fraction,
            size(share),
            size(DRIVER_BYTES),
        );
        Ok((room, figures))
    }

    /// Answers before any weight is read.
    pub fn check_weights(self, gpu: &Gpu, config: &ModelConfig) -> Result<()> {
        let (needed, (room, figures)) = (weight_bytes(config), self.room(gpu)?);
        ensure!(
            needed <= room,
            "the model does not fit: its weights take {} in bf16 and there is room for {}: {figures}",
            size(needed),
            size(room)
        );
        Ok(())
    }

    /// The blocks that were asked for, or all that fit.
    pub fn kv_blocks(
        self,
        gpu: &Gpu,
        config: &ModelConfig,
        wanted: Option<usize>,
    ) -> Result<usize> {
        let (room, figures) = self.room(gpu)?;
        let fitting = room / block_bytes(config);
        let blocks = wanted.unwrap_or(fitting.clamp(1, MAX_BLOCKS));
        ensure!(
            blocks <= fitting,
            "the model does not fit: a KV cache of {} tokens takes {}, and {} of weights and buffers leave {}: {figures}",
            blocks.saturating_mul(BLOCK_TOKENS),
            size(blocks.saturating_mul(block_bytes(config))),
            size(gpu.allocated.get()),
            size(room),
        );
        Ok(blocks)
    }
}
