//! Self-attention with grouped queries, with its projections and its KV cache.

use anyhow::{Result, ensure};

use super::buffers::Buffers;
use super::linear::Linear;
use super::norm::NormShape;
use crate::backend::{Backend, HeadTransform, NeededRows};
use crate::checkpoint::TensorScope;
use crate::config::{AttentionConfig, ModelConfig};
use crate::shapes::{Activation, AttentionShape};
use crate::weights::LinearWeights;

pub struct Attention<B: Backend> {
    pub qkv: Linear<B>,
    pub output: Linear<B>,
    shape: AttentionShape,
    transform: HeadTransform<B::Vector, B::RopeTable>,
    /// `None` for bidirectional attention.
    cache: Option<B::KvCache>,
}

impl<B: Backend> Attention<B> {
    pub fn load(
        backend: &mut B,
        scope: &TensorScope,
        model: &ModelConfig,
        config: &AttentionConfig,
    ) -> Result<Self> {
        check(model, config)?;
        let (scope, shape) = (&scope.nested(config.prefix), config.shape);
        let norms = if config.head_norms {
            let (width, epsilon) = (shape.head_size, model.norm_epsilon);
            let norm = NormShape { width, epsilon, is_layer_norm: false };
            Some([norm.load(backend, scope, "q_norm")?, norm.load(backend, scope, "k_norm")?])
        } else {
            scope.refuse("q_norm.weight")?;
            None
        };
        let rope = config.rope.as_ref().map(|rope| backend.load_rope(rope)).transpose()?;

        let [query, key, value, output] = config.projections;
        let (hidden, queries, kv) = (model.hidden_size, shape.query_width(), shape.kv_width());
        let qkv = [(query, queries), (key, kv), (value, kv)];
        let qkv = LinearWeights::read(scope, &qkv, hidden, config.qkv_bias)?;
        let output = LinearWeights::read(scope, &[(output, hidden)], queries, config.output_bias)?;
        backend.prepare_attention(shape)?;
        Ok(Self {
            qkv: Linear::load(backend, qkv, Activation::None)?,
            output: Linear::load(backend, output, Activation::None)?,
            shape,
            transform: HeadTransform { norms, rope },
            cache: (!shape.is_bidirectional()).then(|| backend.add_kv_cache(shape)),
        })
    }

    /// Reads `buffers.normed` and writes `buffers.delta`. With [`NeededRows::Logits`], the other
    /// rows go no further than the KV cache.
    pub fn forward(
        &self,
        backend: &mut B,
        buffers: &mut Buffers<B>,
        rows: NeededRows,
    ) -> Result<()> {
        let Buffers { residual, normed, qkv, attended, delta, .. } = buffers;
        self.qkv.forward(backend, normed, qkv)?;
        match &self.cache {
            Some(cache) => {
                backend.write_kv(self.shape, qkv, &self.transform, cache)?;
                backend.paged_attention(self.shape, qkv, cache, rows, attended)?;
            }
            None => backend.bidirectional_attention(self.shape, qkv, attended)?,
        }
        if rows == NeededRows::Logits {
            let Linear { input_width, output_width, .. } = self.output;
            backend
                .keep_logit_rows(&mut [(&mut *attended, input_width), (residual, output_width)])?;
        }
        self.output.forward(backend, attended, delta)
    }
}

/// Refuses the combinations that no operation implements, which would otherwise run wrongly.
fn check(model: &ModelConfig, config: &AttentionConfig) -> Result<()> {
    let AttentionConfig { shape, rope, head_norms, .. } = config;
    ensure!(
        shape.is_bidirectional() == model.decoder().is_none(),
        "attention must be bidirectional in an encoder, and causal in a decoder"
    );
    ensure!(
        !shape.is_bidirectional() || rope.is_none() && !head_norms,
        "bidirectional attention with rope or head norms is not supported"
    );
    ensure!(
        rope.as_ref().is_none_or(|rope| rope.head_size() == shape.head_size),
        "a rope that does not cover the whole head is not supported"
    );
    Ok(())
}
