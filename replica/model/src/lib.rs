//! Checkpoints, the forward pass and its CPU and CUDA back ends.
//!
//! [`Checkpoint::fetch`] finds a model's files and [`LoadedModel::open`] loads them on a device. The
//! result is a [`Decoder`] that runs steps of generation, or an [`Encoder`] that embeds or scores.

pub mod backend;
mod checkpoint;
pub mod config;
mod decoder;
mod device;
mod encoder;
mod model;
pub mod sampling;
mod step;
pub mod testing;

pub use backend::cuda::gpu_count;
pub use checkpoint::{Checkpoint, Tensor, TensorStore};
pub use decoder::Decoder;
pub use device::Device;
pub use encoder::{Encoder, EncoderInput};
pub use model::{LoadedModel, ModelLimits, ModelOptions};
pub use sampling::Sampling;
pub use step::{
    BLOCK_TOKENS, InputTokens, Logprobs, Pick, PromptLogprobs, Sampled, SequenceInput,
    SequenceOutput, picks,
};
pub use {LoadedModel as Model, ModelOptions as Options}; // RENAME
