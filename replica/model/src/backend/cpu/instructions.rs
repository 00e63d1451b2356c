//! Choosing the widest instruction set that this CPU has.

use anyhow::{Context, Result};

use super::Cpu;
use super::simd::{self, Simd};
use crate::config::ModelConfig;
use crate::{LoadedModel, ModelLimits, ModelOptions, TensorStore};

type Open = fn(&ModelConfig, &TensorStore, ModelLimits, &ModelOptions) -> Result<LoadedModel>;

/// A build of the CPU back end for one instruction set.
#[derive(Clone, Copy)]
pub struct InstructionSet {
    pub name: &'static str,
    open: Open,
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

    fn of<S: Simd>(name: &'static str) -> Option<Self> {
        let open: Open = |config, weights, limits, options| {
            let simd = S::detect().context("the CPU lacks these instructions")?;
            LoadedModel::on_backend(
                Cpu::new(simd, config, limits, options)?,
                config,
                weights,
                limits,
                options,
            )
        };
        S::detect().map(|_| Self { name, open })
    }

    pub fn open(
        self,
        config: &ModelConfig,
        weights: &TensorStore,
        limits: ModelLimits,
        options: &ModelOptions,
    ) -> Result<LoadedModel> {
        tracing::info!(
            "running on the CPU with {}; threads: {}",
            self.name,
            options.cpu_threads()?
        );
        (self.open)(config, weights, limits, options)
    }
}
