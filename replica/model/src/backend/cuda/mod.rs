//! The CUDA back end: bf16, cuBLASLt for large projections, and our own kernels for the rest.
//!
//! The driver, NVRTC and cuBLASLt are loaded at run time, so building needs no toolkit. Tests
//! put an emulator in the place of those three libraries and run all of this code against it.

mod adjust;
mod attention;
mod blas;
mod budget;
mod cache;
mod check;
mod compile;
mod event;
mod gpu;
mod graph;
mod kernels;
mod linear;
mod matrix;
mod memory;
mod operations;
mod plan;
mod probe;
mod sampler;
mod switches;
mod tuning;
mod warm;

use std::time::Instant;

use anyhow::Result;

pub use probe::gpu_count;

use self::budget::Budget;
use self::gpu::Gpu;
use self::kernels::Kernels;
use self::linear::Choices;
use self::operations::Cuda;
use crate::config::ModelConfig;
use crate::{LoadedModel, ModelLimits, ModelOptions, TensorStore};

/// Loads a model on `cuda:ordinal`, once that GPU has agreed with the CPU on a small one.
pub(crate) fn open(
    ordinal: usize,
    config: &ModelConfig,
    weights: &TensorStore,
    limits: ModelLimits,
    options: &ModelOptions,
) -> Result<LoadedModel> {
    budget::check_shape(config)?;
    let start = Instant::now();
    let gpu = Gpu::open(ordinal)?;
    Budget::new(options.gpu_memory_fraction)?.check_weights(&gpu, config)?;
    let opened = start.elapsed();
    let kernels = Kernels::load(&gpu, config.head_size, config.decoder().is_none())?;
    let compiled = start.elapsed();
    let load =
        |config: &ModelConfig, weights: &TensorStore, limits, options: &ModelOptions, choices| {
            let backend = Cuda::new(&gpu, &kernels, config, limits, options, choices)?;
            LoadedModel::on_backend(backend, config, weights, limits, options)
        };
    check::against_cpu(config, options, |config, weights, limits, options| {
        load(config, weights, limits, options, Choices::new())
    })?;
    let checked = start.elapsed();
    let choices = tuning::choose(&gpu, &kernels, config, limits, options)?;
    let tuned = start.elapsed();
    let mut model = load(config, weights, limits, options, choices)?;
    gpu.synchronize()?;
    let loaded = start.elapsed();
    if let LoadedModel::Decoder(decoder) = &mut model {
        warm::every_size(decoder.as_mut())?;
    }
    tracing::info!(
        "cuda:{ordinal} ({}, sm_{}) holds {}; the driver took {opened:.2?}, kernels {:.2?}, the check {:.2?}, tuning {:.2?}, weights {:.2?}, first steps {:.2?}",
        gpu.name,
        gpu.architecture,
        memory::size(gpu.allocated.get()),
        compiled - opened,
        checked - compiled,
        tuned - checked,
        loaded - tuned,
        start.elapsed() - loaded,
    );
    Ok(model)
}
