//! The operations that the forward passes are written over.
//!
//! A back end is opened for one model, so it knows the head counts, rope, window and epsilon from
//! the [`ModelConfig`](crate::config::ModelConfig) and the sizes to preallocate from the
//! [`ModelLimits`](crate::ModelLimits). Operations take only weights and buffers. They work on as many rows
//! as the current step has tokens, and may run asynchronously. Any error from a step is fatal.

pub mod cpu;
pub(crate) mod cuda;

use anyhow::Result;

use crate::{EncoderInput, SequenceInput, SequenceOutput, Tensor};

/// What [`Backend::linear`] does with its product, after adding the bias.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    None,
    /// The exact form, with `erf`.
    Gelu,
    /// The matrix has two parts, gate and up. The output, half as wide, is `silu(gate) * up`.
    SiluGate,
}

/// What a buffer holds, so that a back end can choose its precision.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The running sum that each layer adds to.
    Residual,
    /// Read only by a matrix product.
    MatrixInput,
    /// Written by a matrix product, and read by a norm or by attention.
    MatrixOutput,
}

/// The weights of a LayerNorm.
pub struct LayerNorm<V> {
    pub weight: V,
    pub bias: V,
}

/// Qwen3's RMS norm over each query and key head, before rope.
pub struct HeadNorms<V> {
    pub query: V,
    pub key: V,
}

/// An encoder's three embedding tables.
pub struct Embeddings<M> {
    pub word: M,
    pub position: M,
    pub token_type: M,
}

pub trait Backend: Sized {
    /// Weights of shape [outputs, inputs] in bf16, with their bias and activation.
    type Matrix;
    type Vector;
    /// Activations: `ModelLimits::max_step_tokens` rows.
    type Buffer;

    /// How many steps are worth submitting before the first is collected: 1 or 2.
    const STEPS_IN_FLIGHT: usize;

    /// Stacks the rows of `parts`, which are equally wide. `bias` has a value for each row.
    fn matrix(
        &mut self,
        parts: &[Tensor],
        bias: Option<&[f32]>,
        activation: Activation,
    ) -> Result<Self::Matrix>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector>;
    fn buffer(&mut self, width: usize, role: Role) -> Result<Self::Buffer>;
    /// Called once for a decoder, after everything else is allocated. Returns the block count,
    /// which the back end chooses unless it is given.
    fn allocate_kv_cache(&mut self, blocks: Option<usize>) -> Result<usize>;

    fn linear(
        &mut self,
        input: &Self::Buffer,
        matrix: &Self::Matrix,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// Uploads a validated step and calls `pass`. `pass` makes the same calls on the same buffers
    /// each time and has no other effect, so a back end may capture it once and replay that.
    fn run_step(
        &mut self,
        step: &[SequenceInput],
        pass: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()>;
    /// Looks up the step's tokens in `table`.
    fn embed(&mut self, table: &Self::Matrix, residual: &mut Self::Buffer) -> Result<()>;
    /// `residual += delta`, then `output = rms_norm(residual) * weight`.
    fn add_rms_norm(
        &mut self,
        residual: &mut Self::Buffer,
        delta: Option<&Self::Buffer>,
        weight: &Self::Vector,
        output: &mut Self::Buffer,
    ) -> Result<()>;
    /// Head norms, rope and the KV write, then causal attention over the paged cache. A row of
    /// `qkv` is the query heads, the key heads and the value heads; it may be overwritten.
    fn paged_attention(
        &mut self,
        layer: usize,
        qkv: &mut Self::Buffer,
        norms: Option<&HeadNorms<Self::Vector>>,
        output: &mut Self::Buffer,
    ) -> Result<()>;
    /// Called after the last attention, when only the rows of [`picks`](crate::picks) still matter.
    /// A back end may drop the others from both buffers and from the rest of the step.
    fn drop_unpicked_rows(
        &mut self,
        attended: &mut Self::Buffer,
        residual: &mut Self::Buffer,
    ) -> Result<()>;
    /// Follows `run_step`, outside `pass`: multiplies the [`picks`](crate::picks) rows of `hidden`
    /// by `head` into f32 logits, and samples or scores each as [`crate::sampling`] describes.
    fn sample(
        &mut self,
        step: &[SequenceInput],
        hidden: &Self::Buffer,
        head: &Self::Matrix,
    ) -> Result<()>;
    /// Waits for the oldest step that has not been collected.
    fn collect(&mut self) -> Result<Vec<SequenceOutput>>;

    /// Starts an encoder's step with the sum of the three embeddings. Positions start at 0 in
    /// each input.
    fn embed_batch(
        &mut self,
        batch: &[EncoderInput],
        tables: &Embeddings<Self::Matrix>,
        residual: &mut Self::Buffer,
    ) -> Result<()>;
    /// `residual = layer_norm(residual + delta)`, with a copy in `output`.
    fn add_layer_norm(
        &mut self,
        residual: &mut Self::Buffer,
        delta: Option<&Self::Buffer>,
        norm: &LayerNorm<Self::Vector>,
        output: &mut Self::Buffer,
    ) -> Result<()>;
    /// Each token attends to all of its own input, with no rope and no cache.
    fn full_attention(&mut self, qkv: &mut Self::Buffer, output: &mut Self::Buffer) -> Result<()>;
    /// Waits for the batch and returns its rows.
    fn read(&mut self, residual: &Self::Buffer) -> Result<Vec<f32>>;
}
