//! The forward pass of BERT encoders, over any back end, with pooling and the ranking head.

use anyhow::{Result, ensure};

use crate::backend::{Activation, Backend, Embeddings, LayerNorm, Role};
use crate::checkpoint::Scope;
use crate::config::{EncoderConfig, ModelConfig, Pooling, Task};
use crate::{ModelLimits, TensorStore};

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
    fn task(&self) -> Task;
    /// For each input, its embedding (pooled and normalised as the checkpoint says) or, for
    /// [`Task::Score`], one raw logit. A batch over `max_step_tokens` runs in several passes.
    fn encode(&mut self, batch: &[EncoderInput]) -> Result<Vec<Vec<f32>>>;
}

struct Layer<B: Backend> {
    qkv: B::Matrix,
    output: B::Matrix,
    attention_norm: LayerNorm<B::Vector>,
    up: B::Matrix,
    down: B::Matrix,
    mlp_norm: LayerNorm<B::Vector>,
}

/// A dense layer that sees one row for each input, which is too little to send to a device.
struct Dense {
    weights: Vec<f32>,
    bias: Vec<f32>,
}

enum Head {
    Embed { pooling: Pooling, normalize: bool },
    Score { pooler: Dense, classifier: Dense },
}

pub(crate) struct Bert<B: Backend> {
    embeddings: Embeddings<B::Matrix>,
    embedding_norm: LayerNorm<B::Vector>,
    layers: Vec<Layer<B>>,
    head: Head,
    residual: B::Buffer,
    normed: B::Buffer,
    qkv: B::Buffer,
    attended: B::Buffer,
    activated: B::Buffer,
    delta: B::Buffer,
    backend: B,
    limits: ModelLimits,
    config: EncoderConfig,
    hidden_size: usize,
}

fn layer_norm<B: Backend>(
    backend: &mut B,
    scope: &Scope,
    name: &str,
    width: usize,
) -> Result<LayerNorm<B::Vector>> {
    Ok(LayerNorm {
        weight: scope.vector(backend, &format!("{name}LayerNorm.weight"), width)?,
        bias: scope.vector(backend, &format!("{name}LayerNorm.bias"), width)?,
    })
}

impl<B: Backend> Layer<B> {
    fn load(backend: &mut B, scope: &Scope, config: &ModelConfig) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let qkv = ["attention.self.query", "attention.self.key", "attention.self.value"]
            .map(|name| (name, hidden));
        Ok(Self {
            qkv: scope.matrix(backend, &qkv, hidden, true, Activation::None)?,
            output: scope.matrix(
                backend,
                &[("attention.output.dense", hidden)],
                hidden,
                true,
                Activation::None,
            )?,
            attention_norm: layer_norm(backend, scope, "attention.output.", hidden)?,
            up: scope.matrix(
                backend,
                &[("intermediate.dense", inner)],
                hidden,
                true,
                Activation::Gelu,
            )?,
            down: scope.matrix(
                backend,
                &[("output.dense", hidden)],
                inner,
                true,
                Activation::None,
            )?,
            mlp_norm: layer_norm(backend, scope, "output.", hidden)?,
        })
    }
}

impl Dense {
    fn load(weights: &TensorStore, name: &str, outputs: usize, inputs: usize) -> Result<Self> {
        Ok(Self {
            weights: weights.tensor(&format!("{name}.weight"), &[outputs, inputs])?.to_f32()?,
            bias: weights.tensor(&format!("{name}.bias"), &[outputs])?.to_f32()?,
        })
    }

    fn apply(&self, input: &[f32]) -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().zip(input).map(|(w, x)| w * x).sum::<f32>();
        self.weights
            .chunks(input.len())
            .zip(&self.bias)
            .map(|(row, bias)| dot(row) + bias)
            .collect()
    }
}

impl Head {
    /// `rows` are one input's final hidden states.
    fn apply(&self, rows: &[f32], width: usize) -> Vec<f32> {
        let first = &rows[..width];
        match *self {
            Self::Score { ref pooler, ref classifier } => classifier
                .apply(&pooler.apply(first).into_iter().map(f32::tanh).collect::<Vec<_>>()),
            Self::Embed { pooling, normalize } => {
                let mut pooled = first.to_vec();
                let mut divisor = 1.0;
                if pooling == Pooling::Mean {
                    for row in rows.chunks(width).skip(1) {
                        pooled.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
                        divisor += 1.0;
                    }
                }
                if normalize {
                    divisor = pooled.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
                }
                pooled.iter_mut().for_each(|x| *x /= divisor);
                pooled
            }
        }
    }
}

impl<B: Backend> Bert<B> {
    pub(crate) fn load(
        mut backend: B,
        weights: &TensorStore,
        config: &ModelConfig,
        encoder: &EncoderConfig,
        limits: ModelLimits,
    ) -> Result<Self> {
        let hidden = config.hidden_size;
        // Checkpoints saved with a task's head keep the encoder under this name.
        let prefix =
            if weights.contains("bert.embeddings.word_embeddings.weight") { "bert." } else { "" };
        let scope = weights.scope(format!("{prefix}embeddings."));
        let embeddings = Embeddings {
            word: scope.table(&mut backend, "word_embeddings", config.vocab_size, hidden)?,
            position: scope.table(
                &mut backend,
                "position_embeddings",
                config.max_positions,
                hidden,
            )?,
            token_type: scope.table(
                &mut backend,
                "token_type_embeddings",
                encoder.token_types,
                hidden,
            )?,
        };
        let layers = (0..config.layers)
            .map(|index| {
                Layer::load(
                    &mut backend,
                    &weights.scope(format!("{prefix}encoder.layer.{index}.")),
                    config,
                )
            })
            .collect::<Result<_>>()?;
        let head = match encoder.task {
            Task::Embed { pooling, normalize } => Head::Embed { pooling, normalize },
            Task::Score { .. } => Head::Score {
                pooler: Dense::load(weights, &format!("{prefix}pooler.dense"), hidden, hidden)?,
                classifier: Dense::load(weights, "classifier", 1, hidden)?,
            },
        };
        Ok(Self {
            embeddings,
            embedding_norm: layer_norm(&mut backend, &scope, "", hidden)?,
            layers,
            head,
            residual: backend.buffer(hidden, Role::Residual)?,
            normed: backend.buffer(hidden, Role::MatrixInput)?,
            qkv: backend.buffer(config.qkv_width(), Role::MatrixOutput)?,
            attended: backend.buffer(hidden, Role::MatrixInput)?,
            activated: backend.buffer(config.intermediate_size, Role::MatrixInput)?,
            delta: backend.buffer(hidden, Role::MatrixOutput)?,
            backend,
            limits,
            config: *encoder,
            hidden_size: hidden,
        })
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
        ensure!(
            input.token_types.len() == length
                && input.token_types.iter().all(|&kind| (kind as usize) < self.config.token_types),
            "each token needs a type below {}",
            self.config.token_types
        );
        Ok(())
    }

    fn forward(&mut self, batch: &[EncoderInput]) -> Result<Vec<f32>> {
        let Self { backend, residual, normed, qkv, attended, activated, delta, .. } = self;
        backend.embed_batch(batch, &self.embeddings, residual)?;
        backend.add_layer_norm(residual, None, &self.embedding_norm, normed)?;
        for layer in &self.layers {
            backend.linear(normed, &layer.qkv, qkv)?;
            backend.full_attention(qkv, attended)?;
            backend.linear(attended, &layer.output, delta)?;
            backend.add_layer_norm(residual, Some(delta), &layer.attention_norm, normed)?;
            backend.linear(normed, &layer.up, activated)?;
            backend.linear(activated, &layer.down, delta)?;
            backend.add_layer_norm(residual, Some(delta), &layer.mlp_norm, normed)?;
        }
        backend.read(residual)
    }
}

impl<B: Backend> Encoder for Bert<B> {
    fn limits(&self) -> ModelLimits {
        self.limits
    }

    fn task(&self) -> Task {
        self.config.task
    }

    fn encode(&mut self, mut batch: &[EncoderInput]) -> Result<Vec<Vec<f32>>> {
        batch.iter().try_for_each(|input| self.validate(input))?;
        let mut outputs = Vec::with_capacity(batch.len());
        while !batch.is_empty() {
            let mut tokens = 0;
            let fits = |input: &&EncoderInput| {
                tokens += input.tokens.len();
                tokens <= self.limits.max_step_tokens
            };
            let pass;
            (pass, batch) = batch
                .split_at(batch.iter().take(self.limits.max_sequences).take_while(fits).count());
            let hidden = self.forward(pass)?;
            let mut rest = hidden.as_slice();
            for input in pass {
                let rows;
                (rows, rest) = rest.split_at(input.tokens.len() * self.hidden_size);
                outputs.push(self.head.apply(rows, self.hidden_size));
            }
        }
        Ok(outputs)
    }
}
