//! The runner for encoders: it checks the inputs, and divides them among passes.

use anyhow::{Result, ensure};

use crate::backend::{Backend, Batch, RowToken};
use crate::config::EncoderTask;
use crate::layers::{Buffers, EncoderStack};
use crate::options::ModelLimits;

/// One text, or a query and document pair, with its special tokens.
#[derive(Debug, Clone, Copy)]
pub struct EncoderInput<'a> {
    pub tokens: &'a [u32],
    /// One for each token.
    pub token_types: &'a [u32],
}

/// A loaded embedding or reranking model, driven from the thread that opened it.
pub trait Encoder {
    fn limits(&self) -> ModelLimits;
    fn task(&self) -> EncoderTask;
    /// For each input, its embedding (pooled and normalised as the checkpoint says) or, for
    /// [`EncoderTask::Score`], one raw logit. Inputs over `max_step_tokens` run in several passes.
    fn encode(&mut self, inputs: &[EncoderInput]) -> Result<Vec<Vec<f32>>>;
}

pub struct EncoderRunner<B: Backend> {
    stack: EncoderStack<B>,
    buffers: Buffers<B>,
    backend: B,
    limits: ModelLimits,
    batch: Batch,
}

impl<B: Backend> EncoderRunner<B> {
    pub fn new(mut backend: B, stack: EncoderStack<B>, limits: ModelLimits) -> Result<Self> {
        let buffers = stack.allocate_buffers(&mut backend)?;
        Ok(Self { stack, buffers, backend, limits, batch: Batch::default() })
    }

    fn validate(&self, input: &EncoderInput) -> Result<()> {
        let (length, limit) = (input.tokens.len(), self.limits.max_model_len);
        ensure!(
            (1..=limit).contains(&length),
            "an input has {length} tokens; the limit is {limit}"
        );
        ensure!(
            input.tokens.iter().all(|&token| (token as usize) < self.limits.vocab_size),
            "a token is outside the vocabulary"
        );
        let types = self.stack.config.token_types;
        ensure!(
            input.token_types.len() == length
                && input.token_types.iter().all(|&kind| (kind as usize) < types),
            "each token needs a type below {types}"
        );
        Ok(())
    }

    /// Fills the batch with the first of `inputs` that fit a step, and returns how many those are.
    fn fill_batch(&mut self, inputs: &[EncoderInput]) -> usize {
        self.batch.clear();
        for input in inputs.iter().take(self.limits.max_sequences) {
            if self.batch.tokens.len() + input.tokens.len() > self.limits.max_step_tokens {
                break;
            }
            self.batch.push(input.tokens.iter().copied().map(RowToken::Known), 0, &[]);
            self.batch.token_types.extend(input.token_types);
        }
        self.batch.sequences.len()
    }
}

impl<B: Backend> Encoder for EncoderRunner<B> {
    fn limits(&self) -> ModelLimits {
        self.limits
    }

    fn task(&self) -> EncoderTask {
        self.stack.config.task
    }

    fn encode(&mut self, mut inputs: &[EncoderInput]) -> Result<Vec<Vec<f32>>> {
        inputs.iter().try_for_each(|input| self.validate(input))?;
        let (mut outputs, width) = (Vec::with_capacity(inputs.len()), self.stack.hidden_size());
        while !inputs.is_empty() {
            inputs = &inputs[self.fill_batch(inputs)..];
            self.backend
                .run(&self.batch, |backend| self.stack.forward(backend, &mut self.buffers))?;
            let hidden = self.backend.read_residual(&self.buffers.residual, width)?;
            outputs.extend(self.batch.sequences.iter().map(|sequence| {
                let values = sequence.rows.start * width..sequence.rows.end * width;
                self.stack.head.apply(&hidden[values], width)
            }));
        }
        Ok(outputs)
    }
}
