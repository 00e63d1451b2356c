//! `plimsoll simulate`: the real router and the real scheduler on a virtual clock.

mod args;
mod events;
mod peak;
mod peers;
mod prompts;
mod proxy;
mod replica;
mod report;
mod rule;
mod scenario;
mod simulation;

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::{Context, ensure};
pub use args::Args;
use args::OfferedLoad;
use indicatif::{ProgressBar, ProgressStyle};
pub use peak::find_peak;
use replica::BLOCK_TOKENS;
use report::{RuleResult, SweepPoint, SweepReport};
pub use rule::Rule;
pub use scenario::{ReportMode, ResponseMode, RunFigures, Scenario};
pub use simulation::simulate;

use crate::workload::Workload;

pub fn run(args: Args) -> anyhow::Result<()> {
    let progress = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{spinner} {msg}: {pos} runs in {elapsed}")?);
    let mut points = Vec::new();
    for &replicas in &args.replicas {
        points.extend(sweep(&args, args.scenario(replicas.into()), &progress)?);
    }
    progress.finish_and_clear();
    let report = SweepReport::new(args.scenario(0), points);
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    args.plot.as_deref().map_or(Ok(()), |path| report.plot(path))
}

/// Simulates every load and rule on one fleet size.
fn sweep(
    args: &Args,
    scenario: Scenario,
    progress: &ProgressBar,
) -> anyhow::Result<Vec<SweepPoint>> {
    let workload = args.workload(scenario.replicas)?;
    check_fits(&workload, &scenario)?;
    let (speedups, peak) = match args.load(&workload) {
        OfferedLoad::Speedups(speedups) => (speedups.to_vec(), None),
        OfferedLoad::Rates(rates) => {
            ensure!(workload.rate().is_finite(), "--rate needs a trace whose timestamps differ");
            (rates.iter().map(|rate| rate / workload.rate()).collect(), None)
        }
        OfferedLoad::SharesOfPeak(shares) => {
            progress.set_message(format!("Finding the peak of {} replicas", scenario.replicas));
            let peak = find_peak(&workload, &scenario, || progress.inc(1))?;
            (shares.iter().map(|share| share * peak).collect(), Some(peak))
        }
    };

    progress.set_message(format!("Simulating {} replicas", scenario.replicas));
    let rules = args.rules();
    let jobs: Vec<_> = speedups
        .iter()
        .flat_map(|&speedup| rules.iter().map(move |&rule| (speedup, rule)))
        .collect();
    let runs = on_all_cores(&jobs, |&(speedup, rule)| {
        let figures = simulate(&workload, &Scenario { speedup, ..scenario }, rule);
        progress.inc(1);
        figures.map(|figures| RuleResult { policy: rule, figures })
    });
    let runs: Vec<_> = runs.into_iter().collect::<Option<_>>().context("no request completed")?;
    let point = |(&speedup, runs): (&f64, &[RuleResult])| SweepPoint {
        replicas: scenario.replicas,
        requests_per_s: speedup * workload.rate(),
        speedup: workload.is_timed.then_some(speedup),
        share_of_peak: peak.map(|peak| speedup / peak),
        runs: runs.to_vec(),
    };
    Ok(speedups.iter().zip(runs.chunks(rules.len())).map(point).collect())
}

fn check_fits(workload: &Workload, scenario: &Scenario) -> anyhow::Result<()> {
    let longest = workload.conversations.iter().filter_map(|conversation| {
        let last = conversation.turns.last()?;
        Some(conversation.prompt_tokens(conversation.turns.len() - 1) + last.answer.tokens as usize)
    });
    let needed = longest.max().unwrap_or(0).next_multiple_of(BLOCK_TOKENS);
    ensure!(
        needed <= scenario.kv_tokens,
        "the longest request needs {needed} tokens of KV cache, and a replica has {}; raise --kv-cache-tokens",
        scenario.kv_tokens
    );
    Ok(())
}

fn on_all_cores<T: Sync, R: Send + Sync>(jobs: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let results: Vec<_> = jobs.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let worker = || {
        while let Some(index) = Some(next.fetch_add(1, Relaxed)).filter(|&index| index < jobs.len())
        {
            results[index].get_or_init(|| work(&jobs[index]));
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(jobs.len()) {
            scope.spawn(worker);
        }
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
