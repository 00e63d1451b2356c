//! Small steps that several of these tests take.

use futures::future::join_all;
use reqwest::{RequestBuilder, Response};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::support::{Mock, Proxy, TIMEOUT, event_data};

/// The ways in which a replica says that its engine has stopped. Each has the status under which it
/// comes when it is a whole response and not an event.
pub const ENGINE_STOPPED: [(u16, &str); 4] = [
    (200, r#"{"choices":[{"index":0,"delta":{"content":"x"},"finish_reason":"abort"}]}"#),
    (500, r#"{"error": {"message": "The server had an error while processing your request."}}"#),
    (500, r#"{"error": {"message": "EngineCore encountered an issue.", "code": 400}}"#),
    (500, r#"{"error":{"type":"server_error","code":"engine_failed"}}"#),
];

pub async fn mocks<const N: usize>() -> [Mock; N] {
    join_all((0..N).map(|_| Mock::start())).await.try_into().ok().unwrap()
}

/// Makes `path` take requests and never answer.
pub fn hang(mock: &Mock, path: &str) {
    mock.on(path, |_, reply| async move {
        let _open = reply;
        std::future::pending().await
    });
}

/// Answers each `POST` with these bytes, and closes.
pub fn answer_raw(mock: &Mock, bytes: String) {
    mock.on_post(move |_, mut reply| {
        let bytes = bytes.clone();
        async move {
            reply.raw(bytes).await;
            None
        }
    });
}

/// Answers each `POST` with these events, each in a chunk of its own. Unless the stream `ends`,
/// the connection is then cut.
pub fn answer_events(mock: &Mock, events: String, ends: bool) {
    mock.on_post(move |_, mut reply| {
        let events = events.clone();
        async move {
            reply.start_events().await;
            for event in events.split_inclusive("\n\n") {
                reply.chunk(event).await;
            }
            if ends { reply.end_chunks().await } else { None }
        }
    });
}

/// A proxy that tries `first` before `second`, which seems to be loaded.
pub async fn proxy_preferring(settings: &str, first: &Mock, second: &Mock) -> Proxy {
    second.set_other_load(5);
    let proxy = Proxy::start(settings, &[first, second]).await;
    proxy.wait_for_report(0, 0).await;
    proxy.wait_for_report(1, 5).await;
    proxy
}

pub fn posts(fleet: &[Mock]) -> usize {
    fleet.iter().map(|mock| mock.posts().len()).sum()
}

/// The status and the whole body.
pub async fn fetch(request: RequestBuilder) -> (u16, String) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

/// The status, and the `code` of an error in OpenAI's shape.
pub async fn refusal(request: RequestBuilder) -> (u16, String) {
    let (status, body) = fetch(request).await;
    let error = &serde_json::from_str::<Value>(&body).unwrap()["error"];
    assert!(error["message"].is_string() && error["type"].is_string(), "{body}");
    (status, error["code"].as_str().unwrap_or_default().to_owned())
}

/// Sends `count` small requests one after another, and checks that each succeeds.
pub async fn chat_in_turn(proxy: &Proxy, count: usize) {
    for _ in 0..count {
        let (status, body) = fetch(proxy.chat(false)).await;
        assert_eq!(status, 200, "{body}");
    }
}

/// Opens `count` streams at once, and returns when each has its head.
pub async fn open_streams(proxy: &Proxy, count: usize) -> Vec<Response> {
    let opened = join_all((0..count).map(|_| proxy.chat(true).send())).await;
    opened.into_iter().map(|sent| sent.unwrap().error_for_status().unwrap()).collect()
}

pub async fn assert_whole(streams: Vec<Response>) {
    for stream in streams {
        let text = stream.text().await.unwrap();
        assert!(text.ends_with("data: [DONE]\n\n") && !text.contains("error"), "{text}");
    }
}

/// Each JSON event of a stream.
pub fn events(stream: &str) -> Vec<Value> {
    let data = event_data(stream).into_iter().filter(|data| *data != "[DONE]");
    data.map(|data| serde_json::from_str(data).unwrap()).collect()
}

/// The text of a chat or completion stream.
pub fn text_of(stream: &str) -> String {
    let piece = |event: &Value| {
        let choice = &event["choices"][0];
        choice["text"].as_str().or(choice["delta"]["content"].as_str()).map(str::to_owned)
    };
    events(stream).iter().filter_map(piece).collect()
}

/// Checks that a stream ends in the error event that OpenAI's clients raise.
pub fn assert_broken(stream: &str) {
    assert_eq!(events(stream).last().unwrap()["error"]["code"], "stream_broken", "{stream}");
    assert!(!stream.contains("[DONE]"), "{stream}");
}

/// How many requests the metrics count with this outcome.
pub async fn recorded(proxy: &Proxy, outcome: &str) -> u64 {
    let text = proxy.admin_text("/metrics").await;
    let series = text
        .lines()
        .filter(|line| line.starts_with("plimsoll_requests_total") && line.contains(outcome));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

/// A client that writes its own bytes.
pub struct RawClient(pub TcpStream);

impl RawClient {
    pub async fn send(proxy: &Proxy, bytes: impl AsRef<[u8]>) -> Self {
        let mut raw = Self(TcpStream::connect(proxy.address()).await.unwrap());
        raw.write(bytes).await;
        raw
    }

    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).await.unwrap();
    }

    /// Reads up to the first `end`, or to the end of the connection.
    pub async fn read_through(&mut self, end: &str) -> String {
        let mut seen = Vec::new();
        while !seen.ends_with(end.as_bytes()) {
            match timeout(TIMEOUT, self.0.read_u8()).await.expect("the proxy stayed silent") {
                Ok(byte) => seen.push(byte),
                Err(_) => break,
            }
        }
        String::from_utf8(seen).unwrap()
    }

    /// Reads a head, and gives its status.
    pub async fn status(&mut self) -> u16 {
        let head = self.read_through("\r\n\r\n").await;
        head.get(9..12).and_then(|status| status.parse().ok()).unwrap_or_else(|| panic!("{head:?}"))
    }
}

/// The head of a chat request. `headers` are whole lines.
pub fn chat_head(headers: &str) -> String {
    format!("POST /v1/chat/completions HTTP/1.1\r\nhost: proxy\r\n{headers}\r\n")
}

pub fn chat_bytes(body: &str) -> String {
    chat_head(&format!("content-length: {}\r\n", body.len())) + body
}
