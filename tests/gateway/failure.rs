//! Replicas that fail before the client has a byte.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::helpers::*;
use crate::support::{Mock, Proxy, eventually};

const CAUSE: &str = r#"{"error":{"message":"the real cause"}}"#;

fn fail_with(mock: &Mock, status: u16) {
    mock.on_post(move |_, reply| reply.send(status, "application/json", CAUSE));
}

fn heal(mock: &Mock) {
    mock.on_post(|request, reply| async move { reply.answer(&request, "Hi").await });
}

#[tokio::test]
async fn a_replica_that_fails_every_request_is_ejected_and_let_back_in() {
    let [bad, good] = mocks().await;
    fail_with(&bad, 500);
    let proxy = Proxy::start("", &[&bad, &good]).await;
    join_all((0..8).map(|_| chat_in_turn(&proxy, 40))).await;
    assert!(bad.posts().len() < 32, "{} attempts", bad.posts().len());

    heal(&bad);
    let failed = bad.posts().len();
    eventually("it serves again", async || {
        chat_in_turn(&proxy, 2).await;
        sleep(Duration::from_millis(100)).await;
        bad.posts().len() > failed + 2
    })
    .await;
    assert_eq!(proxy.column("state").await[0], "warming");
}

#[tokio::test]
async fn a_frozen_replica_loses_its_requests_and_a_slow_one_does_not() {
    let fleet = mocks().await;
    let [frozen, slow, without_metrics, spare] = &fleet;
    let gauges =
        |tokens| format!("vllm:num_requests_running 1\nvllm:generation_tokens_total {tokens}\n");
    frozen.set("/metrics", 200, gauges(7));
    let started = Instant::now();
    slow.on("/metrics", move |_, reply| async move {
        reply.send(200, "text/plain", &gauges(started.elapsed().as_millis())).await
    });
    fleet.iter().for_each(Mock::hold);
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    let answers = join_all((0..4).map(|_| tokio::spawn(fetch(proxy.chat(false)))));
    eventually("each holds one", async || fleet.iter().all(|mock| mock.in_flight() == 1)).await;
    spare.release();

    // A replica is found frozen after 20 s by default.
    sleep(Duration::from_secs(20)).await;
    eventually("its request moves", async || spare.posts().len() == 2).await;
    assert_eq!(proxy.column("state").await, ["ejected", "ready", "ready", "ready"]);
    assert_eq!([slow.in_flight(), without_metrics.in_flight()], [1, 1]);
    [slow, without_metrics].into_iter().for_each(Mock::release);
    assert!(answers.await.into_iter().all(|answer| answer.unwrap().0 == 200));
}

#[tokio::test]
async fn a_death_after_the_head_is_retried_unseen() {
    for start in [
        "text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n",
        "text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n8\r\ndata: {\"\r\n",
        "application/json\r\ncontent-length: 90\r\n\r\n{\"id\":",
    ] {
        let [dying, working] = mocks().await;
        answer_raw(&dying, format!("HTTP/1.1 200 OK\r\ncontent-type: {start}"));
        let proxy = proxy_preferring("", &dying, &working).await;
        let (status, stream) = fetch(proxy.chat(true)).await;
        assert_eq!((status, text_of(&stream), dying.posts().len()), (200, "Hi".into(), 1));
    }
}

#[tokio::test]
async fn an_aborted_answer_is_asked_for_again_and_never_relayed() {
    let [stopping, mut working] = mocks().await;
    stopping.set("/v1/chat/completions", 200, ENGINE_STOPPED[0].1);
    let proxy = proxy_preferring("[queue]\ntimeout = \"1s\"", &stopping, &working).await;
    let (status, body) = fetch(proxy.chat(false)).await;
    assert!(status == 200 && body.contains("Hi") && stopping.posts().len() == 1, "{body}");
    working.kill().await;
    assert!(matches!(refusal(proxy.chat(false)).await.0, 502 | 503));
}

#[tokio::test]
async fn every_request_moves_when_one_of_two_replicas_dies() {
    let [mut dying, living] = mocks().await;
    [&dying, &living].into_iter().for_each(Mock::hold);
    let proxy = Proxy::start("", &[&dying, &living]).await;
    let answers = join_all((0..240).map(|_| tokio::spawn(fetch(proxy.chat(false)))));
    eventually("all are placed", async || dying.in_flight() + living.in_flight() == 240).await;
    dying.kill().await;
    eventually("all have moved", async || living.in_flight() == 240).await;
    living.release();
    assert!(answers.await.into_iter().all(|answer| answer.unwrap().0 == 200));
    proxy.wait_for_load(0).await;
}

#[tokio::test]
async fn a_400_gets_one_attempt_and_ejects_nobody() {
    let fleet = mocks::<2>().await;
    fleet.iter().for_each(|mock| fail_with(mock, 400));
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    for _ in 0..100 {
        assert_eq!(fetch(proxy.chat(true)).await, (400, CAUSE.into()));
    }
    assert_eq!(posts(&fleet), 100);
    assert_eq!(proxy.column("state").await, ["ready", "ready"]);
}

#[tokio::test]
async fn a_400_does_not_clear_a_failure_streak() {
    let [bad, good] = mocks().await;
    let toggle = Arc::new(AtomicBool::new(false));
    bad.on_post(move |_, reply| {
        reply.json(if toggle.fetch_not(SeqCst) { 400 } else { 500 }, json!({}))
    });
    let proxy = Proxy::start("", &[&bad, &good]).await;
    // The first ejection lasts only a second, so the state is read after each request.
    for _ in 0..40 {
        fetch(proxy.chat(false)).await;
        if proxy.column("state").await[0] == "ejected" {
            return;
        }
    }
    panic!("the replica was not ejected");
}

#[tokio::test]
async fn a_busy_replica_is_passed_over_and_soon_used_again() {
    for status in [429, 503] {
        let [busy, other] = mocks().await;
        fail_with(&busy, status);
        let proxy = Proxy::start("", &[&busy, &other]).await;
        for _ in 0..10 {
            chat_in_turn(&proxy, 10).await;
            assert!(["busy", "ready"].contains(&proxy.column("state").await[0].as_str().unwrap()));
        }
        heal(&busy);
        let refused = busy.posts().len();
        eventually("it serves again", async || {
            chat_in_turn(&proxy, 2).await;
            busy.posts().len() > refused
        })
        .await;
        assert_eq!(proxy.column("state").await[0], "ready");
    }
}

#[tokio::test]
async fn stalled_probes_do_not_empty_the_pool() {
    let fleet = mocks::<2>().await;
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    for mock in &fleet {
        ["/health", "/load", "/metrics", "/v1/models"]
            .into_iter()
            .for_each(|path| hang(mock, path));
    }
    for _ in 0..50 {
        chat_in_turn(&proxy, 1).await;
        assert_eq!(fetch(proxy.get("/ready")).await.0, 200);
        sleep(Duration::from_millis(200)).await;
    }
}

#[tokio::test]
async fn a_connection_that_the_replica_closes_as_idle_costs_nothing() {
    let mock = Mock::start().await;
    // The replica closes its pooled connection as every second request arrives.
    let toggle = Arc::new(AtomicBool::new(false));
    mock.on_post(move |request, reply| {
        let closes = toggle.fetch_not(SeqCst);
        async move { if closes { None } else { reply.answer(&request, "Hi").await } }
    });
    let proxy = Proxy::start("", &[&mock]).await;
    chat_in_turn(&proxy, 20).await;
    assert_eq!(proxy.column("state").await, ["ready"]);
}

#[tokio::test]
async fn connections_are_reused_but_not_after_five_idle_seconds() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    chat_in_turn(&proxy, 1).await;
    assert_whole(open_streams(&proxy, 1).await).await;
    chat_in_turn(&proxy, 1).await;
    sleep(Duration::from_secs(5)).await;
    chat_in_turn(&proxy, 1).await;
    let peers: Vec<_> = mock.posts().iter().map(|request| request.peer).collect();
    assert!(peers[0] == peers[1] && peers[1] == peers[2] && peers[2] != peers[3], "{peers:?}");
}

#[tokio::test]
async fn when_every_replica_fails_the_real_cause_comes_back_after_few_attempts() {
    let fleet = mocks::<5>().await;
    fleet.iter().for_each(|mock| fail_with(mock, 500));
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    for request in 0..100 {
        assert_eq!(fetch(proxy.chat(false)).await, (500, CAUSE.into()));
        if request == 0 {
            assert_eq!(fleet.iter().filter(|mock| mock.posts().len() == 1).count(), 3);
        }
    }
    assert!(posts(&fleet) < 170, "{} attempts", posts(&fleet));
}

#[tokio::test]
async fn a_request_that_kills_replicas_is_refused_after_the_second() {
    let said = ENGINE_STOPPED.map(Some).into_iter().chain([None]);
    for (final_events, streamed) in said.flat_map(|words| [(words, false), (words, true)]) {
        let fleet = mocks::<4>().await;
        for mock in &fleet {
            mock.on_post(move |_, mut reply| async move {
                let (status, body) = final_events?;
                if !streamed {
                    return reply.send(status, "application/json", body).await;
                }
                reply.start_events().await;
                reply.event(body).await;
                reply.end_chunks().await
            });
        }
        let proxy = Proxy::start("", &fleet.each_ref()).await;
        let response = proxy.chat(streamed).send().await.unwrap();
        assert_eq!(response.status(), 502);
        assert_eq!(response.headers()["x-should-retry"], "false");
        assert_eq!(posts(&fleet), 2);
    }
}
