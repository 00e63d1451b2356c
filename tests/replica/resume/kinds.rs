//! The kinds of stream that must survive a cut, as requests to the model in `checkpoint`.

use serde_json::{Value, json};

use super::checkpoint::token_id;

pub struct StreamKind {
    pub path: &'static str,
    pub body: Value,
    /// The stream has this text, if the request does what it is here for.
    pub mark: &'static str,
}

impl StreamKind {
    fn new(path: &'static str, mut body: Value, more: Value, mark: &'static str) -> Self {
        let fields = body.as_object_mut().unwrap();
        fields.extend([("model".to_owned(), "tiny".into()), ("stream".to_owned(), true.into())]);
        fields.extend(more.as_object().unwrap().clone());
        Self { path, body, mark }
    }

    /// Checks that `stream` is of this kind.
    pub fn check(&self, stream: &str) {
        assert!(stream.contains(self.mark), "{} gave {stream}", self.body);
    }
}

pub fn chat(more: Value, mark: &'static str) -> StreamKind {
    let body = json!({
        "messages": [{"role": "user", "content": "Tell me about the sea."}],
        "max_tokens": 20, "ignore_eos": true, "stream_options": {"include_usage": true},
    });
    StreamKind::new("/v1/chat/completions", body, more, mark)
}

pub fn completion(more: Value, mark: &'static str) -> StreamKind {
    let body = json!({
        "prompt": "The sea", "max_tokens": 12, "ignore_eos": true,
        "stream_options": {"include_usage": true},
    });
    StreamKind::new("/v1/completions", body, more, mark)
}

pub fn message(more: Value, mark: &'static str) -> StreamKind {
    let body = json!({
        "messages": [{"role": "user", "content": "Tell me about the sea."}],
        "max_tokens": 20, "ignore_eos": true,
    });
    StreamKind::new("/v1/messages", body, more, mark)
}

pub fn response(more: Value, mark: &'static str) -> StreamKind {
    let body =
        json!({"input": "Tell me about the sea.", "max_output_tokens": 20, "ignore_eos": true});
    StreamKind::new("/v1/responses", body, more, mark)
}

fn schema() -> Value {
    let properties = json!({"a": {"type": "string", "pattern": "^[a-zé]{6}$"}});
    json!({
        "type": "object", "properties": properties, "required": ["a"],
        "additionalProperties": false,
    })
}

pub fn chats() -> Vec<StreamKind> {
    let (eos, end_of_thought) = (token_id("</s>").to_string(), token_id("</think>").to_string());
    let format = json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema()}});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": schema()}}]);
    let each_chunk = json!({"include_usage": true, "continuous_usage_stats": true});
    let length = r#""finish_reason":"length""#;
    vec![
        chat(json!({"temperature": 0, "stream_options": each_chunk}), length),
        chat(json!({"top_p": 0.9, "top_k": 50, "return_token_ids": true}), "prompt_token_ids"),
        chat(
            json!({
                "seed": 7, "allowed_token_ids": [97, 98, 99, 116],
                "frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.5,
            }),
            length,
        ),
        chat(json!({"n": 3, "max_tokens": 6, "logprobs": true, "top_logprobs": 2}), "top_logprobs"),
        chat(
            json!({"ignore_eos": false, "min_tokens": 6, "logit_bias": {eos: 100}}),
            r#""completion_tokens":7"#,
        ),
        chat(json!({"response_format": format, "max_tokens": 99}), r#""finish_reason":"stop""#),
        chat(
            json!({
                "chat_template_kwargs": {"enable_thinking": true}, "response_format": format,
                "logit_bias": {end_of_thought: 3}, "seed": 1, "max_tokens": 40,
            }),
            r#""reasoning":"#,
        ),
        chat(
            json!({
                "tools": tools, "tool_choice": "required", "parallel_tool_calls": false,
                "max_tokens": 199,
            }),
            r#""finish_reason":"tool_calls""#,
        ),
    ]
}

pub fn completions() -> Vec<StreamKind> {
    vec![
        completion(json!({"prompt": ["Sea", "Sea", "Land"], "n": 2, "max_tokens": 3}), "index\":5"),
        completion(json!({"echo": true, "logprobs": 2, "n": 2, "max_tokens": 5}), "text_offset"),
        completion(json!({"prompt": ["a", "bc"], "echo": true, "max_tokens": 0}), "\"bc\""),
        completion(json!({"structured_outputs": {"regex": "(🦀é){2}"}}), "🦀"),
        completion(
            json!({"allowed_token_ids": [97, 98], "stop": "aab", "n": 3, "seed": 3}),
            r#""stop_reason":"aab""#,
        ),
    ]
}

/// The model reasons for a few tokens, and then has to call a tool.
fn reasoning_then_call(mut more: Value) -> Value {
    more["chat_template_kwargs"] = json!({"enable_thinking": true});
    more["logit_bias"] = json!({token_id("</think>").to_string(): 3});
    more["seed"] = 1.into();
    more
}

pub fn messages() -> Vec<StreamKind> {
    let call = json!({
        "thinking": {"type": "adaptive"}, "max_tokens": 199,
        "tools": [{"name": "f", "input_schema": schema()}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": true},
    });
    let budgeted = json!({
        "thinking": {"type": "enabled", "budget_tokens": 3}, "max_tokens": 7,
        "allowed_token_ids": [97, 98],
    });
    let stop = json!({"allowed_token_ids": [97, 98], "stop_sequences": ["aaab"], "seed": 3});
    vec![
        message(json!({}), r#""stop_reason":"max_tokens""#),
        message(budgeted, r#""index":1,"delta":{"type":"text_delta""#),
        message(stop, r#""stop_sequence":"aaab""#),
        message(reasoning_then_call(call), r#""stop_reason":"tool_use""#),
    ]
}

pub fn responses() -> Vec<StreamKind> {
    let call = json!({
        "tools": [{"type": "function", "name": "f", "parameters": schema()}],
        "tool_choice": "required", "parallel_tool_calls": false, "max_output_tokens": 199,
    });
    vec![
        response(json!({}), "response.incomplete"),
        response(json!({"top_logprobs": 2, "max_output_tokens": 30}), r#""logprob":-"#),
        response(reasoning_then_call(call), "response.function_call_arguments.done"),
    ]
}

/// A stream's events, with those of each choice together. Choices may interleave in any order.
pub fn by_choice(stream: &str) -> Vec<&str> {
    let mut events = Vec::from_iter(stream.split_inclusive("\n\n"));
    events.sort_by_cached_key(|event| {
        let data = event.strip_prefix("data: ").and_then(|data| data.parse::<Value>().ok());
        data.and_then(|data| data["choices"][0]["index"].as_u64()).unwrap_or(u64::MAX)
    });
    events
}
