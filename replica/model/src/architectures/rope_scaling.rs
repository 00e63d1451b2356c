//! Reads a model's rope from its config, with linear, Llama 3 or YaRN scaling.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};

use crate::config::{ConfigJson, MAX_DIMENSION};
use crate::rope::Rope;

/// Raises `max_positions` where the scaling extends the context.
pub fn read_rope(config: ConfigJson, head_size: usize, max_positions: &mut usize) -> Result<Rope> {
    // transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`. People still
    // add `rope_scaling` by hand to extend a context, so it wins where there are both.
    let parameters = ConfigJson(&config.0["rope_parameters"]);
    let scaling = if config.0["rope_scaling"].is_null() {
        parameters
    } else {
        ConfigJson(&config.0["rope_scaling"])
    };
    ensure!(scaling.0.is_null() || scaling.0.is_object(), "`rope_scaling` must be an object");
    if let Some((layer, _)) =
        scaling.0.as_object().and_then(|map| map.iter().find(|(_, value)| value.is_object()))
    {
        bail!("`rope_parameters` for each layer type ({layer}) is not supported");
    }
    let mut theta = None;
    for json in [scaling, parameters, config] {
        json.only("partial_rotary_factor", &[1.into(), 1.0.into()])?;
        json.absent("mrope_section")?;
        theta = theta.or(json.get::<f64>("rope_theta")?);
    }
    let theta = theta.unwrap_or(10_000.0);
    let mut frequencies: Vec<f64> =
        (0..head_size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_size as f64)).collect();
    let mut magnitude = 1.0;
    let kind: Option<String> = scaling.get("rope_type")?.or(scaling.get("type")?);
    match kind.as_deref().unwrap_or("default") {
        "default" => ensure!(
            kind.is_some() || scaling.0["factor"].is_null(),
            "the rope scaling has no `rope_type`"
        ),
        "linear" => {
            let factor: f64 = scaling.require("factor")?;
            frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            *max_positions = (*max_positions as f64 * factor) as usize;
        }
        "llama3" => scale_llama3(scaling, &mut frequencies)?,
        "yarn" => magnitude = scale_yarn(scaling, theta, &mut frequencies, max_positions)?,
        other => {
            bail!("rope scaling of type `{other}` is not supported; linear, llama3 and yarn are")
        }
    }
    ensure!(
        frequencies.iter().chain([&magnitude]).all(|x| x.is_finite() && *x > 0.0)
            && (1..=MAX_DIMENSION).contains(max_positions),
        "`rope_theta` or the rope scaling is out of range"
    );
    Ok(Rope::new(&frequencies, magnitude))
}

/// Slows a frequency by `factor`, except for the share that is `kept`.
fn blend(frequency: &mut f64, factor: f64, kept: f64) {
    let kept = kept.clamp(0.0, 1.0);
    *frequency *= kept + (1.0 - kept) / factor;
}

fn scale_llama3(scaling: ConfigJson, frequencies: &mut [f64]) -> Result<()> {
    let factor = scaling.require("factor")?;
    let (low, high): (f64, f64) =
        (scaling.require("low_freq_factor")?, scaling.require("high_freq_factor")?);
    let original: f64 = scaling.require("original_max_position_embeddings")?;
    for frequency in frequencies {
        let turns = original * *frequency / TAU;
        blend(frequency, factor, (turns - low) / (high - low));
    }
    Ok(())
}

/// Returns the factor on cosines and sines.
fn scale_yarn(
    scaling: ConfigJson,
    theta: f64,
    frequencies: &mut [f64],
    max_positions: &mut usize,
) -> Result<f64> {
    scaling.absent("mscale")?;
    scaling.absent("mscale_all_dim")?;
    let factor: f64 = scaling.require("factor")?;
    let original =
        scaling.get("original_max_position_embeddings")?.unwrap_or(*max_positions as f64);
    *max_positions = (original * factor) as usize;
    let pairs = frequencies.len() as f64;
    let pair_with_turns = |turns: f64| pairs * (original / (turns * TAU)).ln() / theta.ln();
    let mut low = pair_with_turns(scaling.get("beta_fast")?.unwrap_or(32.0));
    let mut high = pair_with_turns(scaling.get("beta_slow")?.unwrap_or(1.0));
    if scaling.get("truncate")?.unwrap_or(true) {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        blend(frequency, factor, 1.0 - (pair as f64 - low) / (high - low).max(0.001));
    }
    Ok(scaling.get("attention_factor")?.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln()))
}
