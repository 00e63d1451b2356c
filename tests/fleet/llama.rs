//! The proxy in front of the real llama-server.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::*;
use crate::replica::{ENDLESS, TestReplica, answer, completion};
use crate::support::{Mock, Process, Proxy, client, eventually};

pub struct LlamaServer {
    pub url: String,
    _process: Process,
    _folder: TempDir,
}

impl LlamaServer {
    /// Starts llama-server in a folder that holds `tiny.gguf`.
    pub async fn start(flags: &str) -> Option<Self> {
        if !installed(&["llama-server", "gguf-dump"]) {
            return None;
        }
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port().to_string());
        let script = repository("tests/fleet/tiny_gguf.py");
        run(Command::new("python3").arg(script).arg(folder.path().join("tiny.gguf")))
            .await
            .unwrap();
        let mut command = Command::new("llama-server");
        command.args(["--host", "127.0.0.1", "--port", &port, "--offline", "--parallel", "1"]);
        command.args(["--threads", "1", "--threads-http", "8"]).args(flags.split(' '));
        let process = Process::spawn(command.current_dir(&folder));
        Some(Self { url: format!("http://127.0.0.1:{port}"), _process: process, _folder: folder })
    }

    fn table(&self) -> String {
        format!("[[upstream]]\nurl = '{}'\nname = 'llama'\n", self.url)
    }

    pub fn get(&self, path: &str) -> reqwest::RequestBuilder {
        client().get(format!("{}{path}", self.url))
    }

    async fn is_asleep(&self) -> bool {
        answer(self.get("/props")).await["is_sleeping"] == true
    }
}

fn body(model: &str, tokens: usize) -> Value {
    let mut body = completion(tokens, true);
    body["model"] = json!(model);
    body
}

async fn complete(proxy: &Proxy, model: &str) -> reqwest::Response {
    proxy.post("/v1/completions").json(&body(model, 3)).send().await.unwrap()
}

#[tokio::test]
async fn it_takes_every_name_that_no_other_upstream_has() {
    let Some(llama) = LlamaServer::start("--model tiny.gguf").await else { return };
    let (replica, vllm) = (TestReplica::start(&[]).await, Mock::start().await);
    let ours = format!("[[upstream]]\nurl = '{}'\nname = 'ours'\n", replica.url);
    let proxy = Proxy::with_config(&(llama.table() + &ours + &named("vllm", &vllm))).await;
    proxy.wait_for_upstreams(3).await;
    assert_eq!(proxy.column("engine").await, ["llamacpp", "plimsoll", "vllm"]);
    for (model, name) in [("tiny.gguf", "llama"), ("gpt-4", "llama"), ("tiny", "ours")].repeat(2) {
        let stream = complete(&proxy, model).await;
        assert_eq!(responding_upstream(&stream), name);
        assert_whole(vec![stream]).await;
    }
    let looks = || vllm.requests().iter().filter(|seen| seen.path == "/v1/models").count();
    let before = looks();
    for _ in 0..12 {
        complete(&proxy, "in-steady-use").await.bytes().await.unwrap();
    }
    assert!(looks() - before < 6, "a name in use is not looked for each time");
    serve_models(&vllm, "vllm", &["mock", "adapter"]);
    assert_eq!(responding_upstream(&complete(&proxy, "adapter").await), "vllm");
}

#[tokio::test]
async fn as_a_router_it_takes_only_the_names_that_it_lists() {
    let Some(llama) = LlamaServer::start("--models-dir .").await else { return };
    let proxy = Proxy::with_config(&llama.table()).await;
    proxy.wait_for_upstreams(1).await;
    assert_eq!(proxy.column("models").await, [json!(["tiny"])]);
    assert_eq!(complete(&proxy, "gpt-4").await.status(), 404);
}

#[tokio::test]
async fn its_load_is_followed_from_our_first_request_until_it_is_idle() {
    let Some(llama) = LlamaServer::start("--model tiny.gguf --parallel 2").await else { return };
    let proxy = Proxy::with_config(&llama.table()).await;
    proxy.wait_for_upstreams(1).await;
    let direct = client().post(format!("{}/v1/completions", llama.url));
    let others = direct.json(&body("any", ENDLESS)).send().await.unwrap();
    assert_whole(vec![complete(&proxy, "any").await]).await;
    wait_for_column(&proxy, "others", json!([1.0])).await;
    drop(others);
    wait_for_column(&proxy, "reported_load", json!([0])).await;
}

#[tokio::test]
async fn it_falls_asleep_and_stays_asleep() {
    for flag in ["--metrics", "--no-slots"] {
        let flags = format!("--model tiny.gguf --ctx-size 512 --sleep-idle-seconds 1 {flag}");
        let Some(llama) = LlamaServer::start(&flags).await else { return };
        let clock = Mock::start().await;
        let proxy = Proxy::with_config(&(llama.table() + &clock.table())).await;
        proxy.wait_for_upstreams(2).await;
        assert_whole(vec![complete(&proxy, "any").await]).await;
        eventually("it sleeps", async || llama.is_asleep().await).await;
        for _ in 0..12 {
            wait_for_polls(&clock, 2).await;
            assert!(llama.is_asleep().await, "{flag}");
        }
    }
}

#[tokio::test]
async fn its_metrics_are_never_scraped() {
    let llama = Mock::start().await;
    serve_models(&llama, "llamacpp", &["mock"]);
    llama.set("/load", 404, "");
    llama.set("/slots", 200, json!([{"is_processing": true}]));
    let proxy = Proxy::start("", &[&llama]).await;
    proxy.chat(false).send().await.unwrap();
    eventually("it is polled", async || count_requests(&llama, "/slots") > 10).await;
    assert_eq!(count_requests(&llama, "/metrics"), 0);
}

#[tokio::test]
async fn an_input_too_long_to_embed_is_the_clients_fault() {
    let flags = "--model tiny.gguf --embeddings --pooling mean --ctx-size 4096";
    let Some(llama) = LlamaServer::start(flags).await else { return };
    let proxy = Proxy::with_config(&llama.table()).await;
    proxy.wait_for_upstreams(1).await;
    let embed = |length| proxy.post("/v1/embeddings").json(&json!({"input": "a".repeat(length)}));
    for _ in 0..6 {
        let refusal = embed(1000).send().await.unwrap();
        assert_eq!(refusal.status(), 500);
        assert!(refusal.text().await.unwrap().contains("too large to process"));
    }
    assert_eq!(proxy.column("failures").await, [0]);
    assert_eq!(embed(10).send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn its_answers_pass_for_whole_on_every_api() {
    let Some(llama) = LlamaServer::start("--model tiny.gguf --ctx-size 4096").await else { return };
    let proxy = Proxy::with_config(&llama.table()).await;
    proxy.wait_for_upstreams(1).await;
    let messages = json!([{"role": "user", "content": "a"}]);
    for (path, mut body) in [
        ("/v1/chat/completions", json!({"messages": messages, "max_tokens": 3})),
        ("/v1/messages", json!({"messages": messages, "max_tokens": 3})),
        ("/v1/responses", json!({"input": "a", "max_output_tokens": 3})),
        ("/completion", json!({"prompt": "a", "n_predict": 3})),
    ] {
        for stream in [false, true] {
            body["stream"] = stream.into();
            let answer = proxy.post(path).json(&body).send().await.unwrap();
            let (status, text) = (answer.status(), answer.text().await.unwrap());
            assert!(status == 200 && !text.contains("stream_broken"), "{path}: {text}");
        }
    }
    assert_eq!(proxy.column("failures").await, [0]);
}
