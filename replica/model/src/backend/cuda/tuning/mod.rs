//! Chooses each projection's method by timing them all on the card, and keeps the choices beside
//! the compiled kernels.
//!
//! A choice is a rank among cuBLASLt's candidates, not an algorithm's bytes, so whatever the file
//! holds gives a right result.

mod projections;
mod timer;

use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use self::timer::Timer;
use super::blas::{self, Shape};
use super::gpu::Gpu;
use super::kernels::Kernels;
use super::linear::{Choices, Method};
use super::switches::Switches;
use super::{cache, compile};
use crate::config::ModelConfig;
use crate::{ModelLimits, ModelOptions};

/// After this long a start begins timing no further shape, and leaves the rest to the next start.
const TIME_LIMIT: Duration = Duration::from_millis(1500);

/// Runs before the weights are loaded, in the memory that they will take.
pub fn choose(
    gpu: &Rc<Gpu>,
    kernels: &Rc<Kernels>,
    config: &ModelConfig,
    limits: ModelLimits,
    options: &ModelOptions,
) -> Result<Choices> {
    let Switches { no_tuning, sync, no_overlap, no_matvec, .. } = gpu.switches;
    if no_tuning {
        return Ok(Choices::new());
    }
    let card = format!("{} {} {}", gpu.name, gpu.multiprocessors, blas::settings());
    let name = compile::entry_name("tuning", compile::MATVEC, &card)?;
    let path = cache::folder().map(|folder| folder.join(name));
    let path = path.as_deref();
    let mut trials = projections::trials(config, limits);

    // Replicas that start together would disturb each other's timings, and choose differently.
    // So one times while the others wait, which spends their time too.
    let start = Instant::now();
    let _lock = path.and_then(|path| cache::lock(path, start + 2 * TIME_LIMIT));
    let mut choices = path.and_then(read).unwrap_or_default();
    trials.retain(|trial| !choices.contains_key(&trial.shape()));
    // Timing uses graphs, and under these switches would mislead the starts without them.
    let may_time = !(options.no_cuda_graphs || sync || no_overlap || no_matvec);
    if trials.is_empty() || !may_time || start.elapsed() >= TIME_LIMIT {
        return Ok(choices);
    }

    const FAILED: &str = "cannot time the projections; PLIMSOLL_CUDA_DEBUG=no-tuning skips that";
    let mut timer = Timer::new(gpu, kernels, &trials).context(FAILED)?;
    let mut left = trials.len();
    for trial in &trials {
        let shape = trial.shape();
        choices.insert(shape, timer.fastest(trial).context(FAILED)?);
        left -= 1;
        if start.elapsed() >= TIME_LIMIT {
            break;
        }
    }
    tracing::info!(
        "timed {} shapes of projection, and left {left} for the next start",
        trials.len() - left
    );
    if let Some(path) = path {
        cache::write(path, &serde_json::to_vec(&Vec::from_iter(&choices))?);
    }
    Ok(choices)
}

fn read(path: &Path) -> Option<Choices> {
    let pairs: Vec<(Shape, Method)> = serde_json::from_slice(&cache::read(path)?).ok()?;
    Some(pairs.into_iter().collect())
}
