//! Opens a model on the CPU, with the widest instruction set that the CPU has.

use anyhow::{Context, Result};

use crate::backend::cpu::Cpu;
use crate::backend::cpu::simd::{self, Simd};
use crate::checkpoint::TensorStore;
use crate::config::ModelConfig;
use crate::device::Device;
use crate::layers::LayerStack;
use crate::options::{ModelLimits, ModelOptions};
use crate::runner::LoadedModel;

/// A build of the CPU back end for one instruction set.
#[derive(Clone, Copy)]
pub struct InstructionSet {
    pub name: &'static str,
    /// Whether activations are rounded to bf16 before each product.
    rounds_activations: bool,
    load: fn(&ModelConfig, &TensorStore, ModelLimits, &ModelOptions) -> Result<LoadedModel>,
}

impl InstructionSet {
    /// The sets that this CPU can run, fastest first. There is always one.
    pub fn available() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            Self::of::<simd::Avx512Bf16>("AVX-512 bf16"),
            #[cfg(target_arch = "x86_64")]
            Self::of::<simd::Avx512>("AVX-512"),
            #[cfg(target_arch = "x86_64")]
            Self::of::<simd::Avx2>("AVX2"),
            #[cfg(target_arch = "aarch64")]
            Self::of::<simd::Neon>("NEON"),
            Self::of::<simd::Portable>("no vector extensions"),
        ];
        sets.into_iter().flatten().collect()
    }

    pub(super) fn fastest() -> Self {
        Self::available()[0]
    }

    /// The fastest set that keeps activations in f32, to compare another back end with. Against a
    /// set that rounds them, the errors of both would add up, and on some machines only.
    pub fn reference() -> Self {
        let exact = Self::available().into_iter().find(|set| !set.rounds_activations);
        exact.expect("the portable set does not round")
    }

    fn of<S: Simd>(name: &'static str) -> Option<Self> {
        let rounds_activations = size_of::<S::Element>() < size_of::<f32>();
        S::detect().map(|_| Self { name, rounds_activations, load: load::<S> })
    }

    /// Opens the model on the CPU, whatever `options.device` is.
    pub fn open(
        self,
        config: &ModelConfig,
        tensors: &TensorStore,
        options: &ModelOptions,
    ) -> Result<LoadedModel> {
        let options = &ModelOptions { device: Device::Cpu, ..options.clone() };
        let limits = ModelLimits::new(config, options)?;
        let threads = options.cpu_threads()?;
        tracing::info!("running on the CPU with {}; threads: {threads}", self.name);
        (self.load)(config, tensors, limits, options)
    }
}

fn load<S: Simd>(
    config: &ModelConfig,
    tensors: &TensorStore,
    limits: ModelLimits,
    options: &ModelOptions,
) -> Result<LoadedModel> {
    let simd = S::detect().context("the CPU lacks these instructions")?;
    let mut backend = Cpu::new(simd, config.weight_bytes(), limits, options)?;
    let stack = LayerStack::load(&mut backend, config, tensors)?;
    LoadedModel::new(backend, stack, limits, options)
}
