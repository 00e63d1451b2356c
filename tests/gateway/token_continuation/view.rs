//! What a client makes of a chat or completion stream, however its events divide it.

use serde_json::{Value, json};

use crate::helpers::events;

/// `body` with the fields of `more`.
pub fn merged(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// Also checks that the stream is one stream, with one end.
pub fn client_view(stream: &str) -> Value {
    let events = events(stream);
    assert!(
        stream.ends_with("data: [DONE]\n\n") && stream.matches("[DONE]").count() == 1,
        "{stream}"
    );
    let identity = |event: &Value| json!([event["id"], event["created"]]);
    assert!(events.iter().all(|event| identity(event) == identity(&events[0])), "{stream}");
    let all = |pointer: &str| -> Vec<Value> {
        let values = events.iter().filter_map(|event| event.pointer(pointer));
        let listed = |value: &Value| value.as_array().cloned().unwrap_or(vec![value.clone()]);
        values.filter(|value| !value.is_null()).flat_map(listed).collect()
    };
    let of_choice = |pointer: &str| all(&format!("/choices/0/{pointer}"));
    let each = |list: &str, pointer: &str| -> Vec<Value> {
        of_choice(list).iter().filter_map(|it| it.pointer(pointer).cloned()).collect()
    };
    let joined = |pieces: Vec<Value>| pieces.iter().filter_map(Value::as_str).collect::<String>();
    json!({
        "roles": of_choice("delta/role"),
        "reasoning": joined(of_choice("delta/reasoning")),
        "text": joined(of_choice("delta/content")) + &joined(of_choice("text")),
        "arguments": joined(each("delta/tool_calls", "/function/arguments")),
        "logprobs": each("logprobs/content", "/token").len() + of_choice("logprobs/tokens").len(),
        "offsets": of_choice("logprobs/text_offset"),
        "ids": [all("/prompt_token_ids"), of_choice("prompt_token_ids"), of_choice("token_ids")],
        "finish": [of_choice("finish_reason"), of_choice("stop_reason")],
        "usage": [all("/usage/prompt_tokens"), all("/usage/completion_tokens"), all("/usage/total_tokens")],
    })
}
