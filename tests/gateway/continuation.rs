//! What all ways of continuing a stream have in common.

use serde_json::json;

use crate::engine_samples::*;
use crate::helpers::*;
use crate::resuming_mock::*;
use crate::support::{Mock, Proxy};

#[tokio::test]
async fn a_finished_answer_ends_well_although_it_could_not_be_continued() {
    let mock = Mock::start().await;
    let finished = r#"data: {"choices":[{"index":0,"text":"One","finish_reason":"length"}]}"#;
    answer_events(&mock, format!("{finished}\n\n"), false);
    let proxy = Proxy::start("continue_streams = false", &[&mock]).await;
    let body = json!({"stream": true, "stream_options": {"include_usage": true}});
    let (_, stream) = fetch(proxy.post("/v1/completions").json(&body)).await;
    assert_eq!(stream, format!("{finished}\n\ndata: [DONE]\n\n"));
}

#[tokio::test]
async fn an_engine_that_says_it_has_stopped_or_gives_no_finish_reason_counts_as_a_break() {
    for final_event in ENGINE_STOPPED.map(|(_, words)| words).into_iter().chain(["[DONE]"]) {
        let fleet = mocks::<2>().await;
        // They do not echo the request for resume points, as an older build would not.
        fleet.iter().for_each(|mock| name_engine(mock, "plimsoll"));
        let cut_short = format!("{}data: {final_event}\n\ndata: [DONE]\n\n", groups(CHAT)[0]);
        answer_events(&fleet[0], cut_short, true);
        answer_events(&fleet[1], groups(CHAT).concat(), true);
        let proxy = proxy_preferring("", &fleet[0], &fleet[1]).await;
        let greedy = json!({"stream": true, "temperature": 0});
        let (_, stream) = fetch(proxy.post(CHAT).json(&greedy)).await;
        assert_eq!(stream, groups(CHAT).concat(), "{final_event}");
    }
}

#[tokio::test]
async fn where_no_way_is_sound_the_error_says_why_in_the_apis_shape() {
    let broken = async |settings, path, events: &[&str]| {
        let mock = Mock::start().await;
        name_engine(&mock, "sglang");
        answer_events(&mock, typed_events(events), false);
        let proxy = Proxy::start(settings, &[&mock]).await;
        let (_, stream) = fetch(proxy.post(path).json(&json!({"stream": true}))).await;
        assert_broken(&stream);
        assert!(stream.contains("event: error\n") && mock.posts().len() == 1, "{stream}");
        crate::helpers::events(&stream).pop().unwrap()
    };
    let error = broken("", "/v1/messages", &[MESSAGE_START, MESSAGE_DELTA]).await;
    assert_eq!([&error["type"], &error["error"]["type"]], ["error", "api_error"]);
    assert!(error["error"]["message"].as_str().unwrap().contains("not greedy"), "{error}");

    let events = [RESPONSE_CREATED, RESPONSE_DELTA, &RESPONSE_DELTA.replace('4', "5")];
    let error = broken("continue_streams = false", "/v1/responses", &events).await;
    let fields = json!([error["type"], error["code"], error["sequence_number"]]);
    assert_eq!(fields, json!(["error", "stream_broken", 6]));
    assert!(error["message"].as_str().unwrap().contains("set not to continue"), "{error}");
}
