//! The clients that load a proxy.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use plimsoll_tools::stats::Summary;
use plimsoll_tools::workload::{Speaker, TokenRun};
use serde_json::json;
use tokio::task::JoinSet;

use crate::contenders::{Contender, RunningProxy, secret};
use crate::tls;

pub const CLIENTS: usize = 32;
/// Clients take turns with this many of a proxy's keys, at most.
const KEYS_IN_USE: usize = 1000;

/// The `messages` of chats of about `bytes`, which share a system prompt and differ after it.
pub fn chats(bytes: usize, count: usize) -> Vec<String> {
    let text = |id, bytes: usize| {
        let mut text = String::new();
        TokenRun::new(Speaker::User, id, bytes as u32 / 4).write_text(&mut text);
        text.truncate(bytes);
        text.replace(" the ", ".\n\"")
    };
    let system = json!({"role": "system", "content": text(0, bytes / 4)});
    let chat = |id| {
        json!([&system, {"role": "user", "content": text(id, bytes * 3 / 4 - 128)}]).to_string()
    };
    (1..=count as u64).map(chat).collect()
}

/// What a request asks for beside its chat.
#[derive(Clone, Copy)]
pub struct Fields {
    pub is_streamed: bool,
    pub is_greedy: bool,
}

#[derive(Clone)]
pub struct Clients {
    client: reqwest::Client,
    url: reqwest::Url,
    contender: Contender,
    pub fields: Fields,
    /// Requests sent so far, so that each goes on to another key and another body.
    sent: Arc<AtomicUsize>,
}

impl Clients {
    pub fn new(contender: Contender, base: &str, fields: Fields) -> anyhow::Result<Self> {
        let url = format!("{base}/v1/chat/completions").parse()?;
        let client = Self::client(contender, usize::MAX)?;
        Ok(Self { client, url, contender, fields, sent: Arc::default() })
    }

    fn client(contender: Contender, kept_connections: usize) -> anyhow::Result<reqwest::Client> {
        let builder = tls::client()?.pool_max_idle_per_host(kept_connections);
        let builder =
            if contender.uses_http2() { builder.http2_prior_knowledge() } else { builder };
        Ok(builder.timeout(Duration::from_secs(120)).build()?)
    }

    pub fn stop_keeping_connections(&mut self) -> anyhow::Result<()> {
        self.client = Self::client(self.contender, 0)?;
        Ok(())
    }

    pub fn bodies(&self, chats: &[String]) -> Vec<Bytes> {
        let Fields { is_streamed, is_greedy } = self.fields;
        let model = self.contender.model();
        let sampling = if is_greedy { r#","temperature":0"# } else { "" };
        let body = |chat| {
            format!(
                r#"{{"model":"{model}","messages":{chat},"max_tokens":4096,"stream":{is_streamed}{sampling}}}"#
            )
        };
        chats.iter().map(|chat| body(chat).into()).collect()
    }

    pub async fn first_event(&self, body: Bytes) -> anyhow::Result<reqwest::Response> {
        let key = self.sent.fetch_add(1, Relaxed) % self.contender.keys().clamp(1, KEYS_IN_USE);
        let request = self
            .client
            .post(self.url.clone())
            .header("content-type", "application/json")
            .bearer_auth(secret(key))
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
                let body = bodies[sent.load(Relaxed) % bodies.len()].clone();
                self.first_event(body).await?.bytes().await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..clients).map(client)).await?;
        Ok(sent.load(Relaxed) - before)
    }

    pub async fn open_streams(&self, streams: usize) -> anyhow::Result<Vec<reqwest::Response>> {
        let bodies = stream::iter(self.bodies(&chats(1024, streams)));
        bodies.map(|body| self.first_event(body)).buffer_unordered(CLIENTS).try_collect().await
    }

    /// Opens `streams` streams and reads them to their end. Returns the proxy's CPU seconds after
    /// their first events.
    pub async fn cpu_for_streams(
        &self,
        proxy: &RunningProxy,
        streams: usize,
    ) -> anyhow::Result<f64> {
        let responses = self.open_streams(streams).await?;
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
