//! Events and errors of real engines, without the fields that the proxy does not read. Those of
//! vLLM 0.32 and llama-server were captured. SGLang's, TGI's and vLLM's aborts follow their source.

use serde_json::Value;

pub const MESSAGE_START: &str = r#"{"type":"message_start","message":{"type":"message","stop_reason":null,"usage":{"input_tokens":36,"output_tokens":0}}}"#;
pub const MESSAGE_BLOCK: &str =
    r#"{"type":"content_block_start","content_block":{"type":"text","text":""},"index":0}"#;
pub const MESSAGE_DELTA: &str =
    r#"{"type":"content_block_delta","delta":{"type":"text_delta","text":"Last"},"index":0}"#;
pub const MESSAGE_END: &str = r#"{"type":"message_delta","delta":{"stop_reason":"max_tokens","stop_sequence":null},"usage":{"input_tokens":36,"output_tokens":2}}"#;
pub const MESSAGE_ABORT: &str = r#"{"type":"message_delta","delta":{"stop_reason":null,"stop_sequence":null},"usage":{"input_tokens":36,"output_tokens":1}}"#;
pub const MESSAGE_STOP: &str = r#"{"type":"message_stop"}"#;
pub const MESSAGE_ENGINE_DEAD: &str = r#"{"type":"error","error":{"type":"internal_error","message":"2 validation errors for ChatCompletionStreamResponse\nmodel\n  Field required [type=missing, input_value={'error': {'message': 'En...am': None, 'code': 500}}, input_type=dict]"}}"#;
pub const MESSAGE_BAD_SCHEMA: &str = r#"{"type":"error","error":{"type":"internal_error","message":"2 validation errors for ChatCompletionStreamResponse\nmodel\n  Field required [type=missing, input_value={'error': {'message': 'Gr...am': None, 'code': 400}}, input_type=dict]"}}"#;

/// For a bad schema, and when its engine dies, vLLM sends this and then cuts the connection.
pub const RESPONSE_CREATED: &str = r#"{"response":{"id":"resp_1","status":"in_progress","usage":null},"sequence_number":0,"type":"response.created"}"#;
pub const RESPONSE_DELTA: &str =
    r#"{"delta":"Hello","sequence_number":4,"type":"response.output_text.delta"}"#;
pub const RESPONSE_END: &str = r#"{"response":{"id":"resp_1","status":"completed","usage":{"input_tokens":31,"output_tokens":2}},"type":"response.completed"}"#;
pub const RESPONSE_ABORT: &str =
    r#"{"response":{"id":"resp_1","status":"cancelled"},"type":"response.completed"}"#;

pub const SGLANG_QUEUE_FULL: &str = r#"{"error": {"object": "error", "message": "The request queue is full.", "type": "SERVICE_UNAVAILABLE", "param": null, "code": 503}}"#;
pub const TGI_INVALID: &str = r#"{"error":"Input validation error: `temperature` must be strictly positive","error_type":"validation"}"#;
pub const LLAMA_TOO_LARGE: &str = r#"{"error":{"code":500,"message":"input (602 tokens) is too large to process. increase the physical batch size (current batch size: 512)","type":"server_error"}}"#;

/// Frames each of `data` as an event, named by its `type` if it has one.
pub fn typed_events(data: &[&str]) -> String {
    let frame = |data: &&str| match serde_json::from_str::<Value>(data).unwrap()["type"].as_str() {
        Some(kind) => format!("event: {kind}\ndata: {data}\n\n"),
        None => format!("data: {data}\n\n"),
    };
    data.iter().map(frame).collect()
}
