//! What a proxy costs. It has core 1 to itself; the clients and the upstreams share core 0.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use plimsoll_tools::stats::Summary;
use plimsoll_tools::workload::{Role, Segment};
use serde_json::json;
use tokio::task::JoinSet;

use crate::contenders::{Contender, MODEL, Proxy};
use crate::upstream::{self, Pace};
use crate::{Figures, Test, tls};

const CLIENTS: usize = 32;
const EVENT_STREAMS: usize = 200;
const EVENT_GAP: Duration = Duration::from_millis(10);
const OPEN_STREAMS: u64 = 10_000;

pub async fn measure(contender: Contender, test: Test, seconds: f64) -> anyhow::Result<Figures> {
    let (_, open_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, open_files, open_files)?;
    let (this_thread, mut first_core) = (Pid::from_raw(0), CpuSet::new());
    first_core.set(0)?;
    let all_cores = sched_getaffinity(this_thread)?;
    sched_setaffinity(this_thread, &first_core)?;
    // A stream takes two files, here and in the proxy.
    let figures =
        measure_pinned(contender, test, seconds, OPEN_STREAMS.min(open_files * 9 / 20) as usize)
            .await;
    sched_setaffinity(this_thread, &all_cores)?;
    figures
}

async fn measure_pinned(
    contender: Contender,
    test: Test,
    seconds: f64,
    streams: usize,
) -> anyhow::Result<Figures> {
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
    let proxy = contender.start(&ports, "1", test == Test::Tls).await?;
    let (server, load) = (&proxy.server, Load::new(&proxy.url, true)?);
    let idle_kb = server.memory_kb("VmRSS")?;
    let mut figures = Figures::new();
    match test {
        Test::Requests => {
            figures.push(("Idle memory, MB".into(), idle_kb / 1024.0));
            for kb in [1, 128] {
                let cpu = load.cpu_per_request(&proxy, kb << 10, CLIENTS, seconds).await?;
                figures.push((format!("CPU per {kb} KB request, us"), cpu * 1e6));
            }
        }
        Test::Bodies => {
            for mb in [1, 10] {
                let cpu = load.cpu_per_request(&proxy, mb << 20, 4, seconds).await?;
                figures.push((format!("CPU per {mb} MB request, ms"), cpu * 1e3));
                let added_mb = (server.memory_kb("VmHWM")? - idle_kb) / 1024.0;
                figures.push((
                    format!("Peak memory added by 4 clients sending {mb} MB, MB"),
                    added_mb,
                ));
            }
        }
        Test::Events => {
            let bodies = bodies(1024, EVENT_STREAMS, true);
            let responses =
                try_join_all(bodies.iter().map(|body| load.first_event(body.clone()))).await?;
            let before = server.cpu_seconds()?;
            try_join_all(responses.into_iter().map(reqwest::Response::bytes)).await?;
            let events = (EVENT_STREAMS * pace.events) as f64;
            figures.push((
                "CPU per streamed event, us".into(),
                (server.cpu_seconds()? - before) / events * 1e6,
            ));
        }
        Test::Latency => {
            let bodies = bodies(1024, 1024, true);
            let rate = load.saturate(&bodies, CLIENTS * 4, seconds).await? as f64 / seconds / 2.0;
            let through = load.first_event_times(&bodies, rate, seconds).await?;
            let direct = Load::new(&format!("http://127.0.0.1:{}", ports[0]), true)?;
            direct.saturate(&bodies, CLIENTS * 4, seconds / 4.0).await?;
            let direct = direct.first_event_times(&bodies, rate, seconds).await?;
            figures.push((
                "Added to the first token at half load, p99, ms".into(),
                (through.p99 - direct.p99) * 1e3,
            ));
            figures.push((
                "Added to the first token at half load, median, ms".into(),
                (through.median - direct.median) * 1e3,
            ));
        }
        Test::Streams => {
            let opening =
                stream::iter(bodies(1024, streams, true)).map(|body| load.first_event(body));
            let _open: Vec<_> = opening.buffer_unordered(CLIENTS).try_collect().await?;
            let each_kb = (server.memory_kb("VmRSS")? - idle_kb) / streams as f64;
            figures.push((format!("Memory for each of {streams} open streams, KB"), each_kb));
        }
        Test::Tls => {
            let unkept = Load::new(&proxy.url, false)?;
            for (load, kb, connection) in
                [(&load, 1, "kept"), (&load, 128, "kept"), (&unkept, 1, "new")]
            {
                let cpu = load.cpu_per_request(&proxy, kb << 10, CLIENTS, seconds).await?;
                figures.push((
                    format!("CPU per {kb} KB request on a {connection} TLS connection, us"),
                    cpu * 1e6,
                ));
            }
        }
        Test::Placement => unreachable!("it is no cost of the proxy's"),
    }
    Ok(figures)
}

/// Chats of about `bytes` that share a system prompt and differ after it.
fn bodies(bytes: usize, count: usize, is_streamed: bool) -> Vec<Bytes> {
    let text = |id, bytes: usize| {
        let mut text = String::new();
        Segment::new(Role::User, id, bytes as u32 / 4).write_text(&mut text);
        text.truncate(bytes);
        text.replace(" the ", ".\n\"")
    };
    let system = json!({"role": "system", "content": text(0, bytes / 4)});
    let body = |id| {
        let user = json!({"role": "user", "content": text(id, bytes * 3 / 4 - 128)});
        json!({"model": MODEL, "messages": [&system, user], "max_tokens": 4096, "stream": is_streamed}).to_string().into()
    };
    (1..=count as u64).map(body).collect()
}

#[derive(Clone)]
struct Load {
    client: reqwest::Client,
    url: reqwest::Url,
}

impl Load {
    fn new(base: &str, keeps_connections: bool) -> anyhow::Result<Self> {
        let client = tls::client()?
            .pool_max_idle_per_host(if keeps_connections { usize::MAX } else { 0 })
            .timeout(Duration::from_secs(120))
            .build()?;
        Ok(Self { client, url: format!("{base}/v1/chat/completions").parse()? })
    }

    async fn first_event(&self, body: Bytes) -> anyhow::Result<reqwest::Response> {
        let request = self
            .client
            .post(self.url.clone())
            .header("content-type", "application/json")
            .body(body);
        let mut response = request.send().await?.error_for_status()?;
        response.chunk().await?.context("the answer is empty")?;
        Ok(response)
    }

    /// Returns how many requests were answered.
    async fn saturate(
        &self,
        bodies: &[Bytes],
        clients: usize,
        seconds: f64,
    ) -> anyhow::Result<usize> {
        let (started, sent) = (Instant::now(), Cell::new(0));
        let client = async |_| {
            while started.elapsed().as_secs_f64() < seconds {
                let body = bodies[sent.replace(sent.get() + 1) % bodies.len()].clone();
                self.first_event(body).await?.bytes().await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..clients).map(client)).await?;
        Ok(sent.get())
    }

    async fn cpu_per_request(
        &self,
        proxy: &Proxy,
        bytes: usize,
        clients: usize,
        seconds: f64,
    ) -> anyhow::Result<f64> {
        let bodies = bodies(bytes, ((32 << 20) / bytes).min(4096), false);
        self.saturate(&bodies, clients, seconds / 4.0).await?;
        let before = proxy.server.cpu_seconds()?;
        let requests = self.saturate(&bodies, clients, seconds).await?;
        Ok((proxy.server.cpu_seconds()? - before) / requests as f64)
    }

    async fn first_event_times(
        &self,
        bodies: &[Bytes],
        rate: f64,
        seconds: f64,
    ) -> anyhow::Result<Summary> {
        let (started, mut requests) = (Instant::now(), JoinSet::new());
        for (index, body) in bodies.iter().cycle().take((rate * seconds) as usize).enumerate() {
            // A timer would release a millisecond's requests in one burst.
            while started.elapsed().as_secs_f64() < index as f64 / rate {
                tokio::task::yield_now().await;
            }
            let (load, body, sent) = (self.clone(), body.clone(), Instant::now());
            requests.spawn(async move {
                let response = load.first_event(body).await?;
                let waited = sent.elapsed().as_secs_f64();
                response.bytes().await?;
                anyhow::Ok(waited)
            });
        }
        let times: anyhow::Result<Vec<_>> = requests.join_all().await.into_iter().collect();
        Summary::of(times?).context("no request was sent")
    }
}
