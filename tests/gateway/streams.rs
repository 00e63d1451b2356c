//! Event streams and long waits.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::engine_samples::*;
use crate::helpers::*;
use crate::support::wire::chat_chunk;
use crate::support::{Mock, Proxy, eventually};

#[tokio::test]
async fn each_event_arrives_before_the_next_is_sent() {
    let mock = Mock::start().await;
    let received = Arc::new(Semaphore::new(0));
    let waiting = received.clone();
    mock.on_post(move |_, mut reply| {
        let received = waiting.clone();
        async move {
            reply.start_events().await;
            for number in 0..50 {
                reply.chunk("data: {\"n\"").await;
                reply.chunk(&format!(":{number}}}\r\n\r\n")).await;
                received.acquire().await.unwrap().forget();
            }
            reply.end_chunks().await
        }
    });
    let proxy = Proxy::start("", &[&mock]).await;
    let mut stream = proxy.chat(true).send().await.unwrap();
    assert_eq!(stream.headers()["x-accel-buffering"], "no");
    for number in 0..50 {
        assert_eq!(
            stream.chunk().await.unwrap().unwrap(),
            format!("data: {{\"n\":{number}}}\r\n\r\n")
        );
        received.add_permits(1);
    }
    assert_eq!(stream.chunk().await.unwrap(), None);
}

#[tokio::test]
async fn only_silence_between_events_runs_down_the_idle_timeout() {
    let mock = Mock::start().await;
    mock.on_post(|request, mut reply| async move {
        if request.json()["stream"] != true {
            sleep(Duration::from_secs(5)).await;
            return reply.answer(&request, "Hi").await;
        }
        reply.start_events().await;
        reply.event(chat_chunk(json!({"role": "assistant"}), None)).await;
        sleep(Duration::from_secs(2)).await;
        for _ in 0..200 {
            reply.token("a").await;
            sleep(Duration::from_millis(50)).await;
        }
        reply.finish_chat().await
    });
    let proxy = Proxy::start("[timeouts]\nidle = \"1s\"", &[&mock]).await;
    let (stream, whole) = tokio::join!(fetch(proxy.chat(true)), fetch(proxy.chat(false)));
    assert_eq!((text_of(&stream.1), whole.0), ("a".repeat(200), 200));
    assert_eq!(mock.posts().len(), 2);
}

#[tokio::test]
async fn a_silent_replica_runs_into_each_timeout() {
    let mock = Mock::start().await;
    mock.hold();
    let timeouts = "[timeouts]\nidle = \"200ms\"\nresponse = \"200ms\"\nfirst_byte = \"2s\"";
    let proxy = Proxy::start(timeouts, &[&mock]).await;
    assert_eq!(refusal(proxy.chat(false)).await, (504, "upstream_timeout".into()));
    assert_broken(&fetch(proxy.chat(true)).await.1);
    mock.on_post(|_, mut reply| async move {
        reply.start_events().await;
        std::future::pending().await
    });
    assert_eq!(refusal(proxy.chat(true)).await, (504, "upstream_timeout".into()));
    proxy.wait_for_load(0).await;
}

#[tokio::test]
async fn an_error_event_is_relayed_and_recorded_as_a_failure() {
    const ERROR: &str = r#"{"error":{"message":"out of memory","code":500}}"#;
    let fleet = mocks::<2>().await;
    for mock in &fleet {
        mock.on_post(|_, mut reply| async move {
            reply.start_events().await;
            reply.token("Hi").await;
            reply.event(ERROR).await;
            reply.event("[DONE]").await;
            reply.end_chunks().await
        });
    }
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    let (_, stream) = fetch(proxy.chat(true)).await;
    assert!(stream.ends_with(&format!("data: {ERROR}\n\ndata: [DONE]\n\n")), "{stream}");
    assert_eq!(posts(&fleet), 1);
    eventually("it is recorded", async || recorded(&proxy, "failed").await == 1).await;
}

#[tokio::test]
async fn a_cut_stream_never_looks_whole() {
    let token = format!("data: {}\n\n", chat_chunk(json!({"content": "Hi"}), None));
    let created = &*typed_events(&[RESPONSE_CREATED, RESPONSE_DELTA]);
    let started = &*typed_events(&[MESSAGE_START, MESSAGE_DELTA]);
    for (path, sent) in
        [("/v1/chat/completions", &*token), ("/v1/responses", created), ("/v1/messages", started)]
    {
        let chunk = |text: &str| {
            format!("transfer-encoding: chunked\r\n\r\n{:x}\r\n{text}\r\n", text.len())
        };
        let mid_event = format!("{sent}data: {{\"cho");
        // The streams are cut inside an event, ended properly but early, or ended only by a close.
        for rest in [chunk(&mid_event), chunk(sent) + "0\r\n\r\n", format!("\r\n{mid_event}")] {
            let mock = Mock::start().await;
            answer_raw(
                &mock,
                format!("HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n{rest}"),
            );
            let proxy = Proxy::start("", &[&mock]).await;
            let (_, stream) = fetch(proxy.post(path).json(&json!({"stream": true}))).await;
            assert_broken(&stream);
            assert!(stream.starts_with(sent), "{stream}");
            assert_eq!(stream.contains("event: error\n"), path != "/v1/chat/completions");
        }
    }
}

#[tokio::test]
async fn a_stream_that_leaves_out_a_choice_is_broken() {
    let mock = Mock::start().await;
    let first = r#"{"choices":[{"index":0,"text":"a","finish_reason":"stop"}]}"#;
    let proxy = Proxy::start("", &[&mock]).await;
    for ending in ["data: [DONE]\n\n", ""] {
        answer_events(&mock, typed_events(&[first]) + ending, true);
        let request =
            proxy.post("/v1/completions").json(&json!({"prompt": ["a", "b"], "stream": true}));
        assert_broken(&fetch(request).await.1);
    }
}

#[tokio::test]
async fn token_ids_alone_are_output() {
    let mock = Mock::start().await;
    mock.on_post(|_, mut reply| async move {
        reply.start_events().await;
        reply.event(r#"{"choices":[{"index":0,"token_ids":[7]}]}"#).await;
        std::future::pending().await
    });
    let proxy = Proxy::start("", &[&mock]).await;
    let mut stream = proxy.post("/inference/v1/generate").body("{}").send().await.unwrap();
    assert!(stream.chunk().await.unwrap().unwrap().ends_with(b"[7]}]}\n\n"));
}

#[tokio::test]
async fn audio_is_passed_on_as_it_comes_and_a_cut_shows() {
    let mut mock = Mock::start().await;
    mock.on_post(|_, mut reply| async move {
        reply
            .raw("HTTP/1.1 200 OK\r\ncontent-type: audio/wav\r\ntransfer-encoding: chunked\r\n\r\n")
            .await;
        reply.chunk("RIFF").await;
        std::future::pending().await
    });
    let proxy = Proxy::start("", &[&mock]).await;
    let mut audio = proxy.post("/v1/audio/speech").body("{}").send().await.unwrap();
    assert_eq!(audio.chunk().await.unwrap().unwrap(), "RIFF");
    mock.kill().await;
    assert!(audio.chunk().await.is_err());
}
