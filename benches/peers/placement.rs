//! How well a proxy places requests: `plimsoll bench` through it, onto fresh modelled replicas.

use std::process::Command;

use anyhow::{Context, ensure};
use serde_json::Value;

use crate::Figures;
use crate::contenders::{Contender, PLIMSOLL};
use crate::process::{ServerProcess, free_port};
use crate::upstream::MODEL;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Modelled replicas in the placement test
    #[arg(long, default_value_t = 4)]
    replicas: usize,
    /// How much faster than real time they run. Figures are scaled back
    #[arg(long, default_value_t = 8.0)]
    speed: f64,
    #[arg(last = true)]
    bench_flags: Vec<String>,
}

pub async fn measure(contender: Contender, args: &Args) -> anyhow::Result<Figures> {
    let (mut ports, mut replicas) = (Vec::new(), Vec::new());
    for _ in 0..args.replicas {
        let port = free_port()?;
        let flags = ["--listen", &format!("127.0.0.1:{port}"), "--speed", &args.speed.to_string()];
        replicas.push(ServerProcess::spawn(
            Command::new(PLIMSOLL).arg("modelled-replica").args(flags),
        )?);
        ports.push(port);
    }
    let proxy = contender
        .start(&ports, &format!("0-{}", std::thread::available_parallelism()?.get() - 1), false)
        .await?;
    // Some routers add their workers one by one, after they first answer.
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    let mut bench = Command::new(PLIMSOLL);
    bench.args(["bench", "--json", "--seed", "1", "--model", MODEL, "--url", &proxy.url]);
    // Cargo appends its own flag.
    let output = bench.args(args.bench_flags.iter().filter(|flag| *flag != "--bench")).output()?;
    ensure!(!output.stdout.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout)?;
    let number = |pointer| {
        report.pointer(pointer).and_then(Value::as_f64).context("no request was answered")
    };
    let seconds = |pointer| number(pointer).map(|milliseconds| milliseconds * args.speed / 1e3);
    Ok(vec![
        ("TTFT, mean, modelled s".into(), seconds("/ttft_ms/mean")?),
        ("TTFT, p99, modelled s".into(), seconds("/ttft_ms/p99")?),
        ("End to end, mean, modelled s".into(), seconds("/end_to_end_ms/mean")?),
        (
            "Input not cached, %".into(),
            100.0 - 100.0 * number("/cached_tokens")? / number("/input_tokens")?,
        ),
        ("Failed requests".into(), number("/failed")?),
    ])
}
