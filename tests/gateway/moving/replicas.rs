//! Real replicas of a tiny model, and streams on them that never end by themselves.

use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokio::task::JoinSet;

use crate::helpers::*;
use crate::support::{Process, Proxy, client, eventually};

pub const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}";
const CHAT: &str = "/v1/chat/completions";
/// Attention over this many tokens takes hours.
pub const ENDLESS: usize = 100_000;

pub struct TinyReplica {
    pub process: Process,
    pub url: String,
    folder: TempDir,
}

impl TinyReplica {
    /// Each token is one printable character.
    pub async fn start(template: &str, flags: &[&str]) -> Self {
        let vocab: Map<_, _> = ('!'..='~').zip(0..).map(|(c, id)| (c.into(), json!(id))).collect();
        let mut config: Value =
            serde_json::from_str(include_str!("../../replica/tiny/config.json")).unwrap();
        config["vocab_size"] = vocab.len().into();
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in [
            ("config.json", config),
            ("tokenizer.json", json!({"pre_tokenizer": bytes, "decoder": bytes, "model": model})),
            ("tokenizer_config.json", json!({"chat_template": template})),
        ] {
            std::fs::write(folder.path().join(name), content.to_string()).unwrap();
        }
        let process = Process::spawn(command(&folder, "0").args(flags));
        Self { url: process.word_after("listening on ").await, process, folder }
    }

    /// Starts it again at the same address.
    pub fn restart(&mut self) {
        self.process = Process::spawn(&mut command(&self.folder, &self.url["http://".len()..]));
    }

    pub fn table(&self, name: usize) -> String {
        format!("[[upstream]]\nurl = {:?}\nname = \"{name}\"\n", self.url)
    }

    pub async fn wait_until_it_runs_one(&self) {
        let metrics = || fetch(client().get(format!("{}/metrics", self.url)));
        eventually("it runs a request", async || metrics().await.1.contains("_running 1\n")).await;
    }

    /// The answer that nothing disturbs.
    pub async fn answer(&self, seed: usize, max_tokens: usize) -> String {
        let request = client().post(format!("{}{CHAT}", self.url));
        content_of(&fetch(request.json(&chat(seed, max_tokens, false))).await.1)
    }
}

fn command(folder: &TempDir, listen: &str) -> Command {
    let flags = "replica --device cpu --threads 1 --random-weights --served-model-name tiny";
    let mut command = Process::command();
    command.args(flags.split(' ')).args(["--listen", listen, "--model"]).arg(folder.path());
    command
}

fn chat(seed: usize, max_tokens: usize, stream: bool) -> Value {
    json!({
        "messages": [{"role": "user", "content": seed.to_string()}], "seed": seed,
        "max_tokens": max_tokens, "ignore_eos": true, "stream": stream,
    })
}

fn content_of(response: &str) -> String {
    let body: Value = serde_json::from_str(response).unwrap();
    body["choices"][0]["message"]["content"].as_str().expect(response).to_owned()
}

/// The answer to an unstreamed request, which is sent at once.
pub fn ask(proxy: &Proxy, seed: usize, max_tokens: usize) -> tokio::task::JoinHandle<String> {
    let request = proxy.post(CHAT).json(&chat(seed, max_tokens, false));
    tokio::spawn(async { content_of(&fetch(request).await.1) })
}

/// Seeded streams, each read as it comes. Dropping this closes them.
pub struct EndlessStreams {
    received: Vec<Arc<Mutex<String>>>,
    readers: JoinSet<()>,
}

impl EndlessStreams {
    pub async fn open(proxy: &Proxy, count: usize) -> Self {
        let opening =
            (0..count).map(|seed| proxy.post(CHAT).json(&chat(seed, ENDLESS, true)).send());
        let mut streams = Self { received: Vec::new(), readers: JoinSet::new() };
        for response in futures::future::join_all(opening).await {
            let (mut response, text) = (response.unwrap(), Arc::<Mutex<String>>::default());
            streams.received.push(text.clone());
            streams.readers.spawn(async move {
                while let Some(chunk) = response.chunk().await.unwrap() {
                    text.lock().unwrap().push_str(str::from_utf8(&chunk).unwrap());
                }
            });
        }
        streams
    }

    /// Waits until each stream has had a few more events.
    pub async fn grow(&mut self) {
        for text in &self.received {
            let bytes = || text.lock().unwrap().len();
            let enough = bytes() + 2000;
            eventually("a stream grows", async || {
                assert!(self.readers.try_join_next().is_none(), "a stream ended");
                bytes() > enough
            })
            .await;
        }
    }

    /// Closes the streams, and checks each against the start of the answer that `replica` gives.
    pub async fn assert_undisturbed(mut self, replica: &TinyReplica) {
        self.grow().await;
        self.readers.shutdown().await;
        let checks = self.received.iter().enumerate().map(async |(seed, stream)| {
            let stream = stream.lock().unwrap().clone();
            let (whole, _) = stream.rsplit_once("\n\n").unwrap();
            let (events, text) = (events(whole), text_of(whole));
            assert!(events.iter().all(|event| event["id"] == events[0]["id"]));
            assert!(whole.split("\n\n").all(|event| event.starts_with("data: ")));
            assert_eq!(text, replica.answer(seed, text.len()).await);
        });
        futures::future::join_all(checks).await;
    }
}
