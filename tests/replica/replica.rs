//! A running replica, and the requests that the tests make of it.

use std::path::Path;
use std::process::Command;

use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::{Process, client, eventually};

/// Attention over this many tokens takes hours, so a request for them stays open.
pub const ENDLESS: usize = 500_000;

pub struct TestReplica {
    pub process: Process,
    pub url: String,
    pub client: reqwest::Client,
    _folder: TempDir,
}

pub fn model_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), include_str!("tiny/config.json")).unwrap();
    folder
}

pub fn command(folder: &Path) -> Command {
    let mut command = Process::command();
    command.args(["replica", "--listen", "0", "--device", "cpu", "--threads", "1"]);
    command.args(["--random-weights", "--served-model-name", "tiny", "--model"]).arg(folder);
    command
}

pub fn completion(max_tokens: usize, stream: bool) -> Value {
    json!({"prompt": [1, 2, 3], "max_tokens": max_tokens, "stream": stream, "temperature": 0})
}

impl TestReplica {
    pub async fn start(flags: &[&str]) -> Self {
        let folder = model_folder();
        Self::spawn(command(folder.path()).args(flags), folder).await.ready().await
    }

    /// Waits only until it listens.
    pub async fn spawn(command: &mut Command, folder: TempDir) -> Self {
        let process = Process::spawn(command);
        let url = process.word_after("listening on ").await;
        Self { process, url, client: client(), _folder: folder }
    }

    pub async fn ready(self) -> Self {
        eventually("it is ready", async || self.status("/ready").await == 200).await;
        self
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("{}{path}", self.url))
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.url))
    }

    pub fn complete(&self, body: &Value) -> RequestBuilder {
        self.post("/v1/completions").json(body)
    }

    pub async fn status(&self, path: &str) -> u16 {
        self.get(path).send().await.unwrap().status().as_u16()
    }

    /// A stream that has begun, and runs until it is dropped.
    pub async fn open_endless_stream(&self) -> Response {
        let response = self.complete(&completion(ENDLESS, true)).send().await.unwrap();
        response.error_for_status().unwrap()
    }

    /// Opens a connection of its own and writes `bytes` to it.
    pub async fn send_raw(&self, bytes: impl AsRef<[u8]>) -> TcpStream {
        let mut socket = TcpStream::connect(&self.url["http://".len()..]).await.unwrap();
        socket.write_all(bytes.as_ref()).await.unwrap();
        socket
    }

    /// Sends a completion request, and leaves the answer unread.
    pub async fn send_unread(&self, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.send_raw(head(body.len()) + &body).await
    }

    pub async fn load(&self) -> Value {
        answer(self.get("/load")).await
    }

    pub async fn wait_for(&self, field: &str, value: u64) {
        let what = format!("{field} is {value}");
        eventually(&what, async || self.load().await[field] == value).await;
    }

    pub async fn wait_until_idle(&self) {
        for field in ["server_load", "extra_sequences", "running", "waiting", "kv_tokens_used"] {
            self.wait_for(field, 0).await;
        }
    }

    pub async fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").send().await.unwrap().text().await.unwrap();
        let prefix = format!("plimsoll_replica_{name} ");
        text.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
    }
}

pub fn head(length: usize) -> String {
    format!("POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-length: {length}\r\n\r\n")
}

/// The body of a response, which must have status 200.
pub async fn answer(request: RequestBuilder) -> Value {
    let response = request.send().await.unwrap();
    let (status, body) = (response.status(), response.json().await.unwrap());
    assert_eq!(status, 200, "{body}");
    body
}

/// The message of an error that has `status` and OpenAI's shape.
pub async fn refusal(request: RequestBuilder, status: u16) -> String {
    let response = request.send().await.unwrap();
    let (seen, body): (_, Value) = (response.status(), response.json().await.unwrap());
    assert_eq!(seen, status, "{body}");
    let keys: Vec<_> = body["error"].as_object().unwrap().keys().collect();
    assert_eq!(keys, ["message", "type", "param", "code"]);
    body["error"]["message"].as_str().unwrap().to_owned()
}
