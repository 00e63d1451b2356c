//! Loads RMS norms and LayerNorms.

use anyhow::Result;

use crate::backend::{Backend, NormWeights};
use crate::checkpoint::TensorScope;
use crate::config::{ModelConfig, ModelKind};

/// The kind and size of a norm.
#[derive(Clone, Copy)]
pub struct NormShape {
    pub width: usize,
    pub epsilon: f32,
    pub is_layer_norm: bool,
}

impl NormShape {
    /// The norm that a model applies to its residual.
    pub fn of_residual(config: &ModelConfig) -> Self {
        let is_layer_norm = matches!(config.kind, ModelKind::Encoder(_));
        Self { width: config.hidden_size, epsilon: config.norm_epsilon, is_layer_norm }
    }

    pub fn load<B: Backend>(
        self,
        backend: &mut B,
        scope: &TensorScope,
        module: &str,
    ) -> Result<NormWeights<B::Vector>> {
        let Self { width, epsilon, is_layer_norm } = self;
        let mut vector =
            |name: &str| backend.load_vector(&scope.vector(&format!("{module}.{name}"), width)?);
        let gain = vector("weight")?;
        let bias = is_layer_norm.then(|| vector("bias")).transpose()?;
        Ok(NormWeights { gain, bias, width, epsilon })
    }
}
