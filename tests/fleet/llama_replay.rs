//! Streams of the real llama-server, cut on their way to the proxy and replayed.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::common::serve_models;
use crate::llama::LlamaServer;
use crate::support::{Mock, Proxy, client, event_data, eventually};

/// Passes `POST`s on to `llama`. Each stream is cut after as many events as the last of `cuts` says.
fn cut_streams(relay: &Mock, llama: &LlamaServer, cuts: Arc<Mutex<Vec<usize>>>) {
    serve_models(relay, "llamacpp", &["tiny.gguf"]);
    let url = llama.url.clone();
    relay.on_post(move |request, mut reply| {
        let direct = client().post(format!("{url}{}", request.path)).body(request.body);
        let cut = cuts.lock().unwrap().pop();
        async move {
            let stream = direct.send().await.unwrap().text().await.unwrap();
            reply.start_events().await;
            for event in stream.split_inclusive("\n\n").take(cut.unwrap_or(usize::MAX)) {
                reply.chunk(event).await;
            }
            if cut.is_some() { None } else { reply.end_chunks().await }
        }
    });
}

/// A stream's events, less its timings and with each id numbered by its first appearance.
fn comparable(stream: &str) -> Vec<Value> {
    fn normalise(value: &mut Value, ids: &mut Vec<Value>) {
        let Some(fields) = value.as_object_mut() else {
            return value.as_array_mut().into_iter().flatten().for_each(|it| normalise(it, ids));
        };
        let varies = |name: &str| name == "timings" || name.starts_with("created");
        fields.retain(|name, _| !varies(name));
        for (name, value) in fields {
            if matches!(&**name, "id" | "item_id") {
                ids.push(value.clone());
                *value = json!(ids.iter().position(|id| id == value));
            }
            normalise(value, ids);
        }
    }
    let parse = |data: &str| serde_json::from_str(data).unwrap_or(json!(data));
    let (mut events, mut ids): (Vec<_>, _) =
        (event_data(stream).into_iter().map(parse).collect(), Vec::new());
    events.iter_mut().for_each(|event| normalise(event, &mut ids));
    events
}

#[tokio::test]
async fn its_greedy_and_seeded_streams_are_replayed_on_every_api() {
    let flags = "--model tiny.gguf --ctx-size 4096 --no-cache-prompt";
    let Some(llama) = LlamaServer::start(flags).await else { return };
    eventually("it is up", async || {
        llama.get("/health").send().await.is_ok_and(|answer| answer.status() == 200)
    })
    .await;
    let (relays, cuts) = ([Mock::start().await, Mock::start().await], Arc::default());
    relays.iter().for_each(|relay| cut_streams(relay, &llama, Arc::clone(&cuts)));
    let proxy = Proxy::start("", &relays.each_ref()).await;
    let messages = json!([{"role": "user", "content": "a"}]);
    for (path, mut body) in [
        ("/v1/chat/completions", json!({"messages": messages, "max_tokens": 16, "seed": 1})),
        ("/v1/completions", json!({"prompt": "a", "max_tokens": 16, "seed": 2})),
        ("/v1/messages", json!({"messages": messages, "max_tokens": 16, "temperature": 0})),
        ("/v1/responses", json!({"input": "a", "max_output_tokens": 16, "top_k": 1})),
    ] {
        body["stream"] = true.into();
        // Sampling is then between "a" and "b", so that each token is an event.
        body["logit_bias"] = json!([[259, 50], [260, 50]]);
        let stream = async || proxy.post(path).json(&body).send().await.unwrap().text().await;
        let undisturbed = comparable(&stream().await.unwrap());
        *cuts.lock().unwrap() = vec![9, 6];
        assert_eq!(comparable(&stream().await.unwrap()), undisturbed, "{path}");
        assert!(cuts.lock().unwrap().is_empty(), "{path}: {undisturbed:?}");
    }
}
