//! Turns an encoder's hidden states into an embedding or a score.
//!
//! This runs on the host: it ends with one row for each input, which is too little for a device.

use anyhow::Result;

use crate::checkpoint::TensorScope;
use crate::config::{EncoderTask, Pooling};

pub enum PoolingHead {
    Embed { pooling: Pooling, normalize: bool },
    Score { pooler: HostLinear, classifier: HostLinear },
}

impl PoolingHead {
    /// The pooler is part of the `encoder`, and the classifier is at the checkpoint's `top`.
    pub fn load(
        task: EncoderTask,
        encoder: &TensorScope,
        top: &TensorScope,
        hidden: usize,
    ) -> Result<Self> {
        Ok(match task {
            EncoderTask::Embed { pooling, normalize } => Self::Embed { pooling, normalize },
            EncoderTask::Score { .. } => Self::Score {
                pooler: HostLinear::load(&encoder.nested("pooler.dense."), hidden, hidden)?,
                classifier: HostLinear::load(&top.nested("classifier."), 1, hidden)?,
            },
        })
    }

    /// `rows` are one input's final hidden states.
    pub fn apply(&self, rows: &[f32], width: usize) -> Vec<f32> {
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

/// A linear layer in f32, for one row at a time.
pub struct HostLinear {
    weights: Vec<f32>,
    bias: Vec<f32>,
}

impl HostLinear {
    fn load(module: &TensorScope, outputs: usize, inputs: usize) -> Result<Self> {
        Ok(Self {
            weights: module.tensor("weight", &[outputs, inputs])?.to_f32()?,
            bias: module.vector("bias", outputs)?,
        })
    }

    fn apply(&self, input: &[f32]) -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().zip(input).map(|(w, x)| w * x).sum::<f32>();
        let rows = self.weights.chunks(input.len());
        rows.zip(&self.bias).map(|(row, bias)| dot(row) + bias).collect()
    }
}
