//! Tests against the real vLLM that `PLIMSOLL_TEST_VLLM` names, as `host:port`. It must serve a
//! chat model, and have `VLLM_ENABLE_RESPONSES_API_STORE=1`. It is reached through relays that can
//! cut a stream.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::helpers::*;
use crate::responses::follow_up;
use crate::support::Proxy;
use crate::token_continuation::view::{client_view, merged};

const VARIABLE: &str = "PLIMSOLL_TEST_VLLM";

/// One vLLM as two upstreams.
struct RelayedVllm {
    proxy: Proxy,
    config: String,
    model: Value,
    wire: Arc<Wire>,
}

/// What the relays share.
#[derive(Default)]
struct Wire {
    /// They cut the connection after counting this many more events. At 0 they never do.
    cut_at: AtomicUsize,
    /// The last prompt that vLLM said it had.
    prompt_ids: Mutex<Value>,
}

impl Wire {
    /// Whether the connection is cut before this event.
    fn cuts(&self, data: &[u8]) -> bool {
        let event: Value = serde_json::from_slice(data).unwrap_or_default();
        let ids = [&event["prompt_token_ids"], &event["choices"][0]["prompt_token_ids"]];
        if let Some(ids) = ids.into_iter().find(|ids| ids.is_array()) {
            *self.prompt_ids.lock().unwrap() = ids.clone();
        }
        self.cut_at.try_update(SeqCst, SeqCst, |left| left.checked_sub(1)) == Ok(1)
    }
}

async fn relay(client: TcpStream, vllm: String, wire: Arc<Wire>) -> std::io::Result<()> {
    let (mut requests, mut to_client) = client.into_split();
    let (answers, mut to_vllm) = TcpStream::connect(vllm).await?.into_split();
    let answering = async {
        let mut answers = BufReader::new(answers);
        let mut piece = Vec::new();
        loop {
            // An answer need not end in a line break, so whatever has come is passed on.
            piece.clear();
            piece.extend_from_slice(answers.fill_buf().await?);
            answers.consume(piece.len());
            for line in piece.split_inclusive(|&byte| byte == b'\n') {
                if line.strip_prefix(b"data: ").is_some_and(|data| wire.cuts(data)) {
                    return Ok(());
                }
                to_client.write_all(line).await?;
            }
            if piece.is_empty() {
                return Ok(());
            }
        }
    };
    tokio::select! {
        ended = answering => ended,
        ended = tokio::io::copy(&mut requests, &mut to_vllm) => ended.map(drop),
    }
}

impl RelayedVllm {
    async fn start() -> Self {
        let vllm = std::env::var(VARIABLE).expect(VARIABLE);
        let (wire, mut config) = (Arc::new(Wire::default()), String::new());
        for _ in 0..2 {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            config += &format!("[[upstream]]\nurl = '{}'\n", listener.local_addr().unwrap());
            let (vllm, wire) = (vllm.clone(), wire.clone());
            tokio::spawn(async move {
                while let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(relay(client, vllm.clone(), wire.clone()));
                }
            });
        }
        let proxy = Proxy::with_config(&config).await;
        proxy.wait_for_upstreams(2).await;
        let models: Value = proxy.get("/v1/models").send().await.unwrap().json().await.unwrap();
        Self { proxy, config, model: models["data"][0]["id"].clone(), wire }
    }

    async fn ask(&self, path: &str, mut body: Value, cut_at: usize) -> (u16, String) {
        body["model"] = self.model.clone();
        self.wire.cut_at.store(cut_at, SeqCst);
        fetch(self.proxy.post(path).bearer_auth("alice").json(&body)).await
    }
}

fn user(text: &str) -> Value {
    json!([{"role": "user", "content": text}])
}

fn streamed(body: Value) -> Value {
    let usage = json!({"include_usage": true});
    merged(body, json!({"max_tokens": 12, "stream": true, "stream_options": usage}))
}

#[tokio::test]
#[ignore = "needs a vLLM"]
async fn a_stream_with_one_likely_answer_reads_the_same_wherever_it_is_cut() {
    let vllm = RelayedVllm::start().await;
    let story = user("Tell me a story about a small village.");
    let code = user("Write a Python function that adds.");
    for (path, body) in [
        ("/v1/chat/completions", json!({"messages": story, "stop": ["</s>", "village!"]})),
        ("/v1/chat/completions", json!({"messages": code, "logprobs": true})),
        ("/v1/completions", json!({"prompt": "1, 2, 3, 4, 5,", "stop": ", 9", "logprobs": 1})),
    ] {
        // The proxy does not take this for greedy, so it cannot fall back on a replay.
        let body = merged(streamed(body), json!({"top_p": 1e-6}));
        let (_, undisturbed) = vllm.ask(path, body.clone(), 0).await;
        for cut_at in 1..=events(&undisturbed).len() + 1 {
            let (_, stream) = vllm.ask(path, body.clone(), cut_at).await;
            assert_eq!(client_view(&stream), client_view(&undisturbed), "cut at {cut_at}");
        }
    }
}

#[tokio::test]
#[ignore = "needs a vLLM"]
async fn a_sampled_stream_goes_on_from_the_ids_of_its_prompt_and_its_output() {
    let vllm = RelayedVllm::start().await;
    let body =
        json!({"messages": user("Tell me a story."), "min_tokens": 12, "return_token_ids": true});
    for cut_at in 3..8 {
        let (_, stream) = vllm.ask("/v1/chat/completions", streamed(body.clone()), cut_at).await;
        let view = client_view(&stream);
        let [prompt, _, output]: [Vec<u32>; 3] =
            serde_json::from_value(view["ids"].clone()).unwrap();
        let continued: Vec<u32> =
            serde_json::from_value(vllm.wire.prompt_ids.lock().unwrap().take()).unwrap();
        assert!(continued.len() >= prompt.len() + cut_at - 2, "{stream}");
        assert!([&prompt[..], &output].concat().starts_with(&continued), "{stream}");
        assert_eq!(view["usage"], json!([[prompt.len()], [12], [prompt.len() + 12]]));
        let (_, text) = vllm.ask("/detokenize", json!({"tokens": output}), 0).await;
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap()["prompt"], view["text"]);
    }
}

#[tokio::test]
#[ignore = "needs a vLLM"]
async fn messages_and_responses_are_retried_until_they_have_output() {
    let vllm = RelayedVllm::start().await;
    for (path, body, first_output, end) in [
        (
            "/v1/messages",
            json!({"messages": user("Hi"), "max_tokens": 4, "stream": true}),
            3,
            "message_stop",
        ),
        (
            "/v1/responses",
            json!({"input": "Hi", "max_output_tokens": 4, "stream": true}),
            5,
            "response.completed",
        ),
    ] {
        for cut_at in 1..=first_output {
            let (_, stream) = vllm.ask(path, body.clone(), cut_at).await;
            assert_eq!(events(&stream).pop().unwrap()["type"], end, "cut at {cut_at}");
        }
        assert_broken(&vllm.ask(path, body, first_output + 1).await.1);
    }
}

#[tokio::test]
#[ignore = "needs a vLLM"]
async fn a_bad_schema_ejects_nobody() {
    let vllm = RelayedVllm::start().await;
    let format = json!({"type": "json_schema", "name": "x", "schema": {"type": "nope"}});
    for (path, body) in [
        (
            "/v1/messages",
            json!({"messages": user("Hi"), "max_tokens": 4, "stream": true, "output_config": {"format": format}}),
        ),
        ("/v1/responses", json!({"input": "Hi", "stream": true, "text": {"format": format}})),
    ] {
        for _ in 0..8 {
            let (_, answer) = vllm.ask(path, body.clone(), 0).await;
            assert!(answer.contains(r#""error":{"#), "{answer}");
            assert_eq!(vllm.proxy.column("state").await, ["ready", "ready"]);
        }
    }
}

#[tokio::test]
#[ignore = "needs a vLLM"]
async fn a_stored_response_is_its_owners_through_any_proxy() {
    let vllm = RelayedVllm::start().await;
    let (_, made) =
        vllm.ask("/v1/responses", json!({"input": "Hi", "max_output_tokens": 2}), 0).await;
    let id = serde_json::from_str::<Value>(&made).unwrap()["id"].as_str().unwrap().to_owned();
    let second = Proxy::with_config(&vllm.config).await;
    second.wait_for_upstreams(2).await;
    let read = |key| fetch(second.get(&format!("/v1/responses/{id}")).bearer_auth(key));
    assert_eq!([read("bob").await.0, read("alice").await.0], [404, 200]);
    assert_eq!(fetch(follow_up(&second, "bob", &id)).await.0, 404);
}

#[tokio::test]
#[ignore = "needs a vLLM"]
async fn the_batch_route_passes() {
    let body = json!({"messages": [user("Hi"), user("Ho")], "max_tokens": 2});
    let (status, answer) =
        RelayedVllm::start().await.ask("/v1/chat/completions/batch", body, 0).await;
    assert_eq!((status, answer.matches("finish_reason").count()), (200, 2), "{answer}");
}
