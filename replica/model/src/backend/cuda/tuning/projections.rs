//! The matrices that a model multiplies by, and the step sizes to time them at. No I/O.
//!
//! A projection that is missing here still runs, by its default method.

use crate::ModelLimits;
use crate::backend::Activation;
use crate::backend::cuda::blas::Shape;
use crate::backend::cuda::matrix::BLOCK_ROWS;
use crate::backend::cuda::plan::{MAX_GRAPH_ROWS, padded};
use crate::config::ModelConfig;

/// A larger product would take too much of a start to time.
const MAX_TOKENS: usize = 8192;

#[derive(Clone, Copy, PartialEq)]
pub struct Projection {
    pub height: usize,
    pub width: usize,
    pub has_bias: bool,
    pub activation: Activation,
    /// Whether it makes the logits.
    pub is_head: bool,
    /// How many of them the model has.
    pub count: usize,
}

fn of(config: &ModelConfig) -> Vec<Projection> {
    let (hidden, inner) = (config.hidden_size, config.intermediate_size);
    let in_layer = |height, width, has_bias, activation| Projection {
        height,
        width,
        has_bias,
        activation,
        is_head: false,
        count: config.layers,
    };
    let plain = |height, width, has_bias| in_layer(height, width, has_bias, Activation::None);
    let (qkv, attended) = (config.qkv_width(), config.heads * config.head_size);
    match config.decoder() {
        Some(decoder) => vec![
            plain(qkv, hidden, decoder.qkv_bias),
            plain(hidden, attended, decoder.output_bias),
            in_layer(2 * inner, hidden, decoder.mlp_bias, Activation::SiluGate),
            plain(hidden, inner, decoder.mlp_bias),
            Projection {
                is_head: true,
                count: 1,
                ..plain(config.vocab_size.next_multiple_of(BLOCK_ROWS), hidden, false)
            },
        ],
        None => vec![
            plain(qkv, hidden, true),
            plain(hidden, attended, true),
            in_layer(inner, hidden, true, Activation::Gelu),
            plain(hidden, inner, true),
        ],
    }
}

/// A projection at one padded step size.
pub struct Trial {
    pub projection: Projection,
    pub tokens: usize,
}

impl Trial {
    pub fn shape(&self) -> Shape {
        let Projection { height, width, has_bias, is_head, .. } = self.projection;
        Shape { tokens: self.tokens, height, width, has_bias, f32_output: is_head }
    }
}

/// Every size of decode step, and of larger steps the powers of two and the full one. Powers of
/// two come first, so that a start that runs out of time has covered the whole range.
pub fn trials(config: &ModelConfig, limits: ModelLimits) -> Vec<Trial> {
    let (sequences, full) = (padded(limits.max_sequences), padded(limits.max_step_tokens));
    let decodes = sequences.min(MAX_GRAPH_ROWS);
    let mut sizes: Vec<_> = (1..=full.min(MAX_TOKENS))
        .filter(|&size| size == padded(size))
        .filter(|&size| size <= decodes || size.is_power_of_two() || size == full)
        .collect();
    sizes.sort_by_key(|size| !size.is_power_of_two());
    let projections = of(config);
    let at_size = |tokens| projections.iter().map(move |&projection| Trial { projection, tokens });
    let trials = sizes.into_iter().flat_map(at_size);
    trials.filter(|trial| !trial.projection.is_head || trial.tokens <= sequences).collect()
}
