//! The command line. Each command's flags and work live in the crate that owns it.

mod check;
mod logging;
#[cfg(feature = "replica")]
mod up;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use plimsoll_proxy::admin::command as admin;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A load-aware proxy for LLM replicas, and the inference server to be each replica.
#[derive(Parser)]
#[command(
    version,
    after_help = "Example:\n  plimsoll up --model HuggingFaceTB/SmolLM2-135M-Instruct"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start replicas of a model, and a proxy in front of them
    #[cfg(feature = "replica")]
    Up(up::Args),
    /// Balance requests over running replicas
    #[command(after_help = "Example:\n  plimsoll proxy --upstream 127.0.0.1:8001 127.0.0.1:8002")]
    Proxy(plimsoll_proxy::server::Args),
    /// Report every mistake in a configuration file
    #[command(after_help = "Example:\n  plimsoll check --config plimsoll.toml")]
    Check(check::Args),
    /// Show a running proxy's upstreams
    #[command(after_help = "Example:\n  plimsoll status --watch")]
    Status(admin::StatusArgs),
    /// Show a running proxy's requests, tokens and refusals, by key and model
    #[command(after_help = "Example:\n  plimsoll usage --json")]
    Usage(admin::UsageArgs),
    /// Send an upstream no new requests, and let its open ones finish or move them
    #[command(
        after_help = "Examples:\n  plimsoll drain http://127.0.0.1:8001 --wait\n  plimsoll drain gpu-1 --move"
    )]
    Drain(admin::DrainArgs),
    /// Send requests to a drained upstream again
    #[command(after_help = "Example:\n  plimsoll resume http://127.0.0.1:8001 --wait")]
    Resume(admin::ResumeArgs),
    /// Have a running proxy read its configuration file again
    #[command(after_help = "Example:\n  plimsoll reload --admin 127.0.0.1:9090")]
    Reload(admin::AdminArgs),
    /// Serve one model on one device
    #[cfg(feature = "replica")]
    Replica(Box<plimsoll_replica::Args>),
    /// Load an OpenAI endpoint and report throughput and latency
    #[cfg(feature = "tools")]
    Bench(Box<plimsoll_tools::bench::Args>),
    /// Replay a workload against a modelled fleet, to compare policies and fleet sizes
    #[cfg(feature = "tools")]
    Simulate(Box<plimsoll_tools::simulate::Args>),
    /// Serve a modelled replica for benchmarks: realistic timing, and no model
    #[cfg(feature = "tools")]
    ModelledReplica(plimsoll_tools::modelled::Args),
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        #[cfg(feature = "replica")]
        Command::Up(args) => up::run(args),
        Command::Proxy(args) => plimsoll_proxy::server::run(args),
        Command::Check(args) => check::run(args),
        Command::Status(args) => admin::status(args),
        Command::Usage(args) => admin::usage(args),
        Command::Drain(args) => admin::drain(args),
        Command::Resume(args) => admin::resume(args),
        Command::Reload(args) => admin::reload(args),
        #[cfg(feature = "replica")]
        Command::Replica(args) => {
            // The allocator turned huge pages off for the process; weights and KV cache want them.
            #[cfg(target_os = "linux")]
            let _ = nix::sys::prctl::set_thp_disable(false);
            plimsoll_replica::run(*args)
        }
        #[cfg(feature = "tools")]
        Command::Bench(args) => plimsoll_tools::bench::run(*args),
        #[cfg(feature = "tools")]
        Command::Simulate(args) => plimsoll_tools::simulate::run(*args),
        #[cfg(feature = "tools")]
        Command::ModelledReplica(args) => plimsoll_tools::modelled::run(args),
    }
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    // Each connection is a file, and the usual soft limit of 1,024 is less than one full queue.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
    let logs = logging::init();
    let result = run(command);
    // Flushes them, so that the error comes last.
    drop(logs);
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
