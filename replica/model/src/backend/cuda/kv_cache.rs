//! The memory of the paged KV caches. kv_cache.cuh describes a block's layout.

use std::rc::Rc;

use anyhow::Result;

use super::gpu::Gpu;
use super::memory::DeviceMemory;
use crate::shapes::{AttentionShape, BLOCK_TOKENS};

const TOKENS_BLOCK_BYTES: usize = BLOCK_TOKENS * size_of::<u32>();

#[derive(Default)]
pub struct KvBlocks {
    /// The size of one block in each layer.
    layer_block_bytes: Vec<usize>,
    /// Never cleared: kernels do not read past a sequence's end.
    layers: Vec<DeviceMemory>,
    /// The token in each slot, which penalties read.
    tokens: Option<DeviceMemory>,
}

impl KvBlocks {
    /// Returns the layer's index. Must come before [`Self::allocate`].
    pub fn add_layer(&mut self, shape: AttentionShape) -> usize {
        self.layer_block_bytes.push(2 * BLOCK_TOKENS * shape.kv_width() * size_of::<half::bf16>());
        self.layer_block_bytes.len() - 1
    }

    /// The size of one block over all layers, with its tokens.
    pub fn block_bytes(&self) -> usize {
        self.layer_block_bytes.iter().sum::<usize>() + TOKENS_BLOCK_BYTES
    }

    pub fn allocate(&mut self, gpu: &Rc<Gpu>, blocks: usize) -> Result<()> {
        let allocate = |block_bytes: &usize| DeviceMemory::uninitialized(gpu, blocks * block_bytes);
        self.layers = self.layer_block_bytes.iter().map(allocate).collect::<Result<_>>()?;
        self.tokens = Some(allocate(&TOKENS_BLOCK_BYTES)?);
        Ok(())
    }

    pub fn layer_address(&self, layer: usize) -> u64 {
        self.layers[layer].address
    }

    /// 0 where no blocks are allocated, as for an encoder.
    pub fn tokens_address(&self) -> u64 {
        self.tokens.as_ref().map_or(0, |tokens| tokens.address)
    }
}
