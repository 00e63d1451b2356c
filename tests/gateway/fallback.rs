//! `fallback`: when another model answers, and when it must not.

use reqwest::RequestBuilder;
use serde_json::json;

use crate::aliases::{answering, serve};
use crate::helpers::*;
use crate::support::{Mock, Proxy, eventually};

const FALLBACK: &str = "[[model]]\nname = 'big'\nfallback = ['small']\n";

async fn big_and_small() -> [Mock; 2] {
    let [big, small] = mocks().await;
    serve(&big, &[("big", 1)]);
    serve(&small, &[("small", 1)]);
    [big, small]
}

fn ask(proxy: &Proxy, stream: bool) -> RequestBuilder {
    let body = json!({"model": "big", "stream": stream, "temperature": 0});
    proxy.post("/v1/chat/completions").json(&body)
}

async fn wait_for_state(proxy: &Proxy, row: usize, state: &str) {
    eventually(state, async || proxy.column("state").await[row] == state).await;
}

#[tokio::test]
async fn a_model_that_has_never_been_up_is_listed_and_falls_back_until_it_is() {
    let [mut big, small] = big_and_small().await;
    big.kill().await;
    let proxy = Proxy::with_config(&(FALLBACK.to_owned() + &big.table() + &small.table())).await;
    assert_eq!(answering(ask(&proxy, true)).await, "small");
    assert_eq!(small.posts()[0].json()["model"], "small");
    assert!(fetch(proxy.get("/v1/models")).await.1.contains(r#""big""#));
    big.restart();
    proxy.wait_for_upstreams(2).await;
    assert_eq!(answering(ask(&proxy, false)).await, "big");
}

#[tokio::test]
async fn a_model_whose_first_probe_is_slow_is_waited_for() {
    let [big, small] = big_and_small().await;
    big.on("/health", async |_, reply| {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        reply.json(200, json!({})).await
    });
    let proxy = Proxy::with_config(&(FALLBACK.to_owned() + &big.table() + &small.table())).await;
    assert_eq!(answering(ask(&proxy, false)).await, "big");
}

#[tokio::test]
async fn a_failure_of_the_replica_falls_back_and_one_of_the_request_does_not() {
    let [big, small] = big_and_small().await;
    let proxy = Proxy::start(FALLBACK, &[&big, &small]).await;
    for status in [429, 503, 500] {
        big.set("/v1/chat/completions", status, "{}");
        assert_eq!(answering(ask(&proxy, true)).await, "small");
    }
    big.set("/v1/chat/completions", 400, "{}");
    assert_eq!(fetch(ask(&proxy, false)).await.0, 400);
    assert_eq!((big.posts().len(), small.posts().len()), (4, 3));
    proxy.wait_for_load(0).await;
}

#[tokio::test]
async fn a_full_queue_falls_back_as_does_a_waiting_request_but_never_a_stream_that_has_begun() {
    let [mut big, small] = big_and_small().await;
    big.hold();
    let queue = "[queue]\nmax_requests = 1\ntimeout = '3s'\n";
    let config = format!("{queue}{FALLBACK}{}max_in_flight = 1\n{}", big.table(), small.table());
    let proxy = Proxy::with_config(&config).await;
    proxy.wait_for_upstreams(2).await;
    let begun = ask(&proxy, true).send().await.unwrap();
    let waiting = tokio::spawn(answering(ask(&proxy, false)));
    proxy.wait_for_load(2).await;
    assert_eq!(answering(ask(&proxy, false)).await, "small");
    big.kill().await;
    assert_eq!(waiting.await.unwrap(), "small");
    assert_broken(&begun.text().await.unwrap());
    assert_eq!(small.posts().len(), 2);
}

#[tokio::test]
async fn while_both_are_down_a_request_waits_for_the_first_to_come_back() {
    for (returning, name) in ["big", "small"].into_iter().enumerate() {
        let mut fleet = big_and_small().await;
        let proxy = Proxy::start(FALLBACK, &fleet.each_ref()).await;
        fleet[0].kill().await;
        wait_for_state(&proxy, 0, "down").await;
        // The request may still be sent to the fallback, before a probe finds that down.
        fleet[1].kill().await;
        let waiting = tokio::spawn(answering(ask(&proxy, false)));
        proxy.wait_for_load(1).await;
        wait_for_state(&proxy, 1, "down").await;
        fleet[returning].restart();
        assert_eq!(waiting.await.unwrap(), name);
    }
}

#[tokio::test]
async fn a_fallback_that_fails_leaves_the_request_waiting_for_its_own_model() {
    let [mut big, small] = big_and_small().await;
    small.set("/v1/chat/completions", 500, "{}");
    let proxy = Proxy::start(FALLBACK, &[&big, &small]).await;
    big.kill().await;
    let waiting = tokio::spawn(answering(ask(&proxy, false)));
    eventually("the fallback is tried", async || small.posts().len() == 1).await;
    big.restart();
    assert_eq!(waiting.await.unwrap(), "big");
    assert_eq!(big.posts()[0].json()["model"], "big");
}
