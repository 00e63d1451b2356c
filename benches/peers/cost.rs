//! What a proxy costs. Proxies run on core 1; the clients and the upstreams share core 0.

use std::time::{Duration, Instant};

use anyhow::Context;
use futures::future::try_join_all;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::clients::{CLIENTS, Clients, Fields, chats};
use crate::contenders::{Contender, RunningProxy};
use crate::upstream::{self, Engine, Pace};
use crate::{Figures, Test};

const EVENT_GAP: Duration = Duration::from_millis(10);
const OPEN_STREAMS: u64 = 10_000;
const LONG_STREAMS: usize = 100;
const LONG_STREAM_TOKENS: usize = 20_000;
/// A long stream that is silent for this long has had all of its tokens.
const SILENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How long each measurement lasts
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// Seconds for which a proxy serves requests at a time. The machine's speed drifts within seconds
    #[arg(long, default_value_t = 0.02)]
    turn: f64,
    /// Streams in the test of events, shared out among the proxies
    #[arg(long, default_value_t = 200)]
    streams: usize,
    /// What the mock upstreams pose as
    #[arg(long, default_value = "plimsoll")]
    engine: Engine,
    /// Ask for a temperature of 0
    #[arg(long)]
    greedy: bool,
}

/// One round of `test`: the figures of each contender, in order. They all run at once.
pub async fn measure(
    contenders: &[Contender],
    test: Test,
    args: &Args,
) -> anyhow::Result<Vec<Figures>> {
    let (_, open_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, open_files, open_files)?;
    let (this_thread, mut first_core) = (Pid::from_raw(0), CpuSet::new());
    first_core.set(0)?;
    let all_cores = sched_getaffinity(this_thread)?;
    sched_setaffinity(this_thread, &first_core)?;
    // A stream takes two files, here and in the proxy.
    let streams = OPEN_STREAMS.min(open_files * 9 / 20) as usize;
    let figures = measure_pinned(contenders, test, args, streams).await;
    sched_setaffinity(this_thread, &all_cores)?;
    figures
}

/// A running proxy, with its clients and what has been measured of it.
struct Subject {
    proxy: RunningProxy,
    load: Clients,
    idle_kb: f64,
    figures: Figures,
}

async fn measure_pinned(
    contenders: &[Contender],
    test: Test,
    args: &Args,
    streams: usize,
) -> anyhow::Result<Vec<Figures>> {
    let (events, gap) = match test {
        Test::Events => ((args.seconds / EVENT_GAP.as_secs_f64()) as usize, EVENT_GAP),
        Test::ShortStreams | Test::Latency | Test::Streams => (1, Duration::ZERO),
        Test::LongStreams => (LONG_STREAM_TOKENS, Duration::ZERO),
        _ => (0, Duration::ZERO),
    };
    let pace = Pace { events, gap, never_ends: matches!(test, Test::Streams | Test::LongStreams) };
    let mut upstream_tasks = JoinSet::new();
    let mut serve = || upstream::serve(args.engine, pace, &mut upstream_tasks);
    let ports = [serve()?, serve()?];
    let fields = Fields { is_streamed: events > 0, is_greedy: args.greedy };
    let mut subjects = Vec::new();
    for &contender in contenders {
        let proxy = contender.start(&ports, "1", test == Test::Tls).await?;
        let load = Clients::new(contender, &proxy.url, fields)?;
        let idle_kb = proxy.server.memory_kb("VmRSS")?;
        subjects.push(Subject { proxy, load, idle_kb, figures: Figures::new() });
    }
    match test {
        Test::Requests => {
            for Subject { idle_kb, figures, .. } in &mut subjects {
                figures.push(("Idle memory, MB".into(), *idle_kb / 1024.0));
            }
            for kb in [1, 128] {
                let name = format!("CPU per {kb} KB request, us");
                cpu_per_request(&mut subjects, name, kb << 10, CLIENTS, args).await?;
            }
        }
        Test::ShortStreams => {
            for kb in [1, 128] {
                let name = format!("CPU per {kb} KB request with a stream of one token, us");
                cpu_per_request(&mut subjects, name, kb << 10, CLIENTS, args).await?;
            }
        }
        Test::Bodies => {
            for mb in [1, 10] {
                let name = format!("CPU per {mb} MB request, us");
                cpu_per_request(&mut subjects, name, mb << 20, 4, args).await?;
                for Subject { proxy, idle_kb, figures, .. } in &mut subjects {
                    let name = format!("Peak memory added by 4 clients sending {mb} MB, MB");
                    figures.push((name, (proxy.server.memory_kb("VmHWM")? - *idle_kb) / 1024.0));
                }
            }
        }
        Test::Events => {
            let each = args.streams / subjects.len();
            let streaming =
                subjects.iter_mut().map(async |Subject { proxy, load, figures, .. }| {
                    let cpu = load.cpu_for_streams(proxy, each).await?;
                    let name = "CPU per streamed event, us".into();
                    figures.push((name, cpu / (each * pace.events) as f64 * 1e6));
                    anyhow::Ok(())
                });
            try_join_all(streaming).await?;
        }
        Test::Latency => {
            for Subject { load, figures, .. } in &mut subjects {
                *figures = added_latency(load, ports[0], args.seconds).await?;
            }
        }
        Test::Streams | Test::LongStreams => {
            let streams = if test == Test::Streams { streams } else { LONG_STREAMS };
            for Subject { proxy, load, idle_kb, figures } in &mut subjects {
                let mut open = load.open_streams(streams).await?;
                if test == Test::LongStreams {
                    try_join_all(open.iter_mut().map(read_until_silent)).await?;
                }
                let each_kb = (proxy.server.memory_kb("VmRSS")? - *idle_kb) / streams as f64;
                let name =
                    format!("Memory for each of {streams} streams open at token {events}, KB");
                figures.push((name, each_kb));
            }
        }
        Test::Tls => {
            for (kb, connection) in [(1, "kept"), (128, "kept"), (1, "new")] {
                if connection == "new" {
                    subjects.iter_mut().try_for_each(|it| it.load.stop_keeping_connections())?;
                }
                let name = format!("CPU per {kb} KB request on a {connection} TLS connection, us");
                cpu_per_request(&mut subjects, name, kb << 10, CLIENTS, args).await?;
            }
        }
        Test::Placement => unreachable!("it is no cost of the proxy's"),
    }
    Ok(subjects.into_iter().map(|subject| subject.figures).collect())
}

/// Gives each subject the figure `name`: its microseconds of CPU for a request of `bytes`.
async fn cpu_per_request(
    subjects: &mut [Subject],
    name: String,
    bytes: usize,
    clients: usize,
    &Args { seconds, turn, .. }: &Args,
) -> anyhow::Result<()> {
    let chats = chats(bytes, ((32 << 20) / bytes).min(4096));
    let mut totals = Vec::new();
    for Subject { load, .. } in &*subjects {
        let bodies = load.bodies(&chats);
        load.saturate(&bodies, clients, seconds / 4.0).await?;
        totals.push((bodies, 0.0, 0));
    }
    let end = Instant::now() + Duration::from_secs_f64(seconds * subjects.len() as f64);
    while Instant::now() < end {
        for (Subject { proxy, load, .. }, (bodies, cpu, requests)) in
            subjects.iter().zip(&mut totals)
        {
            let before = proxy.server.cpu_seconds()?;
            *requests += load.saturate(bodies, clients, turn).await?;
            *cpu += proxy.server.cpu_seconds()? - before;
        }
    }
    for (subject, (_, cpu, requests)) in subjects.iter_mut().zip(totals) {
        subject.figures.push((name.clone(), cpu / requests as f64 * 1e6));
    }
    Ok(())
}

async fn read_until_silent(stream: &mut reqwest::Response) -> anyhow::Result<()> {
    while let Ok(chunk) = timeout(SILENCE, stream.chunk()).await {
        chunk?.context("the stream ended")?;
    }
    Ok(())
}

/// How much later the first event comes through the proxy than straight from an upstream.
async fn added_latency(
    load: &Clients,
    upstream_port: u16,
    seconds: f64,
) -> anyhow::Result<Figures> {
    let bodies = load.bodies(&chats(1024, 1024));
    let rate = load.saturate(&bodies, CLIENTS * 4, seconds).await? as f64 / seconds / 2.0;
    let through = load.first_event_times(&bodies, rate, seconds).await?;
    let direct = Clients::new(
        Contender::Plimsoll,
        &format!("http://127.0.0.1:{upstream_port}"),
        load.fields,
    )?;
    direct.saturate(&bodies, CLIENTS * 4, seconds / 4.0).await?;
    let direct = direct.first_event_times(&bodies, rate, seconds).await?;
    let added = [("p99", through.p99 - direct.p99), ("median", through.median - direct.median)];
    let figure = |(which, added): (&str, f64)| {
        (format!("Added to the first token at half load, {which}, ms"), added * 1e3)
    };
    Ok(added.map(figure).into())
}
