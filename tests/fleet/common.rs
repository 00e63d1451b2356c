//! Commands and requests that several of these tests send to a proxy.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use reqwest::Response;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

pub use crate::support::tools::installed;
use crate::support::{Mock, Process, Proxy, eventually};

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Runs a command to its end: `Ok` with its output if it succeeds, `Err` with its errors if not.
pub async fn run(command: &mut Command) -> Result<String, String> {
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let output = tokio::task::spawn_blocking(|| child.wait_with_output()).await.unwrap().unwrap();
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(out) } else { Err(errors + &out) }
}

pub fn admin_command(proxy: &Proxy, words: &[&str]) -> Command {
    let mut command = Process::command();
    command.args(words).args(["--admin", &proxy.admin_url]);
    command
}

/// Runs `plimsoll WORDS` against the proxy's admin port.
pub async fn run_admin_command(proxy: &Proxy, words: &[&str]) -> Result<String, String> {
    run(&mut admin_command(proxy, words)).await
}

pub async fn reload(proxy: &Proxy, config: &str) -> Result<String, String> {
    std::fs::write(&proxy.config_path, config).unwrap();
    run_admin_command(proxy, &["reload"]).await
}

pub fn named(name: &str, mock: &Mock) -> String {
    format!("{}name = \"{name}\"\n", mock.table())
}

pub fn serve_models(mock: &Mock, owner: &str, ids: &[&str]) {
    let cards: Vec<_> = ids.iter().map(|id| json!({"id": id, "owned_by": owner})).collect();
    mock.set("/v1/models", 200, json!({"object": "list", "data": cards}));
}

pub fn ask(proxy: &Proxy, model: &str) -> reqwest::RequestBuilder {
    let messages = json!([{"role": "user", "content": "Hello"}]);
    proxy.post("/v1/chat/completions").json(&json!({"model": model, "messages": messages}))
}

/// The name of the upstream that gave a successful response.
pub fn responding_upstream(response: &Response) -> String {
    assert_eq!(response.status(), 200);
    response.headers()["x-plimsoll-upstream"].to_str().unwrap().to_owned()
}

pub async fn open_streams(proxy: &Proxy, count: usize) -> Vec<Response> {
    let mut streams = Vec::new();
    for _ in 0..count {
        streams.push(proxy.chat(true).send().await.unwrap().error_for_status().unwrap());
    }
    streams
}

pub async fn assert_whole(streams: Vec<Response>) {
    for stream in streams {
        assert!(stream.text().await.unwrap().ends_with("data: [DONE]\n\n"));
    }
}

pub async fn wait_for_column(proxy: &Proxy, field: &str, expected: Value) {
    let what = format!("the column {field} is {expected}");
    eventually(&what, async || Value::from(proxy.column(field).await) == expected).await;
}

/// Waits until the admin port's status holds `text` anywhere.
pub async fn wait_for_mention(proxy: &Proxy, text: &str) {
    let what = format!("the status mentions {text:?}");
    eventually(&what, async || proxy.admin_text("/status").await.contains(text)).await;
}

pub fn count_requests(mock: &Mock, path: &str) -> usize {
    mock.requests().iter().filter(|request| request.path == path).count()
}

/// Lets probe time pass, measured by the polls that `mock` gets.
pub async fn wait_for_polls(mock: &Mock, polls: usize) {
    let before = count_requests(mock, "/load");
    eventually("it is polled", async || count_requests(mock, "/load") >= before + polls).await;
}

/// A port that is free, for a program that cannot be given port 0.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Writes a self-signed certificate for loopback as `NAME.pem`, and its key as `NAME-key.pem`.
pub fn write_certificate(folder: &Path, name: &str) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(folder.join(format!("{name}.pem")), made.cert.pem()).unwrap();
    std::fs::write(folder.join(format!("{name}-key.pem")), made.signing_key.serialize_pem())
        .unwrap();
}

/// A proxy whose upstream "a" holds a stream that cannot be continued, and an unstreamed request.
pub async fn hold_requests_on(a: &Mock, b: &Mock) -> (Proxy, Vec<Response>, JoinHandle<Response>) {
    a.hold();
    let alone = format!("continue_streams = false\n{}", named("a", a));
    let proxy = Proxy::with_config(&alone).await;
    let (stream, unstreamed) = (open_streams(&proxy, 1).await, proxy.chat(false).send());
    let unstreamed = tokio::spawn(async { unstreamed.await.unwrap() });
    wait_for_column(&proxy, "in_flight", json!([2])).await;
    reload(&proxy, &(alone + &named("b", b))).await.unwrap();
    proxy.wait_for_upstreams(2).await;
    (proxy, stream, unstreamed)
}
