//! The forward pass of the Llama family, over any back end.

use anyhow::{Result, ensure};

use crate::backend::{Activation, Backend, HeadNorms, Role};
use crate::config::{DecoderConfig, ModelConfig};
use crate::sampling::MAX_TOP_LOGPROBS;
use crate::{BLOCK_TOKENS, InputTokens, ModelLimits, SequenceInput, SequenceOutput, TensorStore};

/// A loaded language model, driven from the thread that opened it.
pub trait Decoder {
    fn limits(&self) -> ModelLimits;
    /// Block ids run from 0 to this, exclusive. Each holds [`BLOCK_TOKENS`] tokens.
    fn kv_blocks(&self) -> usize;
    /// 2 where `submit` returns while the device works; 1 where it does the work itself, so that
    /// a second step would only delay the first one's tokens. Two are allowed either way.
    fn steps_in_flight(&self) -> usize;
    /// Starts a step's forward pass. Token ids must be within the vocabulary. An error is fatal.
    fn forward(&mut self, step: &[SequenceInput]) -> Result<()>;
    /// Completes the step that `forward` started. The step before may be collected in between, so
    /// each [`Sampling`](crate::Sampling) is read only now, when its mask and history can be known.
    fn sample(&mut self, step: &[SequenceInput]) -> Result<()>;
    fn submit(&mut self, step: &[SequenceInput]) -> Result<()> {
        self.forward(step)?;
        self.sample(step)
    }
    /// Waits for the oldest submitted step; one output for each of its sequences.
    fn collect(&mut self) -> Result<Vec<SequenceOutput>>;
}

struct Layer<B: Backend> {
    attention_norm: B::Vector,
    qkv: B::Matrix,
    head_norms: Option<HeadNorms<B::Vector>>,
    output: B::Matrix,
    mlp_norm: B::Vector,
    gate_up: B::Matrix,
    down: B::Matrix,
}

struct Buffers<B: Backend> {
    residual: B::Buffer,
    normed: B::Buffer,
    qkv: B::Buffer,
    attended: B::Buffer,
    gated: B::Buffer,
    delta: B::Buffer,
}

pub(crate) struct Llama<B: Backend> {
    embeddings: B::Matrix,
    layers: Vec<Layer<B>>,
    final_norm: B::Vector,
    /// `None` when tied to the embeddings.
    head: Option<B::Matrix>,
    buffers: Buffers<B>,
    backend: B,
    limits: ModelLimits,
    kv_blocks: usize,
    /// Which sequences of the latest step sampled a token.
    sampled_last: Vec<bool>,
    /// The [`outline`] of each sequence of a step that awaits sampling.
    forwarded: Vec<[usize; 4]>,
    in_flight: usize,
}

/// What decides a sequence's rows and picks.
fn outline(sequence: &SequenceInput) -> [usize; 4] {
    let targets = sequence.prompt_logprobs.map_or(0, |asked| asked.targets.len());
    [sequence.position, sequence.new_tokens(), targets, sequence.sampling.is_some().into()]
}

impl<B: Backend> Layer<B> {
    fn load(
        backend: &mut B,
        weights: &TensorStore,
        config: &ModelConfig,
        decoder: &DecoderConfig,
        index: usize,
    ) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let (query, kv) = (config.heads * config.head_size, config.kv_heads * config.head_size);
        let attention = weights.scope(format!("model.layers.{index}.self_attn."));
        let mlp = weights.scope(format!("model.layers.{index}.mlp."));
        let layer = weights.scope(format!("model.layers.{index}."));
        let head_norms = if decoder.head_norms {
            Some(HeadNorms {
                query: attention.vector(backend, "q_norm.weight", config.head_size)?,
                key: attention.vector(backend, "k_norm.weight", config.head_size)?,
            })
        } else {
            let name = format!("model.layers.{index}.self_attn.q_norm.weight");
            ensure!(
                !weights.contains(&name),
                "the checkpoint has {name}, but config.json describes a model without it"
            );
            None
        };
        let qkv = [("q_proj", query), ("k_proj", kv), ("v_proj", kv)];
        let gate_up = [("gate_proj", inner), ("up_proj", inner)];
        Ok(Self {
            attention_norm: layer.vector(backend, "input_layernorm.weight", hidden)?,
            qkv: attention.matrix(backend, &qkv, hidden, decoder.qkv_bias, Activation::None)?,
            head_norms,
            output: attention.matrix(
                backend,
                &[("o_proj", hidden)],
                query,
                decoder.output_bias,
                Activation::None,
            )?,
            mlp_norm: layer.vector(backend, "post_attention_layernorm.weight", hidden)?,
            gate_up: mlp.matrix(
                backend,
                &gate_up,
                hidden,
                decoder.mlp_bias,
                Activation::SiluGate,
            )?,
            down: mlp.matrix(
                backend,
                &[("down_proj", hidden)],
                inner,
                decoder.mlp_bias,
                Activation::None,
            )?,
        })
    }
}

impl<B: Backend> Llama<B> {
    pub(crate) fn load(
        mut backend: B,
        weights: &TensorStore,
        config: &ModelConfig,
        decoder: &DecoderConfig,
        limits: ModelLimits,
        kv_blocks: Option<usize>,
    ) -> Result<Self> {
        let hidden = config.hidden_size;
        let root = weights.scope(String::new());
        let embeddings =
            root.table(&mut backend, "model.embed_tokens", config.vocab_size, hidden)?;
        let layers = (0..config.layers)
            .map(|index| Layer::load(&mut backend, weights, config, decoder, index))
            .collect::<Result<_>>()?;
        let final_norm = root.vector(&mut backend, "model.norm.weight", hidden)?;
        let head = (!decoder.tied_embeddings)
            .then(|| root.table(&mut backend, "lm_head", config.vocab_size, hidden))
            .transpose()?;
        let buffers = Buffers {
            residual: backend.buffer(hidden, Role::Residual)?,
            normed: backend.buffer(hidden, Role::MatrixInput)?,
            qkv: backend.buffer(config.qkv_width(), Role::MatrixOutput)?,
            attended: backend.buffer(config.heads * config.head_size, Role::MatrixInput)?,
            gated: backend.buffer(config.intermediate_size, Role::MatrixInput)?,
            delta: backend.buffer(hidden, Role::MatrixOutput)?,
        };
        let kv_blocks = backend.allocate_kv_cache(kv_blocks)?;
        let max_model_len = limits.max_model_len.min(kv_blocks * BLOCK_TOKENS);
        let limits = ModelLimits { max_model_len, ..limits };
        Ok(Self {
            embeddings,
            layers,
            final_norm,
            head,
            buffers,
            backend,
            limits,
            kv_blocks,
            sampled_last: Vec::new(),
            forwarded: Vec::new(),
            in_flight: 0,
        })
    }

    /// Back ends index memory with a step's numbers, so none reaches them unchecked.
    fn validate(&self, step: &[SequenceInput]) -> Result<()> {
        let limits = self.limits;
        ensure!(self.in_flight < 2, "two steps are already in flight");
        ensure!(
            (1..=limits.max_sequences).contains(&step.len()),
            "a step has {} sequences; the limit is {}",
            step.len(),
            limits.max_sequences
        );
        let tokens: usize = step.iter().map(SequenceInput::new_tokens).sum();
        ensure!(
            tokens <= limits.max_step_tokens,
            "a step has {tokens} tokens; the limit is {}",
            limits.max_step_tokens
        );
        step.iter().try_for_each(|sequence| self.validate_sequence(sequence))
    }

    fn validate_sequence(&self, sequence: &SequenceInput) -> Result<()> {
        let limits = self.limits;
        let check_tokens = |tokens: &[u32]| {
            let largest = tokens.iter().copied().max().unwrap_or(0) as usize;
            ensure!(
                largest < limits.vocab_size,
                "token {largest} is outside the vocabulary of {}",
                limits.vocab_size
            );
            Ok(())
        };
        ensure!(sequence.new_tokens() > 0, "a sequence has no new tokens");
        ensure!(
            sequence.end() <= limits.max_model_len,
            "a sequence has {} tokens; the limit is {}",
            sequence.end(),
            limits.max_model_len
        );
        let blocks = sequence.blocks.get(..sequence.end().div_ceil(BLOCK_TOKENS));
        ensure!(
            blocks.is_some_and(|blocks| blocks
                .iter()
                .all(|&block| (block as usize) < self.kv_blocks)),
            "a block table is too short or names a block outside the cache"
        );
        match sequence.input {
            InputTokens::Tokens(tokens) => check_tokens(tokens)?,
            InputTokens::Previous(index) => {
                ensure!(
                    self.sampled_last.get(index) == Some(&true),
                    "the previous step sampled nothing for sequence {index}"
                );
            }
        }
        let mut top = 0;
        if let Some(asked) = sequence.prompt_logprobs {
            let rows = sequence.new_tokens() - usize::from(sequence.sampling.is_some());
            ensure!(
                asked.targets.len() <= rows,
                "{} targets for {rows} prompt rows",
                asked.targets.len()
            );
            check_tokens(asked.targets)?;
            top = asked.top;
        }
        if let Some(sampling) = sequence.sampling {
            if sampling.has_penalties() {
                check_tokens(sampling.prompt)?;
                check_tokens(sampling.output)?;
            }
            check_tokens(sampling.banned)?;
            sampling.logit_bias.iter().try_for_each(|&(token, _)| check_tokens(&[token]))?;
            top = top.max(sampling.logprobs.unwrap_or(0));
        }
        let most = MAX_TOP_LOGPROBS.min(limits.vocab_size);
        ensure!(top <= most, "{top} top log-probabilities; the limit is {most}");
        Ok(())
    }
}

impl<B: Backend> Decoder for Llama<B> {
    fn limits(&self) -> ModelLimits {
        self.limits
    }

    fn kv_blocks(&self) -> usize {
        self.kv_blocks
    }

    fn steps_in_flight(&self) -> usize {
        B::STEPS_IN_FLIGHT
    }

    fn forward(&mut self, step: &[SequenceInput]) -> Result<()> {
        ensure!(self.forwarded.is_empty(), "the step before has not been sampled");
        self.validate(step)?;
        self.forwarded.extend(step.iter().map(outline));
        let Buffers { residual, normed, qkv, attended, gated, delta } = &mut self.buffers;
        self.backend.run_step(step, |backend| {
            backend.embed(&self.embeddings, residual)?;
            for (index, layer) in self.layers.iter().enumerate() {
                backend.add_rms_norm(
                    residual,
                    (index > 0).then_some(delta),
                    &layer.attention_norm,
                    normed,
                )?;
                backend.linear(normed, &layer.qkv, qkv)?;
                backend.paged_attention(index, qkv, layer.head_norms.as_ref(), attended)?;
                if index + 1 == self.layers.len() {
                    backend.drop_unpicked_rows(attended, residual)?;
                }
                backend.linear(attended, &layer.output, delta)?;
                backend.add_rms_norm(residual, Some(delta), &layer.mlp_norm, normed)?;
                backend.linear(normed, &layer.gate_up, gated)?;
                backend.linear(gated, &layer.down, delta)?;
            }
            backend.add_rms_norm(residual, Some(delta), &self.final_norm, normed)
        })
    }

    fn sample(&mut self, step: &[SequenceInput]) -> Result<()> {
        self.validate(step)?;
        let is_same = self.forwarded.drain(..).eq(step.iter().map(outline));
        ensure!(is_same, "the step to sample is not the one that was started");
        let head = self.head.as_ref().unwrap_or(&self.embeddings);
        self.backend.sample(step, &self.buffers.normed, head)?;
        self.sampled_last.clear();
        self.sampled_last.extend(step.iter().map(|sequence| sequence.sampling.is_some()));
        self.in_flight += 1;
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<SequenceOutput>> {
        ensure!(self.in_flight > 0, "no step is in flight");
        self.in_flight -= 1;
        self.backend.collect()
    }
}
