//! What all ways of continuing a stream have in common.

use serde_json::json;

use crate::helpers::*;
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
