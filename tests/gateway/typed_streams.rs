//! The Messages and Responses APIs, when the replica stops during a request.

use serde_json::json;

use crate::engine_samples::*;
use crate::helpers::*;
use crate::support::{Mock, Proxy};

const MESSAGE: [&str; 5] = [MESSAGE_START, MESSAGE_BLOCK, MESSAGE_DELTA, MESSAGE_END, MESSAGE_STOP];
const RESPONSE: [&str; 3] = [RESPONSE_CREATED, RESPONSE_DELTA, RESPONSE_END];

#[tokio::test]
async fn a_failure_before_the_first_output_is_retried_unseen() {
    let cases: [(&str, &[&str], bool); 6] = [
        ("/v1/messages", &[MESSAGE_START, MESSAGE_BLOCK], false),
        ("/v1/messages", &[MESSAGE_ENGINE_DEAD], true),
        ("/v1/messages", &[MESSAGE_START, MESSAGE_ABORT, MESSAGE_STOP], true),
        ("/v1/responses", &[RESPONSE_CREATED], false),
        ("/v1/responses", &[RESPONSE_CREATED], true),
        ("/v1/responses", &[RESPONSE_CREATED, RESPONSE_ABORT], true),
    ];
    for (path, final_events, ends) in cases {
        let [dying, working] = mocks().await;
        let whole = typed_events(if path == "/v1/messages" { &MESSAGE } else { &RESPONSE });
        answer_events(&dying, typed_events(final_events), ends);
        answer_events(&working, whole.clone(), true);
        let proxy = proxy_preferring("", &dying, &working).await;
        assert_eq!(fetch(proxy.post(path).json(&json!({"stream": true}))).await, (200, whole));
        assert_eq!(dying.posts().len(), 1);
    }
}

#[tokio::test]
async fn an_abort_after_output_ends_in_an_error() {
    let cases: [(&str, &[&str]); 3] = [
        ("/v1/messages", &[MESSAGE_START, MESSAGE_DELTA, MESSAGE_ABORT, MESSAGE_STOP]),
        ("/v1/messages", &[MESSAGE_START, MESSAGE_DELTA, MESSAGE_ENGINE_DEAD]),
        ("/v1/responses", &[RESPONSE_CREATED, RESPONSE_DELTA, RESPONSE_ABORT]),
    ];
    for (path, events) in cases {
        let mock = Mock::start().await;
        answer_events(&mock, typed_events(events), true);
        let proxy = Proxy::start("", &[&mock]).await;
        let (_, stream) = fetch(proxy.post(path).json(&json!({"stream": true}))).await;
        assert_broken(&stream);
        assert!(!stream.contains("message_stop") && !stream.contains("completed"), "{stream}");
    }
}

#[tokio::test]
async fn an_aborted_whole_answer_is_asked_for_again() {
    for (path, aborted, whole) in [
        (
            "/v1/messages",
            json!({"type": "message"}),
            json!({"type": "message", "stop_reason": "end_turn"}),
        ),
        ("/v1/responses", json!({"status": "cancelled"}), json!({"status": "completed"})),
    ] {
        let [stopping, working] = mocks().await;
        stopping.set(path, 200, aborted);
        working.set(path, 200, &whole);
        let proxy = proxy_preferring("", &stopping, &working).await;
        assert_eq!(fetch(proxy.post(path).body("{}")).await, (200, whole.to_string()));
    }
}
