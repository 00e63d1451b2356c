//! The proxy's side of resuming, against mocks that write resume points.

use std::sync::atomic::Ordering::SeqCst;

use reqwest::RequestBuilder;
use serde_json::json;

use crate::helpers::*;
use crate::resuming_mock::*;
use crate::support::{Mock, Proxy, eventually};

/// With `store`, the proxy would add an id.
const BODY: &str =
    r#"{"stream":true,"store":false,"odd":{"b":1.0,"a":123456789012345678901234567890}}"#;

fn cut(proxy: &Proxy, path: &str, lifetimes: &str) -> RequestBuilder {
    proxy.post(path).header("x-lifetimes", lifetimes).body(BODY)
}

#[tokio::test]
async fn a_stream_is_the_same_to_the_byte_wherever_it_is_cut() {
    for path in [CHAT, "/v1/responses", "/v1/messages"] {
        let fleet = replicas::<3>().await;
        let attempts = die_as_asked(&fleet);
        let proxy = Proxy::start("", &fleet.each_ref()).await;
        let whole = groups(path).concat();
        let length = whole.matches("\n\n").count() + groups(path).len();
        let twice = ["4,2", "5,1", "4,0"].map(str::to_owned);
        for lifetimes in (0..=length).map(|events| events.to_string()).chain(twice) {
            attempts.store(0, SeqCst);
            let (_, stream) = fetch(cut(&proxy, path, &lifetimes)).await;
            assert_eq!(stream, whole, "{path} cut at {lifetimes}");
        }
        for request in fleet.iter().flat_map(Mock::posts) {
            let body = split_state(&request).map_or(&request.body[..], |(_, body)| body);
            let added =
                if path == CHAT { r#","stream_options":{"include_usage":true}"# } else { "" };
            assert_eq!(body, format!("{}{added}}}", &BODY[..BODY.len() - 1]).as_bytes());
        }
        proxy.wait_for_load(0).await;
    }
}

#[tokio::test]
async fn a_client_can_neither_see_nor_forge_the_state() {
    let fleet = replicas::<1>().await;
    die_as_asked(&fleet);
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    let forged = |body: &'static str| {
        proxy
            .post(CHAT)
            .header("x-plimsoll-resume", "7")
            .header("X-Plimsoll-Resumable", "2")
            .body(body)
    };
    let response = forged(BODY).send().await.unwrap();
    assert!(!response.headers().contains_key("x-plimsoll-resumable"));
    assert_eq!(response.text().await.unwrap(), groups(CHAT).concat());
    fleet[0].on_post(|_, reply| refuse(reply, 400, "No."));
    let response = forged("g first{}").send().await.unwrap();
    assert!(!response.headers().contains_key("x-plimsoll-resumable"));

    let seen = fleet[0].posts();
    let headers =
        |at: usize| ["x-plimsoll-resumable", "x-plimsoll-resume"].map(|it| seen[at].header(it));
    assert_eq!([headers(0), headers(1)], [[Some("1"), None], [None, None]]);
}

#[tokio::test]
async fn points_are_asked_only_of_engines_that_may_write_them() {
    for (settings, engine, path, is_asked) in [
        ("", "someone", CHAT, true),
        ("", "sglang", CHAT, false),
        ("", "plimsoll", "/v1/embeddings", false),
        ("continue_streams = false", "plimsoll", CHAT, false),
    ] {
        let mock = Mock::start().await;
        name_engine(&mock, engine);
        let proxy = Proxy::start(settings, &[&mock]).await;
        // With no echo, events are not held for points.
        assert_eq!(text_of(&fetch(cut(&proxy, path, "")).await.1), "Hi");
        assert_eq!(mock.posts()[0].header("x-plimsoll-resumable").is_some(), is_asked, "{engine}");
    }
}

#[tokio::test]
async fn replicas_that_do_not_fit_are_passed_over_and_not_blamed() {
    let fleet = replicas::<5>().await;
    let [first, unfit, older, foreign, fit] = &fleet;
    die_as_asked(&fleet[..1]);
    unfit.on_post(|_, reply| refuse(reply, 409, "Another tokenizer."));
    older.set(CHAT, 500, json!({"error": "Not JSON."}));
    name_engine(foreign, "sglang");
    fit.on_post(finish);
    let loads = [0, 5, 5, 5, 20];
    fleet.iter().zip(loads).for_each(|(mock, load)| mock.set_other_load(load));
    let proxy = Proxy::start("max_attempts = 2", &fleet.each_ref()).await;
    for (row, load) in loads.into_iter().enumerate() {
        proxy.wait_for_report(row, load as u64).await;
    }
    assert_eq!(fetch(cut(&proxy, CHAT, "3")).await.1, groups(CHAT).concat());
    assert_eq!([first, unfit, older, foreign, fit].map(|mock| mock.posts().len()), [1, 1, 1, 0, 1]);
    assert_eq!(proxy.column("failures").await[1..], [0, 0, 0, 0]);
    eventually("one continuation is counted", async || {
        proxy.admin_text("/metrics").await.contains("plimsoll_continuations_total 1\n")
    })
    .await;
}

#[tokio::test]
async fn the_error_gives_the_reason_of_a_replica_that_does_not_fit() {
    let fleet = replicas::<2>().await;
    die_as_asked(&fleet);
    fleet[1].on_post(|_, reply| refuse(reply, 409, "Another tokenizer."));
    let proxy = proxy_preferring("[queue]\ntimeout = \"200ms\"", &fleet[0], &fleet[1]).await;
    let (_, stream) = fetch(cut(&proxy, CHAT, "3,0,0,0,0")).await;
    assert_broken(&stream);
    assert!(text_of(&stream) == "One" && stream.contains("Another tokenizer."), "{stream}");
}

#[tokio::test]
async fn an_error_that_blames_the_request_ends_the_stream() {
    let error = "data: {\"error\":{\"message\":\"Bad grammar.\",\"code\":400}}\n\n";
    let [first, next] = replicas().await;
    let texts = hold_after_first_group(&first);
    let proxy = proxy_preferring("", &first, &next).await;
    let stream = proxy.chat(true).send().await.unwrap();
    texts.send(format!("{error}{EMPTY_POINT}")).unwrap();
    texts.send(String::new()).unwrap();
    assert_eq!(stream.text().await.unwrap(), groups(CHAT)[0].clone() + error);
    assert!(next.posts().is_empty());
}

#[tokio::test]
async fn a_state_that_does_not_fit_in_memory_is_dropped_and_the_stream_goes_on() {
    let [first, next] = replicas().await;
    let texts = hold_after_first_group(&first);
    let settings = "[limits]\nmax_body_bytes = 1000000\nmax_buffered_bytes = 1000000";
    let proxy = proxy_preferring(settings, &first, &next).await;
    let stream = proxy.chat(true).send().await.unwrap();
    texts.send(format!(":r {} \n\n", "g".repeat(1 << 20))).unwrap();
    texts.send(with_point(&groups(CHAT)[1])).unwrap();
    texts.send(String::new()).unwrap();
    let stream = stream.text().await.unwrap();
    assert_eq!(text_of(&stream), "One two three");
    assert!(stream.contains("max_buffered_bytes") && next.posts().is_empty(), "{stream}");
}

#[tokio::test]
async fn a_stored_response_is_held_by_the_replica_that_finished_it() {
    let fleet = replicas::<2>().await;
    let attempts = die_as_asked(&fleet);
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    let body = json!({"stream": true, "previous_response_id": "resp_1"});
    let follow_up =
        |lifetimes| proxy.post("/v1/responses").header("x-lifetimes", lifetimes).json(&body);
    let holder = async |request: RequestBuilder| {
        attempts.store(0, SeqCst);
        let response = request.send().await.unwrap();
        let first = response.headers()["x-plimsoll-upstream"].clone();
        assert_eq!(response.text().await.unwrap(), groups("/v1/responses").concat());
        first
    };
    let first = holder(proxy.post("/v1/responses").json(&json!({"stream": true}))).await;
    assert_eq!(holder(follow_up("3")).await, first);
    assert_ne!(holder(follow_up("")).await, first);
}

#[tokio::test]
async fn a_continuation_waits_for_room() {
    let [busy] = replicas().await;
    let refusals = std::sync::atomic::AtomicUsize::new(0);
    busy.on_post(move |request, reply| {
        let has_room = refusals.fetch_add(1, SeqCst) >= 3;
        async move {
            if has_room { finish(request, reply).await } else { refuse(reply, 429, "Full.").await }
        }
    });
    let [mut first] = replicas().await;
    hold_after_first_group(&first);
    let proxy = proxy_preferring("", &first, &busy).await;
    let stream = proxy.chat(true).send().await.unwrap();
    first.kill().await;
    assert_eq!(stream.text().await.unwrap(), groups(CHAT).concat());
}

#[tokio::test]
async fn a_continuation_waits_for_the_only_replica_to_restart() {
    let [mut only] = replicas().await;
    hold_after_first_group(&only);
    let proxy = Proxy::start("", &[&only]).await;
    let stream = proxy.chat(true).send().await.unwrap();
    only.kill().await;
    eventually("it is down", async || proxy.column("state").await == ["down"]).await;
    only.on_post(finish);
    only.restart();
    assert_eq!(stream.text().await.unwrap(), groups(CHAT).concat());
}
