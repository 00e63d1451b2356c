//! `priority` in the body and in the proxy's header.

use plimsoll_protocol::header;
use serde_json::json;

use crate::replica::{ENDLESS, TestReplica, answer, completion, refusal};

/// The one place in the batch is taken for good, so a request is answered only if it preempts.
#[tokio::test]
async fn a_higher_priority_preempts_in_every_api() {
    let replica = crate::resume::start(&["--max-running", "1"]).await;
    let _stream = replica.open_endless_stream().await;
    let messages = json!([{"role": "user", "content": "a"}]);
    for (path, mut body) in [
        ("/v1/completions", json!({"prompt": [1], "max_tokens": 2})),
        ("/v1/chat/completions", json!({"messages": messages, "max_tokens": 2})),
        ("/v1/messages", json!({"messages": messages, "max_tokens": 2})),
        ("/v1/responses", json!({"input": "a", "max_output_tokens": 16})),
    ] {
        body["priority"] = json!(-1);
        answer(replica.post(path).json(&body)).await;
        body["priority"] = json!(9);
        answer(replica.post(path).json(&body).header(header::PRIORITY, "high")).await;
    }
}

#[tokio::test]
async fn the_header_wins_over_the_body() {
    let replica = TestReplica::start(&["--max-running", "1"]).await;
    let mut body = completion(ENDLESS, true);
    body["priority"] = json!(-9);
    let _stream = replica.complete(&body).header(header::PRIORITY, "low").send().await.unwrap();
    replica.wait_for("running", 1).await;
    answer(replica.complete(&completion(2, false))).await;
}

#[tokio::test]
async fn a_priority_that_cannot_be_read_is_named() {
    let replica = TestReplica::start(&[]).await;
    let body = json!({"prompt": [1], "priority": "high"});
    let error = refusal(replica.complete(&body), 400).await;
    assert!(error.contains("`priority`"), "{error}");
    let request = replica.complete(&completion(2, false)).header(header::PRIORITY, "-1");
    assert!(refusal(request, 400).await.contains(header::PRIORITY));
}
