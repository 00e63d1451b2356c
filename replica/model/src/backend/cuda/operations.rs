//! The [`Backend`] operations, as launches in one stream.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use super::attention::{Attention, Lists};
use super::budget::Budget;
use super::gpu::{Gpu, arguments};
use super::graph::Graph;
use super::kernels::{Kernel, Kernels};
use super::linear::{Choices, Linear, Product};
use super::matrix::{Loader, Matrix};
use super::memory::{Memory, Upload};
use super::plan::{MAX_GRAPH_ROWS, padded};
use super::sampler::Sampler;
use crate::backend::{Activation, Backend, Embeddings, HeadNorms, LayerNorm, Role};
use crate::config::ModelConfig;
use crate::{EncoderInput, ModelLimits, ModelOptions, SequenceInput, SequenceOutput, Tensor};

/// The residual is f32, and every other buffer bf16.
pub struct Cuda {
    /// By padded rows and launched splits. `None` when graphs are off.
    graphs: Option<BTreeMap<(usize, usize), Graph>>,
    upload: Upload,
    attention: Attention,
    linear: Linear,
    /// Only a decoder has one.
    sampler: Option<Sampler>,
    loader: Loader,
    budget: Budget,
    config: ModelConfig,
    /// The padded rows that operations work on.
    rows: usize,
    max_rows: usize,
    kernels: Rc<Kernels>,
    gpu: Rc<Gpu>,
}

impl Cuda {
    pub fn new(
        gpu: &Rc<Gpu>,
        kernels: &Rc<Kernels>,
        config: &ModelConfig,
        limits: ModelLimits,
        options: &ModelOptions,
        choices: Choices,
    ) -> Result<Self> {
        let max_rows = padded(limits.max_step_tokens);
        let attention = Attention::new(gpu, kernels, config, limits)?;
        let lists = attention.plan.capacity(
            limits.max_step_tokens,
            limits.max_sequences,
            limits.max_model_len,
        );
        let decoder = config.decoder();
        Ok(Self {
            graphs: (!options.no_cuda_graphs && !gpu.switches.sync).then(BTreeMap::new),
            upload: Upload::new(gpu, &lists)?,
            attention,
            linear: Linear::new(
                gpu,
                kernels,
                decoder.map(|_| max_rows * 2 * config.intermediate_size),
                choices,
            )?,
            sampler: decoder
                .map(|_| Sampler::new(gpu, kernels, config.hidden_size, limits))
                .transpose()?,
            loader: Loader::default(),
            budget: Budget::new(options.gpu_memory_fraction)?,
            config: config.clone(),
            rows: 0,
            max_rows,
            kernels: kernels.clone(),
            gpu: gpu.clone(),
        })
    }

    /// # Safety
    /// As [`Upload::send`].
    unsafe fn send_plan(&mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        let [rows, splits, tiles, merges, pages, kept] =
            unsafe { self.upload.send(self.attention.plan.lists()) }?;
        self.attention.lists = Lists { rows, splits, tiles, merges, pages, kept };
        self.attention.launched_splits = self.attention.plan.live_splits;
        self.rows = self.attention.plan.rows.len();
        Ok(())
    }

    fn launch_embed(
        &self,
        residual: &Memory,
        words: &Matrix,
        positions: u64,
        token_types: u64,
    ) -> Result<()> {
        let arguments = arguments![
            residual.address,
            self.attention.lists.rows,
            self.sampler.as_ref().map_or(0, |sampler| sampler.sampled.address),
            self.attention.history(),
            words.weights.address,
            positions,
            token_types,
            words.width,
        ];
        self.gpu.launch(&self.kernels.embed, self.rows, arguments)
    }

    fn launch_norm(
        &self,
        output: &Memory,
        residual: &Memory,
        delta: Option<&Memory>,
        weight: &Memory,
        bias: u64,
    ) -> Result<()> {
        let ModelConfig { hidden_size, norm_epsilon, .. } = self.config;
        let kernel =
            Kernel { threads: (hidden_size / 16).next_multiple_of(32), ..self.kernels.add_norm };
        let delta = delta.map_or(0, |delta| delta.address);
        let arguments = arguments![
            output.address,
            residual.address,
            delta,
            weight.address,
            bias,
            hidden_size,
            norm_epsilon
        ];
        self.gpu.launch(&kernel, self.rows, arguments)
    }
}

const NO_SAMPLER: &str = "an encoder cannot generate";

impl Backend for Cuda {
    type Matrix = Matrix;
    type Vector = Memory;
    type Buffer = Memory;

    const STEPS_IN_FLIGHT: usize = 2;

    fn matrix(
        &mut self,
        parts: &[Tensor],
        bias: Option<&[f32]>,
        activation: Activation,
    ) -> Result<Matrix> {
        self.loader.load(&self.gpu, &self.kernels, parts, bias, activation)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Memory> {
        Memory::holding(&self.gpu, values)
    }

    fn buffer(&mut self, width: usize, role: Role) -> Result<Memory> {
        Memory::zeroed(
            &self.gpu,
            self.max_rows * width * if role == Role::Residual { 4 } else { 2 },
        )
    }

    fn allocate_kv_cache(&mut self, blocks: Option<usize>) -> Result<usize> {
        self.loader = Loader::default();
        let blocks = self.budget.kv_blocks(&self.gpu, &self.config, blocks)?;
        self.attention.allocate_cache(blocks)?;
        Ok(blocks)
    }

    fn linear(&mut self, input: &Memory, matrix: &Matrix, output: &mut Memory) -> Result<()> {
        self.linear.multiply(Product {
            output,
            input,
            matrix,
            tokens: self.rows,
            f32_output: false,
        })
    }

    fn run_step(
        &mut self,
        step: &[SequenceInput],
        mut pass: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        ensure!(
            self.sampler.as_ref().context(NO_SAMPLER)?.has_room(),
            "two steps are already in flight"
        );
        self.attention.plan.for_decoder(step);
        // SAFETY: at most one earlier step is uncollected.
        unsafe { self.send_plan() }?;
        let rows = self.rows;
        let repeats = self.attention.plan.tiles.is_empty() && rows <= MAX_GRAPH_ROWS;
        let Some(graphs) = self.graphs.as_ref().filter(|_| repeats) else {
            return pass(self);
        };
        let large_enough = (rows, self.attention.launched_splits)..(rows + 1, 0);
        if let Some((_, graph)) = graphs.range(large_enough).next() {
            return graph.launch();
        }
        // The first step of a size runs plainly, so that cuBLASLt plans and loads its kernels
        // outside any capture. `warm` makes that step at start.
        pass(self)?;
        for splits in self.attention.plan.graph_splits() {
            self.attention.launched_splits = splits;
            let graph = Graph::capture(&self.gpu.clone(), || pass(self))
                .context("cannot capture a CUDA graph; --no-cuda-graphs runs without them")?;
            self.graphs.get_or_insert_default().insert((rows, splits), graph);
        }
        Ok(())
    }

    fn embed(&mut self, table: &Matrix, residual: &mut Memory) -> Result<()> {
        self.launch_embed(residual, table, 0, 0)
    }

    fn add_rms_norm(
        &mut self,
        residual: &mut Memory,
        delta: Option<&Memory>,
        weight: &Memory,
        output: &mut Memory,
    ) -> Result<()> {
        self.launch_norm(output, residual, delta, weight, 0)
    }

    fn paged_attention(
        &mut self,
        layer: usize,
        qkv: &mut Memory,
        norms: Option<&HeadNorms<Memory>>,
        output: &mut Memory,
    ) -> Result<()> {
        self.attention.write_cache(layer, qkv, norms)?;
        self.attention.attend(Some(layer), qkv, output)
    }

    fn drop_unpicked_rows(&mut self, attended: &mut Memory, residual: &mut Memory) -> Result<()> {
        let count = self.attention.plan.kept.len();
        if count == 0 {
            return Ok(());
        }
        let kernel = &self.kernels.compact;
        for buffer in [attended, residual] {
            let octets = buffer.bytes / self.max_rows / 16;
            let arguments = arguments![buffer.address, self.attention.lists.kept, count, octets];
            self.gpu.launch(kernel, octets.div_ceil(kernel.threads), arguments)?;
        }
        self.rows = padded(count);
        Ok(())
    }

    fn sample(&mut self, step: &[SequenceInput], hidden: &Memory, head: &Matrix) -> Result<()> {
        self.sampler.as_mut().context(NO_SAMPLER)?.submit(
            step,
            &self.attention,
            hidden,
            head,
            &mut self.linear,
        )
    }

    fn collect(&mut self) -> Result<Vec<SequenceOutput>> {
        self.sampler.as_mut().context(NO_SAMPLER)?.collect()
    }

    fn embed_batch(
        &mut self,
        batch: &[EncoderInput],
        tables: &Embeddings<Matrix>,
        residual: &mut Memory,
    ) -> Result<()> {
        self.attention.plan.for_encoder(batch);
        // SAFETY: each batch ends with `read`, which waits for the stream.
        unsafe { self.send_plan() }?;
        self.launch_embed(
            residual,
            &tables.word,
            tables.position.weights.address,
            tables.token_type.weights.address,
        )
    }

    fn add_layer_norm(
        &mut self,
        residual: &mut Memory,
        delta: Option<&Memory>,
        norm: &LayerNorm<Memory>,
        output: &mut Memory,
    ) -> Result<()> {
        self.launch_norm(output, residual, delta, &norm.weight, norm.bias.address)
    }

    fn full_attention(&mut self, qkv: &mut Memory, output: &mut Memory) -> Result<()> {
        self.attention.attend(None, qkv, output)
    }

    fn read(&mut self, residual: &Memory) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.attention.plan.tokens * self.config.hidden_size];
        residual.read(&mut values)?;
        Ok(values)
    }
}
