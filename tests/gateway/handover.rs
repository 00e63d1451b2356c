//! Moves as the pipeline makes them: when it lets go of the old replica, and when it does not.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;
use tokio::sync::broadcast;

use crate::helpers::*;
use crate::resuming_mock::*;
use crate::support::{Mock, Proxy, eventually};

const DRAINING: &str = ":draining\n\n";

async fn empty_first(proxy: &Proxy) {
    let body = json!({"upstream": proxy.column("name").await[0], "move": true});
    let request = proxy.client.post(format!("{}/drain", proxy.admin_url)).json(&body);
    assert_eq!(fetch(request).await.0, 200);
}

fn write_the_rest(old: &broadcast::Sender<String>) {
    old.send(groups(CHAT)[1..].iter().map(|group| with_point(group)).collect()).unwrap();
    old.send(String::new()).unwrap();
}

#[tokio::test]
async fn a_draining_replica_is_let_go_at_the_next_ones_head() {
    let [old, new] = replicas().await;
    let texts = hold_after_first_group(&old);
    let prefilled = broadcast::Sender::new(1);
    let prefill = prefilled.clone();
    new.on_post(move |request, mut reply| {
        let mut prefill = prefill.subscribe();
        async move {
            start_events(&mut reply).await;
            prefill.recv().await.ok()?;
            reply.chunk(&rest(&request)).await;
            reply.end_chunks().await
        }
    });
    let proxy = proxy_preferring("max_attempts = 1", &old, &new).await;
    let stream = proxy.chat(true).send().await.unwrap();
    // The group that lacks its point is the next replica's to write.
    texts.send(format!("{DRAINING}{}", groups(CHAT)[1])).unwrap();
    eventually("the old replica is empty", async || old.in_flight() == 0).await;
    prefilled.send(()).unwrap();
    assert_eq!(stream.text().await.unwrap(), groups(CHAT).concat());
    assert_eq!(proxy.column("failures").await, [0, 0]);
}

#[tokio::test]
async fn a_move_that_fails_leaves_the_stream_where_it_is() {
    let failures: [fn(&Mock); 5] = [
        |new| new.on_post(|_, reply| refuse(reply, 409, "Another tokenizer.")),
        |new| new.on_post(|_, reply| refuse(reply, 500, "Oh.")),
        |new| new.set(CHAT, 400, json!({"error": "Not JSON."})),
        |new| answer_raw(new, String::new()),
        |new| hang(new, CHAT),
    ];
    for fail in failures {
        let [old, new] = replicas().await;
        let texts = hold_after_first_group(&old);
        fail(&new);
        let proxy = proxy_preferring("", &old, &new).await;
        let stream = proxy.chat(true).send().await.unwrap();
        texts.send(DRAINING.into()).unwrap();
        eventually("the move is tried", async || !new.posts().is_empty()).await;
        write_the_rest(&texts);
        assert_eq!(stream.text().await.unwrap(), groups(CHAT).concat());
        proxy.wait_for_load(0).await;
        assert_eq!(proxy.column("failures").await, [0, 0]);
    }
}

#[tokio::test]
async fn a_move_is_tried_again_until_there_is_room() {
    let [old, new] = replicas().await;
    hold_after_first_group(&old);
    let refusals = AtomicUsize::new(0);
    new.on_post(move |request, reply| {
        let has_room = refusals.fetch_add(1, SeqCst) >= 2;
        async move {
            if has_room { finish(request, reply).await } else { refuse(reply, 429, "Full.").await }
        }
    });
    let proxy = proxy_preferring("", &old, &new).await;
    let stream = proxy.chat(true).send().await.unwrap();
    empty_first(&proxy).await;
    assert_eq!(stream.text().await.unwrap(), groups(CHAT).concat());
}

#[tokio::test]
async fn a_replay_takes_over_only_once_it_has_caught_up() {
    for (start, text, in_flight) in [("Hi there", "Hi there", [0, 0]), ("Ho", "Hi", [1, 0])] {
        let [old, new] = mocks().await;
        [&old, &new].into_iter().for_each(|mock| name_engine(mock, "sglang"));
        old.hold();
        new.on_post(move |request, reply| async move { reply.answer(&request, start).await });
        let proxy = proxy_preferring("", &old, &new).await;
        let greedy = json!({"stream": true, "temperature": 0});
        let stream = proxy.post(CHAT).json(&greedy).send().await.unwrap();
        empty_first(&proxy).await;
        eventually("the move is tried", async || new.posts().len() == 1).await;
        eventually("it is over", async || proxy.column("in_flight").await == in_flight).await;
        old.release();
        let stream = stream.text().await.unwrap();
        assert!(text_of(&stream) == text && stream.ends_with("[DONE]\n\n"), "{stream}");
    }
}

#[tokio::test]
async fn a_stream_with_nowhere_to_go_finishes() {
    let [only] = replicas().await;
    let texts = hold_after_first_group(&only);
    let proxy = Proxy::start("", &[&only]).await;
    let stream = proxy.chat(true).send().await.unwrap();
    texts.send(DRAINING.into()).unwrap();
    eventually("the proxy knows", async || proxy.column("state").await != ["ready"]).await;
    write_the_rest(&texts);
    assert_eq!(stream.text().await.unwrap(), groups(CHAT).concat());
}

#[tokio::test]
async fn a_client_that_is_not_reading_does_not_hold_the_move_up() {
    let [old, new] = replicas().await;
    let texts = hold_after_first_group(&old);
    new.on_post(finish);
    let proxy = proxy_preferring("", &old, &new).await;
    let mut stream = proxy.chat(true).send().await.unwrap();
    // More than the sockets hold.
    let large = groups(CHAT)[3].replace(" four", &"x".repeat(24 << 20));
    texts.send(with_point(&large)).unwrap();
    let mut seen = Vec::new();
    while seen.len() < 4096 {
        seen.extend_from_slice(&stream.chunk().await.unwrap().unwrap());
    }
    empty_first(&proxy).await;
    eventually("the old replica is empty", async || old.in_flight() == 0).await;
    seen.extend_from_slice(&stream.bytes().await.unwrap());
    let whole = [&groups(CHAT)[..1], &[large], &groups(CHAT)[2..]].concat().concat();
    assert!(seen == whole.as_bytes());
}

#[tokio::test]
async fn a_request_that_has_had_nothing_is_sent_again_unless_it_is_refused() {
    for streamed in [false, true] {
        let [old, new] = mocks().await;
        hang(&old, CHAT);
        new.hold();
        let proxy = proxy_preferring("", &old, &new).await;
        let answer = tokio::spawn(fetch(proxy.chat(streamed)));
        eventually("it has arrived", async || old.in_flight() == 1).await;
        empty_first(&proxy).await;
        eventually("the old replica is empty", async || old.in_flight() == 0).await;
        new.release();
        assert!(answer.await.unwrap().1.contains("Hi"));
    }
    let [old, new] = mocks().await;
    old.hold();
    new.set(CHAT, 400, json!({"error": {"message": "The prompt is too long."}}));
    let proxy = proxy_preferring("", &old, &new).await;
    let answer = tokio::spawn(fetch(proxy.chat(false)));
    eventually("it has arrived", async || old.in_flight() == 1).await;
    empty_first(&proxy).await;
    eventually("the move is tried", async || new.posts().len() == 1).await;
    eventually("it is given up", async || proxy.column("in_flight").await == [1, 0]).await;
    old.release();
    assert_eq!(answer.await.unwrap().0, 200);
}

#[tokio::test]
async fn a_request_whose_tools_the_server_runs_is_not_sent_again() {
    let [old, new] = mocks().await;
    old.hold();
    let proxy = proxy_preferring("", &old, &new).await;
    let ask = |body| tokio::spawn(fetch(proxy.post(CHAT).json(&body)));
    let answers = [ask(json!({"tools": [{"type": "mcp"}]})), ask(json!({}))];
    eventually("they have arrived", async || old.in_flight() == 2).await;
    empty_first(&proxy).await;
    eventually("the other has moved", async || proxy.column("in_flight").await == [1, 0]).await;
    old.release();
    for answer in answers {
        assert_eq!(answer.await.unwrap().0, 200);
    }
    assert_eq!(new.posts().len(), 1);
}
