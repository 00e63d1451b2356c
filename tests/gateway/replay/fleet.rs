//! Upstreams that answer each attempt of a request from a script.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::engine::Format;
use crate::helpers::{fetch, mocks};
use crate::support::{Mock, Proxy};

pub struct ScriptedFleet {
    pub proxy: Proxy,
    pub upstreams: [Mock; 3],
    /// By a request's `user`, the streams of its attempts. The last is repeated.
    scripts: Arc<Mutex<Vec<VecDeque<String>>>>,
    last: Arc<AtomicUsize>,
}

impl ScriptedFleet {
    pub async fn start(owner: &str) -> Self {
        let (upstreams, scripts) = (mocks().await, Arc::<Mutex<Vec<VecDeque<String>>>>::default());
        let last = Arc::<AtomicUsize>::default();
        for (index, upstream) in upstreams.iter().enumerate() {
            upstream.set("/v1/models", 200, json!({"data": [{"id": "mock", "owned_by": owner}]}));
            let (scripts, last) = (scripts.clone(), last.clone());
            upstream.on_post(move |request, mut reply| {
                last.store(index, Relaxed);
                let number = request.json()["user"].as_u64().unwrap() as usize;
                let script = &mut scripts.lock().unwrap()[number];
                let stream =
                    if script.len() > 1 { script.pop_front() } else { script.front().cloned() };
                async move {
                    reply.start_events().await;
                    for event in stream?.split_inclusive("\n\n") {
                        reply.chunk(event).await;
                    }
                    None
                }
            });
        }
        Self { proxy: Proxy::start("", &upstreams.each_ref()).await, upstreams, scripts, last }
    }

    /// The upstream that had the latest attempt.
    pub fn last_upstream(&self) -> &Mock {
        &self.upstreams[self.last.load(Relaxed)]
    }

    /// What the client of a greedy request gets. Each attempt ends with a cut connection.
    pub async fn stream(&self, format: Format, attempts: &[String]) -> String {
        self.stream_with(format, json!({"temperature": 0}), attempts).await
    }

    pub async fn stream_with(
        &self,
        format: Format,
        mut body: Value,
        attempts: &[String],
    ) -> String {
        {
            let mut scripts = self.scripts.lock().unwrap();
            body["user"] = scripts.len().into();
            scripts.push(attempts.to_vec().into());
        }
        (body["model"], body["stream"]) = ("mock".into(), true.into());
        if matches!(format, Format::Chat | Format::Completions) {
            (body["n"], body["stream_options"]) = (2.into(), json!({"include_usage": true}));
        }
        fetch(self.proxy.post(format.path()).json(&body)).await.1
    }
}
