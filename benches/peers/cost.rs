//! What a proxy costs. Proxies run on core 1; the clients and the upstreams share core 0.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use tokio::task::JoinSet;

use crate::clients::{Clients, bodies};
use crate::contenders::{Contender, RunningProxy};
use crate::upstream::{self, Pace};
use crate::{Figures, Test};

const CLIENTS: usize = 32;
const EVENT_STREAMS: usize = 200;
const EVENT_GAP: Duration = Duration::from_millis(10);
const OPEN_STREAMS: u64 = 10_000;
/// The machine's speed drifts within seconds, so proxies that are compared take turns this short.
const TURN_SECONDS: f64 = 0.02;

/// One round of `test`: the figures of each contender, in order. They all run at once.
pub async fn measure(
    contenders: &[Contender],
    test: Test,
    seconds: f64,
) -> anyhow::Result<Vec<Figures>> {
    let (_, open_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, open_files, open_files)?;
    let (this_thread, mut first_core) = (Pid::from_raw(0), CpuSet::new());
    first_core.set(0)?;
    let all_cores = sched_getaffinity(this_thread)?;
    sched_setaffinity(this_thread, &first_core)?;
    // A stream takes two files, here and in the proxy.
    let streams = OPEN_STREAMS.min(open_files * 9 / 20) as usize;
    let figures = measure_pinned(contenders, test, seconds, streams).await;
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
    seconds: f64,
    streams: usize,
) -> anyhow::Result<Vec<Figures>> {
    let pace = match test {
        Test::Events => {
            Pace { events: (seconds / EVENT_GAP.as_secs_f64()) as usize, gap: EVENT_GAP }
        }
        Test::Latency => Pace { events: 1, gap: Duration::ZERO },
        Test::Streams => Pace { events: 1, gap: Duration::from_secs(600) },
        _ => Pace::default(),
    };
    let mut upstream_tasks = JoinSet::new();
    let ports =
        [upstream::serve(pace, &mut upstream_tasks)?, upstream::serve(pace, &mut upstream_tasks)?];
    let mut subjects = Vec::new();
    for contender in contenders {
        let proxy = contender.start(&ports, "1", test == Test::Tls).await?;
        let (load, idle_kb) = (Clients::new(&proxy.url, true)?, proxy.server.memory_kb("VmRSS")?);
        subjects.push(Subject { proxy, load, idle_kb, figures: Figures::new() });
    }
    match test {
        Test::Requests => {
            for Subject { idle_kb, figures, .. } in &mut subjects {
                figures.push(("Idle memory, MB".into(), *idle_kb / 1024.0));
            }
            for kb in [1, 128] {
                let name = format!("CPU per {kb} KB request, us");
                cpu_per_request(&mut subjects, name, kb << 10, CLIENTS, seconds).await?;
            }
        }
        Test::Bodies => {
            for mb in [1, 10] {
                let name = format!("CPU per {mb} MB request, us");
                cpu_per_request(&mut subjects, name, mb << 20, 4, seconds).await?;
                for Subject { proxy, idle_kb, figures, .. } in &mut subjects {
                    let name = format!("Peak memory added by 4 clients sending {mb} MB, MB");
                    figures.push((name, (proxy.server.memory_kb("VmHWM")? - *idle_kb) / 1024.0));
                }
            }
        }
        Test::Events => {
            let each = EVENT_STREAMS / subjects.len();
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
                *figures = added_latency(load, ports[0], seconds).await?;
            }
        }
        Test::Streams => {
            for Subject { proxy, load, idle_kb, figures } in &mut subjects {
                let opening =
                    stream::iter(bodies(1024, streams, true)).map(|body| load.first_event(body));
                let _open: Vec<_> = opening.buffer_unordered(CLIENTS).try_collect().await?;
                let each_kb = (proxy.server.memory_kb("VmRSS")? - *idle_kb) / streams as f64;
                figures.push((format!("Memory for each of {streams} open streams, KB"), each_kb));
            }
        }
        Test::Tls => {
            for (kb, connection) in [(1, "kept"), (128, "kept"), (1, "new")] {
                for Subject { proxy, load, .. } in &mut subjects {
                    *load = Clients::new(&proxy.url, connection == "kept")?;
                }
                let name = format!("CPU per {kb} KB request on a {connection} TLS connection, us");
                cpu_per_request(&mut subjects, name, kb << 10, CLIENTS, seconds).await?;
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
    seconds: f64,
) -> anyhow::Result<()> {
    let bodies = bodies(bytes, ((32 << 20) / bytes).min(4096), false);
    for subject in &*subjects {
        subject.load.saturate(&bodies, clients, seconds / 4.0).await?;
    }
    let mut totals = vec![(0.0, 0); subjects.len()];
    let end = Instant::now() + Duration::from_secs_f64(seconds * subjects.len() as f64);
    while Instant::now() < end {
        for (Subject { proxy, load, .. }, (cpu, requests)) in subjects.iter().zip(&mut totals) {
            let before = proxy.server.cpu_seconds()?;
            *requests += load.saturate(&bodies, clients, TURN_SECONDS).await?;
            *cpu += proxy.server.cpu_seconds()? - before;
        }
    }
    for (subject, (cpu, requests)) in subjects.iter_mut().zip(totals) {
        subject.figures.push((name.clone(), cpu / requests as f64 * 1e6));
    }
    Ok(())
}

/// How much later the first event comes through the proxy than straight from an upstream.
async fn added_latency(
    load: &Clients,
    upstream_port: u16,
    seconds: f64,
) -> anyhow::Result<Figures> {
    let bodies = bodies(1024, 1024, true);
    let rate = load.saturate(&bodies, CLIENTS * 4, seconds).await? as f64 / seconds / 2.0;
    let through = load.first_event_times(&bodies, rate, seconds).await?;
    let direct = Clients::new(&format!("http://127.0.0.1:{upstream_port}"), true)?;
    direct.saturate(&bodies, CLIENTS * 4, seconds / 4.0).await?;
    let direct = direct.first_event_times(&bodies, rate, seconds).await?;
    let added = [("p99", through.p99 - direct.p99), ("median", through.median - direct.median)];
    let figure = |(which, added): (&str, f64)| {
        (format!("Added to the first token at half load, {which}, ms"), added * 1e3)
    };
    Ok(added.map(figure).into())
}
