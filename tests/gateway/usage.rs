//! Usage reaches the metrics wherever an answer puts it.

use serde_json::json;

use crate::engine_samples::*;
use crate::helpers::*;
use crate::support::{Mock, Proxy, eventually};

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
