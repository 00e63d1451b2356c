//! The clients that load a proxy.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use futures::future::try_join_all;
use plimsoll_tools::stats::Summary;
use plimsoll_tools::workload::{Speaker, TokenRun};
use serde_json::json;
use tokio::task::JoinSet;

use crate::contenders::{MODEL, RunningProxy};
use crate::tls;

/// Chats of about `bytes` that share a system prompt and differ after it.
pub fn bodies(bytes: usize, count: usize, is_streamed: bool) -> Vec<Bytes> {
    let text = |id, bytes: usize| {
        let mut text = String::new();
        TokenRun::new(Speaker::User, id, bytes as u32 / 4).write_text(&mut text);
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
pub struct Clients {
    client: reqwest::Client,
    url: reqwest::Url,
    /// Requests sent by `saturate`, so that each call goes on to other bodies.
    sent: Arc<AtomicUsize>,
}

impl Clients {
    pub fn new(base: &str, keeps_connections: bool) -> anyhow::Result<Self> {
        let client = tls::client()?
            .pool_max_idle_per_host(if keeps_connections { usize::MAX } else { 0 })
            .timeout(Duration::from_secs(120))
            .build()?;
        Ok(Self {
            client,
            url: format!("{base}/v1/chat/completions").parse()?,
            sent: Arc::default(),
        })
    }

    pub async fn first_event(&self, body: Bytes) -> anyhow::Result<reqwest::Response> {
        let request = self
            .client
            .post(self.url.clone())
            .header("content-type", "application/json")
            .body(body);
        let mut response = request.send().await?.error_for_status()?;
        response.chunk().await?.context("the response is empty")?;
        Ok(response)
    }

    /// Returns how many requests were answered.
    pub async fn saturate(
        &self,
        bodies: &[Bytes],
        clients: usize,
        seconds: f64,
    ) -> anyhow::Result<usize> {
        let (started, sent, before) = (Instant::now(), &self.sent, self.sent.load(Relaxed));
        let client = async |_| {
            while started.elapsed().as_secs_f64() < seconds {
                let body = bodies[sent.fetch_add(1, Relaxed) % bodies.len()].clone();
                self.first_event(body).await?.bytes().await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..clients).map(client)).await?;
        Ok(sent.load(Relaxed) - before)
    }

    /// Opens `streams` streams and reads them to their end. Returns the proxy's CPU seconds after
    /// their first events.
    pub async fn cpu_for_streams(
        &self,
        proxy: &RunningProxy,
        streams: usize,
    ) -> anyhow::Result<f64> {
        let opening = bodies(1024, streams, true).into_iter().map(|body| self.first_event(body));
        let responses = try_join_all(opening).await?;
        let before = proxy.server.cpu_seconds()?;
        try_join_all(responses.into_iter().map(reqwest::Response::bytes)).await?;
        Ok(proxy.server.cpu_seconds()? - before)
    }

    pub async fn first_event_times(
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
