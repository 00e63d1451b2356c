//! Runs Plimsoll's proxy beside its peers, in short alternating turns, and prints ratios.
//! `./run peers` installs the peers and starts this.

mod clients;
mod contenders;
mod cost;
mod events;
mod placement;
mod process;
mod settings;
mod tls;
mod upstream;

use std::collections::BTreeMap;

use clap::{Parser, ValueEnum};
use plimsoll_tools::stats::{quantile, sorted};

use contenders::Contender;

/// Named figures from one run of one contender. Less is better in all of them.
type Figures = Vec<(String, f64)>;
type ByRound = BTreeMap<usize, f64>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Test {
    /// CPU per request of 1 KB and 128 KB, and idle memory
    Requests,
    /// The same, each answered with a stream of one token
    ShortStreams,
    /// CPU and memory for bodies of 1 MB and 10 MB
    Bodies,
    /// CPU per streamed event
    Events,
    /// Time added to the first token at half load
    Latency,
    /// Memory per open stream
    Streams,
    /// Memory per open stream that has had many tokens
    LongStreams,
    /// CPU per request over TLS, on kept connections and on new ones
    Tls,
    /// Latency over modelled replicas, under the `plimsoll bench` flags that follow `--`
    Placement,
}

#[derive(Parser)]
#[command(
    name = "./run peers",
    after_help = "Example:\n  ./run peers --tests requests,events --only plimsoll,nginx"
)]
struct Args {
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "requests,bodies,events,latency,streams,tls"
    )]
    tests: Vec<Test>,
    /// The contenders; ratios are to the first [default: those from plimsoll to smg, unless --builds is given]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// Absolute paths of other Plimsoll binaries to run first, such as a build from before a change
    #[arg(long, value_delimiter = ',')]
    builds: Vec<String>,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    #[command(flatten)]
    cost: cost::Args,
    #[command(flatten)]
    placement: placement::Args,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let builds = args.builds.into_iter().map(|path| Contender::Build(path.leak()));
    let mut contenders: Vec<_> = builds.chain(args.only).collect();
    if contenders.is_empty() {
        contenders.extend(Contender::DEFAULTS);
    }
    for &test in &args.tests {
        // For each figure and contender, the value in each round that did not fail.
        let mut table = BTreeMap::<String, BTreeMap<Contender, ByRound>>::new();
        for round in 0..args.rounds {
            // Only CPU time can be told apart while several proxies run.
            let is_shared = !matches!(
                test,
                Test::Latency | Test::Streams | Test::LongStreams | Test::Placement
            );
            let mut able: Vec<_> = contenders.clone();
            able.retain(|contender| test != Test::Tls || contender.serves_tls());
            // Each round starts with another contender, in case the order favours one.
            let shift = round % able.len().max(1);
            able.rotate_left(shift);
            for group in able.chunks(if is_shared { contenders.len() } else { 1 }) {
                let figures = match test {
                    Test::Placement => {
                        placement::measure(group[0], &args.placement).await.map(|one| vec![one])
                    }
                    _ => cost::measure(group, test, &args.cost).await,
                };
                let figures = figures
                    .inspect_err(|error| eprintln!("{group:?} failed in {test:?}: {error:#}"));
                for (contender, figures) in group.iter().zip(figures.unwrap_or_default()) {
                    for (name, value) in figures {
                        let row = table.entry(name).or_default();
                        row.entry(*contender).or_default().insert(round, value);
                    }
                }
            }
        }
        table.iter().for_each(|(name, rounds)| print(name, &contenders, rounds));
    }
    Ok(())
}

fn print(name: &str, contenders: &[Contender], rounds: &BTreeMap<Contender, ByRound>) {
    let of = |contender| rounds.get(contender).cloned().unwrap_or_default();
    let spread = |values: Vec<f64>| match values[..] {
        [] => "none".into(),
        [least, ..] => {
            format!("{:.3} ({least:.3} to {:.3})", quantile(&values, 0.5), quantile(&values, 1.0))
        }
    };
    println!("\n{name}: median (range), then its ratio to {}", contenders[0]);
    let first = of(&contenders[0]);
    for contender in contenders {
        let values = of(contender);
        let ratios = values.iter().filter_map(|(round, value)| {
            Some(value / first.get(round).filter(|&&first| first > 0.0)?)
        });
        println!(
            "  {:<26}{:<36}{}",
            contender,
            spread(sorted(values.values().copied())),
            spread(sorted(ratios))
        );
    }
}
