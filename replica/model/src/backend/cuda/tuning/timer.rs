//! Times a projection's methods on made-up operands, as a step would meet them: in a graph, and
//! with weights that are not in the L2 cache.

use std::rc::Rc;

use anyhow::{Context, Result};

use super::projections::{Projection, Trial};
use crate::TensorStore;
use crate::backend::Activation;
use crate::backend::cuda::event::Event;
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::graph::Graph;
use crate::backend::cuda::kernels::Kernels;
use crate::backend::cuda::linear::{Choices, Linear, Method, Product};
use crate::backend::cuda::matrix::{Loader, Matrix};
use crate::backend::cuda::memory::Memory;

/// A method is timed over enough copies of its matrix to fill the L2 cache this many times.
const L2_FILLS: usize = 3;
const ROUNDS: usize = 3;
/// A method replaces the default only if it takes under this share of its time, so that noise
/// chooses nothing.
const MARGIN: f32 = 0.98;

pub struct Timer {
    /// Never more copies than the model has, so that they fit wherever it does.
    matrices: Vec<(Projection, Vec<Matrix>)>,
    input: Memory,
    output: Memory,
    linear: Linear,
    gpu: Rc<Gpu>,
}

impl Timer {
    /// Has operands for each of `trials`, of which there is at least one.
    pub fn new(gpu: &Rc<Gpu>, kernels: &Rc<Kernels>, trials: &[Trial]) -> Result<Self> {
        // Zeros would draw less power than real values, and so run faster.
        let random = |height, width, has_bias: bool, activation| {
            let tensor = TensorStore::random().tensor("tuning.weight", &[height, width])?;
            let bias = has_bias.then(|| vec![0.0; height]);
            Loader::default().load(gpu, kernels, &[tensor], bias.as_deref(), activation)
        };
        let mut matrices: Vec<(Projection, _)> = Vec::new();
        let (mut tokens, mut widest, mut output_bytes) = (0, 0, 0);
        for trial in trials {
            let Projection { height, width, has_bias, activation, is_head, count } =
                trial.projection;
            (tokens, widest) = (tokens.max(trial.tokens), widest.max(width));
            output_bytes = output_bytes.max(trial.tokens * height * if is_head { 4 } else { 2 });
            if matrices.iter().all(|(projection, _)| *projection != trial.projection) {
                let copies = (L2_FILLS * gpu.l2_bytes).div_ceil(height * width * 2).clamp(1, count);
                let copies = (0..copies).map(|_| random(height, width, has_bias, activation));
                matrices.push((trial.projection, copies.collect::<Result<_>>()?));
            }
        }
        let gated =
            trials.iter().filter(|trial| trial.projection.activation == Activation::SiluGate);
        let gate_up_values = gated.map(|trial| trial.tokens * trial.projection.height).max();
        Ok(Self {
            matrices,
            input: random(tokens, widest, false, Activation::None)?.weights,
            output: Memory::uninitialized(gpu, output_bytes)?,
            linear: Linear::new(gpu, kernels, gate_up_values, Choices::new())?,
            gpu: gpu.clone(),
        })
    }

    pub fn fastest(&mut self, trial: &Trial) -> Result<Method> {
        let Self { matrices, input, output, linear, gpu } = self;
        let found = matrices.iter().find(|(projection, _)| *projection == trial.projection);
        let (projection, copies) = found.context("no operands for this projection")?;
        let (tokens, f32_output) = (trial.tokens, projection.is_head);
        let product = |matrix| Product { output, input, matrix, tokens, f32_output };

        let (mut methods, mut graphs) = (Vec::new(), Vec::new());
        for method in linear.methods(product(&copies[0]))? {
            // A plain launch loads the kernel outside the capture. cuBLASLt may refuse a candidate
            // only now; a fault on the card shows at the next wait.
            if let Err(error) = linear.multiply_by(method, product(&copies[0])) {
                tracing::debug!("tuning skips {method:?}: {error:#}");
                continue;
            }
            graphs.push(Graph::capture(gpu, || {
                copies.iter().try_for_each(|matrix| linear.multiply_by(method, product(matrix)))
            })?);
            methods.push(method);
        }
        let mut times = best_times(gpu, &graphs)?;
        tracing::debug!(
            "{:?} by {methods:?} takes {times:?} ms for {} copies",
            trial.shape(),
            copies.len()
        );
        *times.first_mut().with_context(|| format!("nothing runs {:?}", trial.shape()))? *= MARGIN;
        let ranked = methods.iter().zip(times).min_by(|a, b| a.1.total_cmp(&b.1));
        Ok(ranked.map_or(methods[0], |(&method, _)| method))
    }
}

/// Each graph's least time in milliseconds. They take turns, so that a change of clock speed
/// meets them all, and the host does not wait in between, so that the card does not idle.
fn best_times(gpu: &Rc<Gpu>, graphs: &[Graph]) -> Result<Vec<f32>> {
    let mut timestamps = vec![Event::timestamp(gpu)?];
    for graph in graphs.iter().cycle().take(ROUNDS * graphs.len()) {
        graph.launch()?;
        timestamps.push(Event::timestamp(gpu)?);
    }
    let mut best = vec![f32::INFINITY; graphs.len()];
    for (turn, pair) in timestamps.windows(2).enumerate() {
        let best = &mut best[turn % graphs.len()];
        *best = best.min(pair[1].milliseconds_since(&pair[0])?);
    }
    Ok(best)
}
