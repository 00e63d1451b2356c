//! A stream is asked for its usage, and its client gets what it would have without that.

use serde_json::{Value, json};

use crate::helpers::*;
use crate::support::wire::chat_chunk;
use crate::support::{Charge, Mock, Proxy, client};

const CHAT: &str = "/v1/chat/completions";
const EXACT: Charge = Charge::exact(9, 4, 5);

/// How an engine's stream changes with `include_usage`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Engine {
    Vllm,
    /// With `--enable-force-include-usage`.
    ForcedVllm,
    Sglang,
    OpenAi,
    /// Refuses the option with this status, as Mistral's API has with 422.
    Strict(u16),
}

impl Engine {
    fn events(self, is_asked: bool) -> Vec<Value> {
        let details = json!({"cached_tokens": 4});
        let usage =
            json!({"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": details});
        let mut events = vec![
            chat_chunk(json!({"role": "assistant", "content": ""}), None),
            chat_chunk(json!({"content": "usage"}), None),
            chat_chunk(json!({"content": r#""usage":null"#}), None),
            chat_chunk(json!({"content": "."}), Some("stop")),
        ];
        for event in &mut events {
            match self {
                Self::ForcedVllm => event["usage"] = usage.clone(),
                Self::Sglang => event["usage"] = Value::Null,
                Self::OpenAi if is_asked => event["usage"] = Value::Null,
                _ => {}
            }
        }
        if is_asked || self == Self::ForcedVllm {
            events.push(json!({"choices": [], "usage": usage}));
        }
        if self == Self::Vllm {
            events.last_mut().unwrap()["system_fingerprint"] = "vllm-0.32".into();
        }
        events
    }

    /// The stream is cut after `cut` events, if it has that many.
    async fn start(self, cut: usize) -> Mock {
        let mock = Mock::start().await;
        let owner = match self {
            Self::Vllm | Self::ForcedVllm => "vllm",
            Self::Sglang => "sglang",
            Self::OpenAi | Self::Strict(_) => "system",
        };
        mock.set("/v1/models", 200, json!({"data": [{"id": "mock", "owned_by": owner}]}));
        mock.on_post(move |request, mut reply| async move {
            let is_asked = request.json()["stream_options"]["include_usage"] == true;
            if let (Self::Strict(status), true) = (self, is_asked) {
                return reply.json(status, json!({"error": {"message": "Bad request"}})).await;
            }
            reply.start_events().await;
            let events = self.events(is_asked).into_iter().map(|event| event.to_string());
            // One write, so that a slow machine cannot put a pause before the usage.
            let events = events.chain(["[DONE]".into()]).map(|data| format!("data: {data}\n\n"));
            reply.chunk(&String::from_iter(events.take(cut))).await;
            if cut == usize::MAX { reply.end_chunks().await } else { None }
        });
        mock
    }
}

fn body(options: &Value) -> Value {
    json!({"model": "mock", "stream": true, "temperature": 0, "stream_options": options})
}

async fn direct(mock: &Mock, body: &Value) -> (u16, String) {
    fetch(client().post(mock.url() + CHAT).json(body)).await
}

#[tokio::test]
async fn the_client_gets_the_bytes_that_the_engine_would_have_sent_it() {
    for engine in [Engine::Vllm, Engine::ForcedVllm, Engine::Sglang, Engine::OpenAi] {
        let mock = engine.start(usize::MAX).await;
        let proxy = Proxy::start("", &[&mock]).await;
        for options in
            [json!(null), json!({"include_usage": false}), json!({"include_usage": true})]
        {
            let body = body(&options);
            let seen = proxy.charge_for(fetch(proxy.post(CHAT).json(&body))).await;
            assert_eq!(seen, (direct(&mock, &body).await, EXACT), "{engine:?} {options}");
        }
    }
}

#[tokio::test]
async fn an_engine_that_refuses_the_option_still_answers() {
    // A 500 may have another cause, so it is not remembered.
    for (status, posts) in [(400, 4), (422, 4), (500, 6)] {
        let mock = Engine::Strict(status).start(usize::MAX).await;
        let (proxy, body) = (Proxy::start("", &[&mock]).await, body(&Value::Null));
        let expected = direct(&mock, &body).await;
        for _ in 0..3 {
            let (seen, charge) = proxy.charge_for(fetch(proxy.post(CHAT).json(&body))).await;
            assert!(seen == expected && charge.is_estimate, "{status}: {seen:?} {charge:?}");
        }
        assert_eq!(mock.posts().len(), 1 + posts);
        assert_eq!(proxy.column("failures").await, [0]);
    }
}

#[tokio::test]
async fn a_request_that_is_refused_anyway_leaves_the_option_on() {
    let mock = Engine::OpenAi.start(usize::MAX).await;
    mock.set("/v1/completions", 400, json!({"error": {"message": "Too long"}}));
    let (proxy, body) = (Proxy::start("", &[&mock]).await, body(&Value::Null));
    let ((status, error), _) =
        proxy.charge_for(fetch(proxy.post("/v1/completions").json(&body))).await;
    assert!(status == 400 && error.contains("Too long"), "{error}");
    assert_eq!(proxy.charge_for(fetch(proxy.post(CHAT).json(&body))).await.1, EXACT);
}

#[tokio::test]
async fn a_replay_asks_its_own_upstream_for_the_usage() {
    for (first, second) in [
        (Engine::Strict(422), Engine::OpenAi),
        (Engine::OpenAi, Engine::Strict(422)),
        (Engine::OpenAi, Engine::Vllm),
    ] {
        let (broken, good) = (first.start(2).await, second.start(usize::MAX).await);
        let (proxy, body) = (proxy_preferring("", &broken, &good).await, body(&Value::Null));
        let (seen, charge) = proxy.charge_for(fetch(proxy.post(CHAT).json(&body))).await;
        assert_eq!(seen, direct(&good, &body).await, "{first:?} then {second:?}");
        assert!(charge == EXACT || second == Engine::Strict(422), "{charge:?}");
    }
}

#[tokio::test]
async fn the_last_token_is_not_lost_or_kept_waiting_for_a_usage_that_never_comes() {
    let mock = Engine::Vllm.start(4).await;
    let proxy = Proxy::start("", &[&mock]).await;
    let (_, stream) = fetch(proxy.post(CHAT).json(&body(&Value::Null))).await;
    assert!(text_of(&stream).ends_with('.') && stream.ends_with("[DONE]\n\n"), "{stream}");

    mock.on_post(async |_, mut reply| {
        reply.start_events().await;
        reply.event(chat_chunk(json!({"content": "last"}), Some("stop"))).await;
        std::future::pending().await
    });
    RawClient::send(&proxy, chat_bytes(r#"{"stream":true}"#)).await.read_through("last").await;
}
