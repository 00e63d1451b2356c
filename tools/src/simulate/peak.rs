//! Finds a fleet's peak by bisection. The peak is the load at which the best peer rule's mean TTFT
//! is ten times its light-load value.

use anyhow::{Context, ensure};

use super::peers::PeerRule;
use super::simulation::simulate;
use super::{Rule, Scenario};
use crate::workload::Workload;

const TTFT_RISE: f64 = 10.0;
/// Light load, as a share of what the fleet could do with no cache hits.
const LIGHT_LOAD: f64 = 0.1;
const PRECISION: f64 = 1.005;
const MOST_SPEEDUP_OVER_LIGHT: f64 = 1e4;

/// The speed-up at which every replica would be busy if no prefix were ever cached.
fn uncached_capacity(workload: &Workload, scenario: &Scenario) -> f64 {
    let seconds = workload
        .lengths()
        .map(|(prompt, answer)| scenario.work_with(prompt, 0, answer, prompt, prompt + answer));
    scenario.fleet_speed() * workload.requests() as f64 / seconds.sum::<f64>() / workload.rate()
}

/// The speed-up at the peak. `on_run` is called after each simulation.
pub fn find_peak(
    workload: &Workload,
    scenario: &Scenario,
    on_run: impl Fn(),
) -> anyhow::Result<f64> {
    ensure!(
        workload.rate().is_finite(),
        "a trace whose requests all start together has no peak; give --speedup"
    );
    let ttft = |rule, speedup| {
        on_run();
        simulate(workload, &Scenario { speedup, ..*scenario }, Rule::Peer(rule))
            .map_or(f64::INFINITY, |figures| figures.ttft_s.mean)
    };
    let light = LIGHT_LOAD * uncached_capacity(workload, scenario);
    let limit = TTFT_RISE
        * PeerRule::BEST_FIRST.iter().map(|&rule| ttft(rule, light)).fold(f64::INFINITY, f64::min);

    // A rule over the limit at one load is not tried again at a higher one.
    let mut remaining = PeerRule::BEST_FIRST.to_vec();
    let mut is_below_peak = |speedup| {
        let survivor = remaining.iter().position(|&rule| ttft(rule, speedup) < limit);
        survivor.map(|place| remaining.drain(..place).count()).is_some()
    };
    let (mut low, mut high) = (light, light / LIGHT_LOAD * 1.3);
    while is_below_peak(high) {
        (low, high) = (high, high * 2.0);
        (high < light * MOST_SPEEDUP_OVER_LIGHT).then_some(()).context(
            "the workload is too short to overload this fleet; give more --requests, or a --rate",
        )?;
    }
    while high / low > PRECISION {
        let middle = (low + high) / 2.0;
        *(if is_below_peak(middle) { &mut low } else { &mut high }) = middle;
    }
    Ok(high)
}
