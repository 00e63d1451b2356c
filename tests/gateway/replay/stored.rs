//! The next turn after a stored response was replayed.

use serde_json::json;

use super::engine::{ANSWER, Format};
use super::fleet::ScriptedFleet;
use super::{assert_whole, cut_after, whole};
use crate::helpers::fetch;

#[tokio::test]
async fn the_next_turn_reaches_the_upstream_that_finished_it_with_that_upstreams_ids() {
    let (fleet, format) = (ScriptedFleet::start("other").await, Format::Responses);
    let attempts = [cut_after(format, ": 1"), whole(format, &ANSWER, 2)];
    assert_whole(format, &fleet.stream(format, &attempts).await);
    let turn = |attempt: u32| {
        let result =
            |id| json!({"type": "function_call_output", "call_id": id, "output": "find-1"});
        let input = [result(format!("find-{attempt}")), result("stop-2".into())];
        json!({"previous_response_id": format!("resp-{attempt}"), "input": input})
    };
    let last = fleet.last_upstream();
    last.set("/v1/responses", 200, "{}");
    last.set("/v1/responses/resp-2", 200, "{}");
    assert_eq!(fetch(fleet.proxy.post("/v1/responses").json(&turn(1))).await.0, 200);
    assert_eq!(last.posts().pop().unwrap().json(), turn(2));
    assert_eq!(fetch(fleet.proxy.get("/v1/responses/resp-1")).await.0, 200);
}

#[tokio::test]
async fn an_engine_that_takes_an_id_is_asked_again_under_the_one_that_the_client_knows() {
    let (fleet, format) = (ScriptedFleet::start("sglang").await, Format::Responses);
    let attempts = [cut_after(format, ": 1"), whole(format, &ANSWER, 2)];
    assert_whole(format, &fleet.stream(format, &attempts).await);
    assert_eq!(fleet.last_upstream().posts()[0].json()["request_id"], "resp-1");
}
