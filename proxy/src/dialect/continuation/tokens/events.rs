//! The events that the proxy writes itself, from tokens that vLLM generated.

use plimsoll_protocol::sse;
use serde_json::{Value, json};

use super::TokenContinuation;
use super::boundary::Boundary;
use super::chunk::{Chunk, Field};
use super::log::TokenLog;
use super::request::EditableBody;
use super::rest::Carried;

/// The client's events for what lies between its last one and the boundary.
pub fn up_to_boundary(way: &mut TokenContinuation, boundary: &Boundary) -> Vec<u8> {
    let (is_chat, field) = (way.options.is_chat, way.log.sent.field);
    let mut out = Vec::new();
    let mut write = |text: &str, logprobs: Option<&[u8]>, ids: &[u32], finish: Option<&(_, _)>| {
        let text = match (is_chat, field) {
            (false, _) => format!(r#""text":{}"#, json!(text)),
            _ if text.is_empty() => r#""delta":{}"#.to_owned(),
            (_, Field::Reasoning) => format!(r#""delta":{}"#, json!({"reasoning": text})),
            (_, Field::Content) => format!(r#""delta":{}"#, json!({"content": text})),
        };
        let logprobs = String::from_utf8_lossy(logprobs.unwrap_or(b"null"));
        let (reason, stop): (Option<&&str>, Option<&Value>) = finish.map(|(a, b)| (a, b)).unzip();
        let choices = format!(
            r#"[{{"index":0,{text},"logprobs":{logprobs},"finish_reason":{},"stop_reason":{},"token_ids":{}}}]}}"#,
            json!(reason),
            json!(stop),
            json!(ids),
        );
        let event = sse::encode(&[way.log.head(), choices.as_bytes()].concat());
        way.pass(&Chunk::read(&event, b"").expect("it has a choice"), &mut out);
    };
    for step in &boundary.steps {
        write("", step.logprobs.as_deref(), &[step.id], None);
    }
    if !boundary.unsent.is_empty() || boundary.finish.is_some() {
        write(&boundary.unsent, None, &[], boundary.finish.as_ref());
    }
    if !way.log.is_finished {
        way.log.flush(boundary.closing_marker.as_deref());
    }
    out
}

/// The end of a stream whose tokens are all `carried`.
pub fn closing(log: &TokenLog, body: &EditableBody, carried: Carried) -> Vec<u8> {
    let wants_usage =
        body.get::<Value>("stream_options").is_some_and(|it| it["include_usage"] == true);
    let usage = if wants_usage { usage(log, carried) } else { Vec::new() };
    [&usage, sse::DONE_EVENT].concat()
}

/// The event with the usage of a stream whose tokens are all `carried`.
pub fn usage(log: &TokenLog, carried: Carried) -> Vec<u8> {
    let mut usage = json!({});
    if carried.reasoning > 0 {
        usage["completion_tokens_details"] = json!({"reasoning_tokens": 0});
    }
    carried.correct(&mut usage, log);
    let data = [log.head(), br#"[],"usage":"#, usage.to_string().as_bytes(), b"}"].concat();
    sse::encode(&data).to_vec()
}
