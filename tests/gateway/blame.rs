//! Whose fault a failure is: a bad request ejects nobody, and a broken replica loses its traffic.

use std::time::Duration;

use futures::future::join_all;
use serde_json::json;

use crate::engine_samples::*;
use crate::helpers::*;
use crate::support::wire::chat_chunk;
use crate::support::{Mock, Proxy, eventually};

#[tokio::test]
async fn bad_requests_eject_nobody() {
    type MockSetup = fn(&Mock);
    // Each case ends with the status that the client gets, and the most attempts allowed.
    let cases: [(&str, MockSetup, u16, usize); 5] = [
        ("/v1/embeddings", |it| it.set("/v1/embeddings", 500, LLAMA_TOO_LARGE), 500, 1),
        ("/v1/embeddings", |it| it.set("/v1/embeddings", 500, "{}"), 500, 2),
        ("/v1/messages", |it| answer_events(it, typed_events(&[MESSAGE_BAD_SCHEMA]), true), 200, 1),
        ("/v1/responses", |it| answer_events(it, typed_events(&[RESPONSE_CREATED]), false), 502, 2),
        ("/v1/completions", |it| answer_events(it, typed_events(&[TGI_INVALID]), true), 200, 1),
    ];
    for (path, script, status, attempts) in cases {
        let fleet = mocks::<2>().await;
        fleet.iter().for_each(script);
        let proxy = Proxy::start("", &fleet.each_ref()).await;
        for _ in 0..8 {
            let answer = fetch(proxy.post(path).json(&json!({"stream": true}))).await;
            assert_eq!(answer.0, status, "{answer:?}");
            assert_eq!(proxy.column("state").await, ["ready", "ready"], "{path}");
        }
        assert!(posts(&fleet) <= 8 * attempts, "{path}");
    }
}

#[tokio::test]
async fn a_replica_that_answers_fast_and_wrongly_stops_attracting_traffic() {
    let unfinished =
        format!("data: {}\n\ndata: [DONE]\n\n", chat_chunk(json!({"content": "x"}), None));
    for (status, kind, body, reason) in [
        (401, "application/json", r#"{"error":"sk-wrong is not a key"}"#, "`api_key`"),
        (200, "application/json", "", "an empty body"),
        (200, "text/html", "<html>Log in</html>", "a web page"),
        (200, "application/json", r#"{"choices":[{"message":{"content":"x"}"#, "broken JSON"),
        (200, "application/json", r#"{"error":{"message":"oops"}}"#, "200 with an error"),
        (200, "text/plain", "OK", "something other than JSON"),
        (200, "text/event-stream", "", "an empty stream"),
        (200, "text/event-stream", "data: [DONE]\n\n", "an empty stream"),
        (200, "text/event-stream", &unfinished, "no finish reason"),
    ] {
        let [bad, good] = mocks().await;
        let body = body.to_owned();
        bad.on_post(move |_, reply| {
            let body = body.clone();
            async move { reply.send(status, kind, &body).await }
        });
        let config = format!("{}api_key = 'sk-wrong'\n{}", bad.table(), good.table());
        let proxy = Proxy::with_config(&config).await;
        proxy.wait_for_upstreams(2).await;
        for _ in 0..40 {
            let (status, body) = fetch(proxy.chat(kind == "text/event-stream")).await;
            assert!(status == 200 && body.contains("Hi") && body.contains("stop"), "{body}");
        }
        assert!(bad.posts().len() < 10, "{reason}: {} attempts", bad.posts().len());
        eventually("status says why", async || {
            fetch(proxy.chat(false)).await;
            proxy.column("reason").await[0].as_str().unwrap().contains(reason)
        })
        .await;
    }
}

#[tokio::test]
async fn junk_of_unknown_length_is_no_chat_answer() {
    let [bad, good] = mocks().await;
    answer_raw(
        &bad,
        "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nOK\r\n0\r\n\r\n".into(),
    );
    let proxy = proxy_preferring("", &bad, &good).await;
    assert!(fetch(proxy.chat(false)).await.1.contains("Hi"));
}

#[tokio::test]
async fn a_401_is_the_clients_only_where_its_own_key_was_sent() {
    let mock = Mock::start().await;
    mock.set("/v1/chat/completions", 401, r#"{"error":"sk-proxy is not a key"}"#);
    let passing = Proxy::start("", &[&mock]).await;
    assert_eq!(fetch(passing.chat(false).bearer_auth("sk-client")).await.0, 401);
    let keyed = Proxy::with_config(&format!("{}api_key = 'sk-proxy'", mock.table())).await;
    let (status, body) = fetch(keyed.chat(false)).await;
    assert!(status == 502 && body.contains("api_key") && !body.contains("sk-proxy"), "{body}");
}

#[tokio::test]
async fn a_full_queue_told_in_an_event_is_busy() {
    let [full, other] = mocks().await;
    answer_events(&full, typed_events(&[SGLANG_QUEUE_FULL]) + "data: [DONE]\n\n", true);
    let proxy = proxy_preferring("", &full, &other).await;
    for _ in 0..5 {
        assert_whole(open_streams(&proxy, 1).await).await;
        eventually("it is used again", async || proxy.column("state").await[0] == "ready").await;
    }
    assert_eq!(proxy.column("failures").await, [0, 0]);

    let alone = Proxy::start("", &[&full]).await;
    assert_eq!(fetch(alone.chat(true)).await, (503, SGLANG_QUEUE_FULL.into()));
}

#[tokio::test]
async fn bystanders_outlive_replicas_that_are_killed_two_seconds_apart() {
    let mut fleet = mocks::<4>().await;
    fleet.iter().for_each(Mock::hold);
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    let answers = join_all((0..131).map(|_| tokio::spawn(fetch(proxy.chat(false)))));
    proxy.wait_for_load(131).await;
    for victim in &mut fleet[..3] {
        tokio::time::sleep(Duration::from_secs(2)).await;
        victim.kill().await;
    }
    fleet[3].release();
    assert!(answers.await.into_iter().all(|answer| answer.unwrap().0 == 200));
}

#[tokio::test]
async fn the_only_replica_frozen_makes_the_proxy_unready_and_fails_its_requests() {
    let mock = Mock::start().await;
    mock.set("/metrics", 200, "vllm:num_requests_running 1\nvllm:generation_tokens_total 7\n");
    mock.hold();
    let proxy = Proxy::start("[timeouts]\nfrozen = '2s'", &[&mock]).await;
    assert_eq!(refusal(proxy.chat(false)).await, (504, "upstream_timeout".into()));
    assert_eq!(fetch(proxy.get("/ready")).await.0, 503);
    mock.set("/metrics", 200, "vllm:num_requests_running 0\nvllm:generation_tokens_total 8\n");
    eventually("it is ready again", async || fetch(proxy.get("/ready")).await.0 == 200).await;
}
