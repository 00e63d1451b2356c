//! Comments and `ping`, which keep a connection open and say nothing of the model.

use std::time::Duration;

use serde_json::json;

use crate::engine_samples::*;
use crate::helpers::*;
use crate::resuming_mock::*;
use crate::support::{Mock, Proxy, eventually};

const PING: &str = "event: ping\ndata: {\"type\": \"ping\"}\n\n";
const MESSAGES: &str = "/v1/messages";

fn ping_after(mock: &Mock, events: &'static [&str], keep_alive: &'static str) {
    mock.on_post(move |_, mut reply| async move {
        reply.start_events().await;
        reply.chunk(&typed_events(events)).await;
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            reply.chunk(keep_alive).await;
        }
    });
}

#[tokio::test]
async fn a_keep_alive_is_relayed_and_ends_no_silence() {
    for keep_alive in [PING, ": busy\n\n"] {
        let mock = Mock::start().await;
        let settings = "[timeouts]\nfirst_byte = \"1s\"\nidle = \"1s\"";
        let proxy = Proxy::start(settings, &[&mock]).await;
        let request = || proxy.post(MESSAGES).json(&json!({"stream": true}));
        ping_after(&mock, &[MESSAGE_START, MESSAGE_DELTA], keep_alive);
        let (_, stream) = fetch(request()).await;
        assert!(stream.contains(keep_alive) && stream.contains("sent nothing for 1s"), "{stream}");
        ping_after(&mock, &[MESSAGE_START], keep_alive);
        assert_eq!(fetch(request()).await.0, 504);
    }
}

#[tokio::test]
async fn a_replica_that_sends_only_keep_alives_can_be_found_frozen() {
    let mock = Mock::start().await;
    mock.set("/metrics", 200, "vllm:num_requests_running 1\nvllm:generation_tokens_total 7\n");
    ping_after(&mock, &[MESSAGE_START, MESSAGE_DELTA], PING);
    let proxy = Proxy::start("[timeouts]\nfrozen = '2s'", &[&mock]).await;
    let (_, stream) = fetch(proxy.post(MESSAGES).json(&json!({"stream": true}))).await;
    assert!(stream.contains("it froze"), "{stream}");
}

#[tokio::test]
async fn the_point_after_a_keep_alive_ends_no_silence_either() {
    let [mock] = replicas().await;
    let texts = hold_after_first_group(&mock);
    let proxy =
        Proxy::start("[timeouts]\nidle = \"1s\"\n[queue]\ntimeout = \"100ms\"", &[&mock]).await;
    let response = proxy.post(MESSAGES).json(&json!({"stream": true})).send().await.unwrap();
    eventually("the proxy gives up", async || texts.send(format!("{PING}{EMPTY_POINT}")).is_err())
        .await;
    let stream = response.text().await.unwrap();
    assert!(stream.contains("sent nothing for 1s") && !stream.contains(":r"), "{stream}");
}

/// Each case takes over ten seconds, so they run together.
#[tokio::test]
async fn a_long_silence_is_survived() {
    tokio::join!(
        a_stream_that_has_had_only_keep_alives_is_sent_again(200),
        a_stream_that_has_had_only_keep_alives_is_sent_again(400),
        the_proxy_pings_while_it_waits_for_the_next_replica(),
    );
}

async fn a_stream_that_has_had_only_keep_alives_is_sent_again(next_status: u16) {
    let [mut slow, next] = mocks().await;
    ping_after(&slow, &[MESSAGE_START], PING);
    let whole = groups(MESSAGES).concat();
    match next_status {
        200 => answer_events(&next, whole.clone(), true),
        status => next.set(MESSAGES, status, json!({"error": {"message": "No."}})),
    }
    let proxy = proxy_preferring("[queue]\ntimeout = \"1s\"", &slow, &next).await;
    let response = proxy.post(MESSAGES).json(&json!({"stream": true})).send().await.unwrap();
    slow.kill().await;
    let stream = response.text().await.unwrap();
    let rest = stream.strip_prefix(PING).unwrap().trim_start_matches(PING);
    match next_status {
        200 => assert_eq!(rest, whole),
        _ => assert!(rest.starts_with("event: error\n") && rest.contains("answered 400"), "{rest}"),
    }
}

async fn the_proxy_pings_while_it_waits_for_the_next_replica() {
    let [mut only] = replicas().await;
    hold_after_first_group(&only);
    let proxy = Proxy::start("", &[&only]).await;
    let mut response = proxy.post(MESSAGES).json(&json!({"stream": true})).send().await.unwrap();
    only.kill().await;
    let mut stream = String::new();
    while !stream.ends_with(PING) {
        stream += str::from_utf8(&response.chunk().await.unwrap().unwrap()).unwrap();
    }
    only.on_post(finish);
    only.restart();
    stream += &response.text().await.unwrap();
    assert_eq!(stream.replace(PING, ""), groups(MESSAGES).concat());
}
