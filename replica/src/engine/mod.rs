//! The thread that owns the model, and the handles through which requests reach it.

mod batch;
mod encoder;
mod generator;
mod queue;
mod sequence;

use std::sync::Arc;

use plimsoll_model::config::Task;
use plimsoll_model::{LoadedModel, ModelLimits};
use plimsoll_protocol::ApiError;

pub use encoder::Pooler;
pub use generator::{
    GenerationOptions, Generator, HashedPrompt, OutputToken, SequenceEnd, TokenStream,
};
pub use plimsoll_model::Logprobs;

use crate::load::Load;
use crate::metrics::Metrics;
use crate::settings::Settings;
use queue::Queue;

pub struct EngineHandle {
    pub vocabulary_size: usize,
    /// The most tokens in one sequence.
    pub max_tokens: usize,
    pub work: Service,
}

/// The one kind of work that the model does.
pub enum Service {
    Generate(Generator),
    Embed(Pooler),
    Rerank(Pooler),
}

/// Hands an [`EngineHandle`] to `ready`, then serves it on this thread until it is dropped.
///
/// An error is fatal. Returning, or a panic, drops every request's channel, which fails them all.
pub fn run(
    model: LoadedModel,
    settings: &Settings,
    metrics: &Arc<Metrics>,
    load: Option<Arc<Load>>,
    ready: impl FnOnce(EngineHandle),
) -> anyhow::Result<()> {
    let queue =
        |limits: ModelLimits| Queue::new(limits.max_sequences + settings.max_queue, metrics, load);
    let engine = |limits: ModelLimits, work| EngineHandle {
        vocabulary_size: limits.vocab_size,
        max_tokens: limits.max_model_len,
        work,
    };
    match model {
        LoadedModel::Decoder(decoder) => {
            let limits = decoder.limits();
            let (generator, commands) = Generator::new(queue(limits), settings.prefix_cache);
            let batch = batch::Batch::new(decoder, metrics.clone());
            ready(engine(limits, Service::Generate(generator)));
            batch.run(&commands)
        }
        LoadedModel::Encoder(mut encoder) => {
            let limits = encoder.limits();
            let (pooler, arrivals) = Pooler::new(queue(limits), encoder.task());
            let work = match encoder.task() {
                Task::Embed { .. } => Service::Embed(pooler),
                Task::Score { .. } => Service::Rerank(pooler),
            };
            ready(engine(limits, work));
            encoder::run(&mut *encoder, &arrivals, metrics)
        }
    }
}

fn stopped() -> ApiError {
    ApiError::new(500, "The replica's engine has failed.").with_code("engine_failed")
}

pub use {EngineHandle as Engine, GenerationOptions as Options, Service as Work}; // RENAME
pub use {HashedPrompt as Prompt, OutputToken as Token}; // RENAME
pub use {SequenceEnd as Finish, TokenStream as Generation}; // RENAME
