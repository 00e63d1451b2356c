//! Streams that outlive their replica.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use futures::FutureExt;
use serde_json::{Value, json};

use crate::helpers::*;
use crate::support::wire::Answered;
use crate::support::{Mock, Proxy, Reply, Request, eventually};

/// What the toy model always says. Each character is a token, and an event holds up to three.
const ANSWER: &str = "One, two:\n\n  \"é\" STAR and then STOP more text.";
const PROMPT: &str = "Count";

/// The toy chat template, as `x_template` varies it. It trims, as Llama 3's does.
fn render(body: &Value) -> String {
    let (opening, reopening) = match body["x_template"].as_str() {
        // The generation prompt opens the reasoning, and an earlier message is written without it.
        Some("thinks") => ("<t>", ""),
        // The system prompt is written only if the last message is a user's.
        Some("late system") => ("sys", ""),
        _ => ("", ""),
    };
    match (&body["prompt"], body["messages"][1]["content"].as_str()) {
        (Value::String(prompt), _) => prompt.clone(),
        (Value::Array(ids), _) => decode(ids),
        (_, None) => format!("{PROMPT}{opening}"),
        (_, Some(written)) if body["x_template"] == "keeps space" => format!("{PROMPT}{written}"),
        (_, Some(written)) => {
            assert_eq!(body["continue_final_message"], true);
            assert_eq!(body["add_generation_prompt"], false);
            format!("{PROMPT}{reopening}{}", written.trim_end())
        }
    }
}

fn decode(ids: &[Value]) -> String {
    ids.iter().map(|id| char::from_u32(id.as_u64().unwrap() as u32).unwrap()).collect()
}

fn add_tokenizer(mock: &Mock) {
    mock.on("/tokenize", |request, reply| {
        let tokens: Vec<u32> = render(&request.json()).chars().map(u32::from).collect();
        reply.json(200, json!({"count": tokens.len(), "tokens": tokens}))
    });
    mock.on("/detokenize", |request, reply| {
        reply.json(200, json!({"prompt": decode(request.json()["tokens"].as_array().unwrap())}))
    });
}

/// Answers as vLLM would, and dies after `lifetime` events.
async fn generate(
    request: Request,
    mut reply: Reply,
    id: usize,
    lifetime: usize,
) -> Option<Answered> {
    let body = request.json();
    let is_chat = request.path.contains("chat");
    let prompt = render(&body);
    let written = prompt[PROMPT.len()..].trim_start_matches("<t>").trim_start_matches("sys");
    let limit = body["max_completion_tokens"].as_f64().or(body["max_tokens"].as_f64());
    let limit = limit.unwrap_or(if is_chat { 1000.0 } else { 16.0 }) as usize;
    // To this model ":\n\n" and each word are one token. After a prompt that ends inside one, it
    // writes something else.
    let rest = ANSWER.strip_prefix(written).unwrap();
    let is_mid_word =
        written.ends_with(char::is_alphabetic) && rest.starts_with(char::is_alphabetic);
    let is_astray = body["x_merges"] == true && (written.ends_with(':') || is_mid_word);
    let rest = if is_astray { " astray" } else { rest };
    let rest = body["stop"].as_str().and_then(|stop| rest.split(stop).next()).unwrap_or(rest);
    let tokens: Vec<char> = rest.chars().take(limit).collect();
    let (reason, end_tokens) = if tokens.len() == limit { ("length", 0) } else { ("stop", 1) };

    let chunk =
        |choices: Value| json!({"id": format!("id-{id}"), "created": id, "choices": choices});
    let piece = |text: String, reason: Option<&str>| match is_chat {
        true => chunk(json!([{"index": 0, "delta": {"content": text}, "finish_reason": reason}])),
        false => chunk(json!([{"index": 0, "text": text, "finish_reason": reason}])),
    };
    let role = is_chat
        .then(|| chunk(json!([{"index": 0, "delta": {"role": "assistant", "content": ""}}])));
    let mut events: Vec<Value> = role.into_iter().collect();
    events.extend(tokens.chunks(3).map(|text| piece(text.iter().collect(), None)));
    events.push(piece(String::new(), Some(reason)));
    if body["stream_options"]["include_usage"] == true {
        let (prompt, completion) = (prompt.chars().count(), tokens.len() + end_tokens);
        let mut last = chunk(json!([]));
        last["usage"] = json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion});
        events.push(last);
    }
    reply.start_events().await;
    for (sent, event) in events.iter().map(Value::to_string).chain(["[DONE]".into()]).enumerate() {
        if sent == lifetime {
            reply.chunk("data: {\"id\":\"cut mid-ev").await;
            return None;
        }
        reply.event(event).await;
    }
    reply.end_chunks().await
}

/// Toy replicas. The first attempts at a request die after the numbers of events in its
/// `x-lifetimes` header. A caller resets the count of attempts.
async fn toy_fleet() -> ([Mock; 3], Arc<AtomicUsize>) {
    let (fleet, attempts) = (mocks().await, Arc::new(AtomicUsize::new(0)));
    for mock in &fleet {
        add_tokenizer(mock);
        let attempts = attempts.clone();
        mock.on_post(move |request, reply| {
            let attempt = attempts.fetch_add(1, SeqCst);
            let lifetime = request.header("x-lifetimes").unwrap().split(',').nth(attempt);
            let lifetime = lifetime.and_then(|events| events.parse().ok()).unwrap_or(usize::MAX);
            generate(request, reply, attempt, lifetime)
        });
    }
    (fleet, attempts)
}

fn request_with(options: Value) -> (&'static str, Value) {
    let mut body =
        json!({"model": "mock", "stream": true, "stream_options": {"include_usage": true}});
    body.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
    if body.get("prompt").is_some() {
        return ("/v1/completions", body);
    }
    body["messages"] = json!([{"role": "user", "content": PROMPT}]);
    ("/v1/chat/completions", body)
}

/// What a client learns from a stream, in a form that does not depend on its division into events.
fn client_view(stream: &str) -> Value {
    let events = events(stream);
    let all = |pointer: &str| -> Vec<Value> {
        events
            .iter()
            .filter_map(|event| event.pointer(pointer))
            .filter(|v| !v.is_null())
            .cloned()
            .collect()
    };
    let (mut ids, mut created) = (all("/id"), all("/created"));
    ids.dedup();
    created.dedup();
    json!({
        "text": text_of(stream), "ids": ids, "created": created, "roles": all("/choices/0/delta/role"),
        "reasons": all("/choices/0/finish_reason"), "usage": all("/usage"), "errors": all("/error"),
        "done": stream.matches("[DONE]").count(),
    })
}

/// Cuts the stream after each event in turn, and then twice in one answer.
async fn assert_continues(options: Value) {
    let (fleet, attempts) = toy_fleet().await;
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    let (path, body) = request_with(options);
    let run = async |lifetimes: &str| {
        attempts.store(0, SeqCst);
        fetch(proxy.post(path).header("x-lifetimes", lifetimes).json(&body)).await.1
    };
    let undisturbed = run("never").await;
    let length = events(&undisturbed).len();
    // A chat's first event is held back, so a cut after it is retried under another id.
    for lifetimes in
        (2..=length).map(|cut| cut.to_string()).chain(["3,2".into(), "4,1".into(), "2,0".into()])
    {
        assert_eq!(
            client_view(&run(&lifetimes).await),
            client_view(&undisturbed),
            "cut at {lifetimes}"
        );
    }
    proxy.wait_for_load(0).await;
}

#[tokio::test]
async fn a_chat_reads_the_same_wherever_it_is_cut() {
    assert_continues(json!({})).await;
    assert_continues(json!({"x_template": "keeps space"})).await;
}

#[tokio::test]
async fn the_token_limit_holds_across_the_cut() {
    assert_continues(json!({"max_completion_tokens": 14})).await;
    assert_continues(json!({"max_tokens": 18.0, "stream_options": null})).await;
}

#[tokio::test]
async fn a_stop_string_is_found_across_the_cut() {
    assert_continues(json!({"stop": "STOP"})).await;
}

#[tokio::test]
async fn a_completion_reads_the_same_wherever_it_is_cut() {
    assert_continues(json!({"prompt": PROMPT})).await;
    assert_continues(json!({"prompt": PROMPT, "max_tokens": null})).await;
    assert_continues(json!({"prompt": PROMPT.as_bytes(), "max_tokens": 30})).await;
    assert_continues(json!({"prompt": PROMPT, "max_tokens": 30.0})).await;
}

#[tokio::test]
async fn a_line_break_is_not_parted_from_its_punctuation() {
    let (fleet, _) = toy_fleet().await;
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    let (path, body) = request_with(json!({"x_merges": true}));
    let (_, stream) = fetch(proxy.post(path).header("x-lifetimes", "5").json(&body)).await;
    assert_eq!(text_of(&stream), ANSWER);
}

#[tokio::test]
async fn a_word_that_a_stop_string_cut_short_is_written_again() {
    assert_continues(json!({"x_merges": true, "stop": "</s>"})).await;
}

/// Replicas that die after "Yes.\n", and when asked for the rest write each of `rests` in turn.
async fn sampling_fleet(rests: &'static [&str]) -> [Mock; 2] {
    let (fleet, asked) = (mocks().await, Arc::new(AtomicUsize::new(0)));
    for mock in &fleet {
        add_tokenizer(mock);
        let asked = asked.clone();
        mock.on_post(move |request, mut reply| {
            let is_rest = request.json()["messages"][1]["content"] == "Yes";
            let rest = is_rest.then(|| rests[asked.fetch_add(1, SeqCst) % rests.len()]);
            async move {
                match rest {
                    None => reply.start_events().await,
                    Some("429") => return reply.json(429, json!({})).await,
                    Some(rest) => return reply.answer(&request, rest).await,
                }
                reply.token("Yes.\n").map(|()| None).await
            }
        });
    }
    fleet
}

#[tokio::test]
async fn a_replica_is_asked_until_it_writes_the_overlap_to_the_byte() {
    let fleet = sampling_fleet(&[", indeed", ". Next", ".", ".\nFine"]).await;
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    assert_eq!(text_of(&fetch(proxy.chat(true)).await.1), "Yes.\nFine");

    let fleet = sampling_fleet(&[". Next"]).await;
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    let (_, stream) = fetch(proxy.chat(true)).await;
    assert_broken(&stream);
    assert_eq!(text_of(&stream), "Yes.\n");
}

#[tokio::test]
async fn a_continuation_waits_for_room() {
    let fleet = sampling_fleet(&["429", "429", "429", ".\nFine"]).await;
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    assert_eq!(text_of(&fetch(proxy.chat(true)).await.1), "Yes.\nFine");
}

#[tokio::test]
async fn a_continuation_waits_for_the_only_replica_to_restart() {
    let [mut only, _] = sampling_fleet(&[]).await;
    only.hold();
    let proxy = Proxy::start("", &[&only]).await;
    let stream = proxy.chat(true).send().await.unwrap();
    only.kill().await;
    eventually("it is down", async || proxy.column("state").await == ["down"]).await;
    only.on_post(|request, reply| async move { reply.answer(&request, " there").await });
    only.restart();
    assert_eq!(text_of(&stream.text().await.unwrap()), "Hi there");
}

#[tokio::test]
async fn a_finished_answer_ends_well_although_it_could_not_be_continued() {
    let (fleet, attempts) = toy_fleet().await;
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    let (path, body) = request_with(json!({"seed": 7, "max_tokens": 3}));
    let (_, stream) = fetch(proxy.post(path).header("x-lifetimes", "3").json(&body)).await;
    let read = client_view(&stream);
    let seen = json!([read["text"], read["reasons"], read["errors"], read["done"]]);
    assert_eq!((seen, attempts.load(SeqCst)), (json!(["One", ["length"], [], 1]), 1));
}

#[tokio::test]
async fn an_engine_that_says_it_has_stopped_or_gives_no_finish_reason_counts_as_a_break() {
    for final_event in ENGINE_STOPPED.map(|(_, words)| words).into_iter().chain(["[DONE]"]) {
        let fleet = mocks::<2>().await;
        for mock in &fleet {
            add_tokenizer(mock);
            mock.on_post(move |request, mut reply| async move {
                if request.json()["continue_final_message"] == true {
                    return reply.answer(&request, " there").await;
                }
                reply.start_events().await;
                reply.token("Hi").await;
                reply.event(final_event).await;
                reply.event("[DONE]").await;
                reply.end_chunks().await
            });
        }
        let proxy = Proxy::start("", &fleet.each_ref()).await;
        let read = client_view(&fetch(proxy.chat(true)).await.1);
        let seen = json!([read["text"], read["reasons"], read["errors"], read["done"]]);
        assert_eq!(seen, json!(["Hi there", ["stop"], [], 1]), "{final_event}");
        let (path, body) = request_with(json!({"seed": 7}));
        assert_broken(&fetch(proxy.post(path).json(&body)).await.1);
    }
}

#[tokio::test]
async fn other_fields_keep_their_bytes() {
    let (fleet, _) = toy_fleet().await;
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    let odd = r#""odd":{"b":1.0,"a":123456789012345678901234567890}"#;
    let body = format!(r#"{{"prompt":"{PROMPT}","stream":true,{odd}}}"#);
    fetch(proxy.post("/v1/completions").header("x-lifetimes", "2").body(body)).await;
    let sent = fleet.iter().flat_map(Mock::posts).filter(|seen| seen.path == "/v1/completions");
    assert_eq!(sent.filter(|seen| str::from_utf8(&seen.body).unwrap().contains(odd)).count(), 2);
}

#[tokio::test]
async fn where_it_would_be_unsound_the_client_gets_an_error() {
    let cases = [
        ("", "vllm", json!({"x_template": "thinks"})),
        ("", "vllm", json!({"x_template": "late system"})),
        ("", "vllm", json!({"seed": 7})),
        ("", "vllm", json!({"n": 2})),
        ("", "vllm", json!({"response_format": {"type": "json_object"}})),
        ("", "sglang", json!({})),
        ("continue_streams = false", "vllm", json!({})),
    ];
    for (settings, engine, options) in cases {
        let (fleet, attempts) = toy_fleet().await;
        for mock in &fleet {
            mock.set("/v1/models", 200, json!({"data": [{"id": "mock", "owned_by": engine}]}));
        }
        let proxy = Proxy::start(settings, &fleet.each_ref()).await;
        let (path, body) = request_with(options);
        assert_broken(&fetch(proxy.post(path).header("x-lifetimes", "3").json(&body)).await.1);
        assert_eq!(attempts.load(SeqCst), 1, "{body}");
    }
}
