//! `plimsoll up`: replicas and a proxy as supervised child processes.

mod placement;
mod port;
mod process;

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::{join_all, try_join_all};
use plimsoll_model::{Checkpoint, Device};
use plimsoll_proxy::config::{PolicyKind, policy_parser};
use plimsoll_replica::{API_KEY_VARIABLE, FLAGS, Flag};
use plimsoll_settings::listen_address;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::signal::unix::{Signal, SignalKind, signal};

use port::ReservedPort;
use process::SupervisedProcess;

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  plimsoll up
  plimsoll up --model Qwen/Qwen3-8B --replicas 4 -- --max-model-len 8192")]
pub struct Args {
    /// A Hugging Face id or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// How many replicas to run [default: one per GPU; two on CPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    replicas: Option<u16>,
    /// Where clients connect
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = listen_address)]
    listen: SocketAddr,
    /// Where the dashboard and metrics are served
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9090", value_parser = listen_address)]
    admin: SocketAddr,
    /// auto (every GPU, or else the CPU), cpu or cuda:N
    #[arg(long, default_value_t = Device::Auto)]
    device: Device,
    /// How the proxy chooses a replica
    #[arg(long, default_value = "least_loaded", value_parser = policy_parser())]
    policy: PolicyKind,
    /// Flags for every replica: see `plimsoll replica --help`
    #[arg(last = true, value_name = "REPLICA FLAGS")]
    replica_flags: Vec<String>,
}

impl Args {
    fn has_replica_flag(&self, flag: Flag) -> bool {
        let flag = flag.to_string();
        self.replica_flags.iter().any(|given| given.split('=').next() == Some(&flag))
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    ensure!(
        args.listen != args.admin || args.listen.port() == 0,
        "--listen and --admin need different ports"
    );
    let listen =
        ReservedPort::reserve(args.listen).context("choose another address with --listen")?;
    let admin = ReservedPort::reserve(args.admin).context("choose another address with --admin")?;
    let devices = match args.device.resolve()? {
        Device::Cuda(_) if args.device == Device::Auto => {
            (0..plimsoll_model::gpu_count()?).map(Device::Cuda).collect()
        }
        device => vec![device],
    };
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let placements = placement::place(&devices, args.replicas.map(usize::from), cores);
    // The model is downloaded once, here, and not by each replica.
    if args.has_replica_flag(FLAGS.random_weights) {
        Checkpoint::fetch_with_random_weights(&args.model)?;
    } else {
        Checkpoint::fetch(&args.model)?;
    }

    let program = std::env::current_exe()?;
    let mut proxy = Command::new(&program);
    proxy.args(["proxy", "--policy", args.policy.name()]);
    proxy.args(["--listen", &listen.address.to_string(), "--admin", &admin.address.to_string()]);
    proxy.envs(std::env::var_os(API_KEY_VARIABLE).map(|key| ("PLIMSOLL_UPSTREAM_API_KEY", key)));
    let mut replicas = Vec::new();
    for (number, placement) in (1..).zip(placements) {
        let port = ReservedPort::reserve((Ipv4Addr::LOCALHOST, 0).into())?;
        proxy.args(["--upstream", &port.url()]);
        let mut command = Command::new(&program);
        command.arg("replica");
        let identity =
            [(FLAGS.model, args.model.clone()), (FLAGS.listen, port.address.to_string())];
        let placement = placement.into_iter().filter(|&(flag, _)| !args.has_replica_flag(flag));
        for (flag, value) in identity.into_iter().chain(placement) {
            command.args([flag.to_string(), value]);
        }
        // Offline, a restarted replica needs no network, and gets the revision that its peers run.
        command.args(&args.replica_flags).env("HF_HUB_OFFLINE", "1");
        replicas.push((SupervisedProcess::new(format!("replica {number}"), command), port));
    }
    supervise((SupervisedProcess::new("the proxy".into(), proxy), listen), replicas, admin)
}

/// Runs on the main thread, because children are told to stop when the thread that made them ends.
#[tokio::main(flavor = "current_thread")]
async fn supervise(
    mut proxy: (SupervisedProcess, ReservedPort),
    mut replicas: Vec<(SupervisedProcess, ReservedPort)>,
    admin: ReservedPort,
) -> anyhow::Result<()> {
    let mut signals = StopSignals::new()?;
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .timeout(Duration::from_secs(2))
        .build()?;
    let serve = async {
        let start = async |(child, port): &mut (SupervisedProcess, ReservedPort)| {
            child.start(port.until_ready(&client)).await
        };
        try_join_all(replicas.iter_mut().map(&start)).await?;
        start(&mut proxy).await?;
        let model = served_model(&client, &replicas[0].1).await;
        // A closed standard output is no reason to stop.
        let _ = writeln!(
            std::io::stdout(),
            "{}",
            ready_message(&proxy.1.url(), &admin.url(), replicas.len(), model)
        );
        join_all(replicas.iter_mut().chain([&mut proxy]).map(|(child, _)| child.keep_running()))
            .await;
        anyhow::Ok(())
    };
    let result = tokio::select! {
        result = serve => result,
        () = signals.next() => {
            tracing::info!("stopping once open requests finish; interrupt again to stop now");
            Ok(())
        }
    };
    // The proxy stops first, since the requests in its queue still need replicas.
    let drain = async {
        proxy.0.stop().await;
        join_all(replicas.iter_mut().map(|(child, _)| child.stop())).await;
    };
    tokio::select! {
        () = drain => {}
        () = signals.next() => {}
    }
    join_all(replicas.iter_mut().chain([&mut proxy]).map(|(child, _)| child.kill())).await;
    result
}

async fn served_model(client: &reqwest::Client, replica: &ReservedPort) -> Option<Value> {
    let key = std::env::var(API_KEY_VARIABLE).unwrap_or_default();
    let response =
        client.get(format!("{}/v1/models", replica.url())).bearer_auth(key).send().await.ok()?;
    response.json::<Value>().await.ok()?.pointer("/data/0/id").cloned()
}

fn ready_message(url: &str, admin_url: &str, replicas: usize, model: Option<Value>) -> String {
    let messages = json!([{"role": "user", "content": "What is the capital of France?"}]);
    let body = json!({"model": model, "messages": messages, "temperature": 0, "max_tokens": 64})
        .to_string()
        .replace('\'', r"\u0027");
    let key = std::env::var_os(API_KEY_VARIABLE)
        .map(|_| format!(" -H \"Authorization: Bearer ${API_KEY_VARIABLE}\""));
    format!(
        "\nPlimsoll is ready at {url}/v1 with {replicas} replica{}, and its dashboard is at {admin_url}\nTry:\n\n  \
         curl {url}/v1/chat/completions -H 'Content-Type: application/json'{} -d '{body}'\n",
        if replicas == 1 { "" } else { "s" },
        key.unwrap_or_default(),
    )
}

struct StopSignals([Signal; 3]);

impl StopSignals {
    fn new() -> std::io::Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    async fn next(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
