//! Usage is counted wherever an answer puts it, once, and estimated where an answer has none.

use serde_json::json;

use crate::engine_samples::*;
use crate::helpers::*;
use crate::support::wire::chat_chunk;
use crate::support::{Charge, Mock, Proxy, eventually};

async fn assert_counted(mock: &Mock, path: &str, prompt: u64, output: u64) {
    let proxy = Proxy::start("", &[mock]).await;
    assert_eq!(fetch(proxy.post(path).json(&json!({"model": "mock"}))).await.0, 200);
    eventually(&format!("{path} is counted"), async || {
        let metrics = proxy.admin_text("/metrics").await;
        metrics.contains(&format!("plimsoll_prompt_tokens_total{{model=\"mock\"}} {prompt}\n"))
            && metrics.contains(&format!("plimsoll_output_tokens_total {output}\n"))
    })
    .await;
}

#[tokio::test]
async fn usage_is_found_at_either_end_of_an_answer_of_any_size() {
    let mock = Mock::start().await;
    for size in [10_000, 9 << 20] {
        let (usage, results) = (json!({"total_tokens": 17}), json!(["x".repeat(size)]));
        for body in [
            json!({"usage": usage, "results": results}),
            json!({"results": results, "usage": usage}),
        ] {
            mock.set("/rerank", 200, body);
            assert_counted(&mock, "/rerank", 17, 0).await;
        }
    }
}

#[tokio::test]
async fn a_streamed_messages_usage_is_put_together() {
    let start = r#"{"type":"message_start","message":{"usage":{"input_tokens":6,"cache_read_input_tokens":30}}}"#;
    let end = r#"{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":2}}"#;
    let mock = Mock::start().await;
    for [start, end] in [[MESSAGE_START, MESSAGE_END], [start, end]] {
        answer_events(&mock, typed_events(&[start, MESSAGE_DELTA, end, MESSAGE_STOP]), true);
        assert_counted(&mock, "/v1/messages", 36, 2).await;
    }
}

#[tokio::test]
async fn usage_is_found_amid_a_long_answer_and_after_lines_of_json() {
    let mock = Mock::start().await;
    mock.set("/v1/models", 200, json!({"data": [{"id": "mock"}]}));
    let proxy = Proxy::start("", &[&mock]).await;
    let (long, usage) = ("x".repeat(9 << 20), json!({"prompt_tokens": 7, "completion_tokens": 3}));
    mock.set("/v1/completions", 200, json!({"choices": [long], "usage": usage, "rest": long}));
    mock.on("/api/chat", async |_, mut reply| {
        let head = "content-type: application/x-ndjson\r\ntransfer-encoding: chunked";
        reply.raw(format!("HTTP/1.1 200 OK\r\n{head}\r\n\r\n")).await;
        reply.chunk("{\"done\":false}\n").await;
        reply.chunk("{\"done\":true,\"prompt_eval_count\":7,\"eval_count\":3}\n").await;
        reply.end_chunks().await
    });
    for path in ["/v1/completions", "/api/chat"] {
        let request = fetch(proxy.post(path).json(&json!({"model": "mock"})));
        assert_eq!(proxy.charge_for(request).await.1, Charge::exact(7, 0, 3), "{path}");
    }
}

#[tokio::test]
async fn a_retry_is_charged_once_and_an_error_not_at_all() {
    let [first, second] = mocks().await;
    let proxy = proxy_preferring("", &first, &second).await;
    answer_events(&first, typed_events(&[MESSAGE_START]), false);
    let events = typed_events(&[MESSAGE_START, MESSAGE_DELTA, MESSAGE_END, MESSAGE_STOP]);
    answer_events(&second, events, true);
    let message = || fetch(proxy.post("/v1/messages").json(&json!({"stream": true})));
    let charge = proxy.charge_for(message()).await.1;
    assert_eq!((charge.prompt, charge.output, first.posts().len()), (36, 2, 1));

    let error = r#"{"error":{"type":"invalid_request_error","code":400}}"#;
    for mock in [&first, &second] {
        answer_events(mock, format!("data: {error}\n\n"), true);
        mock.set("/v1/messages", 400, error);
    }
    assert_eq!(proxy.charge_for(message()).await.1, Charge::default());
    assert_eq!(proxy.charge_for(fetch(proxy.chat(true))).await.1, Charge::default());
}

#[tokio::test]
async fn reading_a_stored_response_is_not_charged_again() {
    let mock = Mock::start().await;
    mock.set("/v1/models", 200, json!({"data": [{"id": "mock"}]}));
    let response = json!({"id": "resp_1", "usage": {"input_tokens": 7, "output_tokens": 3}});
    for path in ["/v1/responses", "/v1/responses/resp_1"] {
        mock.set(path, 200, &response);
    }
    let proxy = Proxy::start("", &[&mock]).await;
    let create = || fetch(proxy.post("/v1/responses").json(&json!({"input": "Hi"})));
    assert_eq!(proxy.charge_for(create()).await.1, Charge::exact(7, 0, 3));
    let read_and_create = async {
        assert_eq!(fetch(proxy.get("/v1/responses/resp_1")).await.0, 200);
        create().await
    };
    assert_eq!(proxy.charge_for(read_and_create).await.1, Charge::exact(7, 0, 3));
}

#[tokio::test]
async fn a_stream_that_breaks_is_estimated_from_its_text() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    // Common tokenizers make 11 tokens of this.
    let sentence = "The harbour was quiet when the first ships came in. ";
    let event = chat_chunk(json!({"content": sentence}), None);
    answer_events(&mock, format!("data: {event}\n\n").repeat(20), false);
    let messages = json!([{"role": "user", "content": sentence.repeat(100)}]);
    let body = json!({"messages": messages, "stream": true});
    let ((_, stream), charge) =
        proxy.charge_for(fetch(proxy.post("/v1/chat/completions").json(&body))).await;
    assert_broken(&stream);
    let is_close = charge.prompt.abs_diff(1100) < 330 && charge.output.abs_diff(220) < 22;
    assert!(is_close && charge.is_estimate, "{charge:?}");
}

#[tokio::test]
async fn an_abandoned_request_is_charged_its_prompt_and_the_output_that_its_time_allows() {
    let mock = Mock::start().await;
    let proxy = Proxy::with_config(&(mock.table() + "max_in_flight = 1")).await;
    let usage = json!({"prompt_tokens": 3, "completion_tokens": 1_000_000_000});
    mock.set("/v1/completions", 200, json!({"choices": [], "usage": usage}));
    let body = json!({"prompt": Vec::from_iter(0..1000), "max_tokens": 40, "n": 2});
    let request = || proxy.post("/v1/completions").json(&body).send();
    proxy.charge_for(request()).await.0.unwrap();

    hang(&mock, "/v1/completions");
    let running = tokio::spawn(request());
    eventually("it runs", async || mock.in_flight() == 1).await;
    let queued = tokio::spawn(request());
    proxy.wait_for_load(2).await;
    assert_eq!(proxy.charge_for(async { queued.abort() }).await.1, Charge::default());
    let charge = proxy.charge_for(async { running.abort() }).await.1;
    assert!(charge.prompt.abs_diff(1000) < 20 && charge.output == 80, "{charge:?}");
}
