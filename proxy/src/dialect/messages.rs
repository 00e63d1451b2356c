//! Anthropic's Messages API, `/v1/messages`.

use bytes::Bytes;
use plimsoll_protocol::{ApiError, ErrorShape, json};

use super::interface::Dialect;
use super::response::{BodyRule, ResponseFields};
use super::stream::{EventFields, EventMatch, Interruption, StreamState, engine_stopped};

pub struct MessagesDialect;

impl Dialect for MessagesDialect {
    fn body_rule(&self) -> BodyRule {
        BodyRule::Json
    }

    fn is_aborted(&self, response: &ResponseFields) -> bool {
        response.kind == b"\"message\"" && !has_stop_reason(response.body)
    }

    fn follow_event<'e>(
        &self,
        event: &EventFields<'e>,
        stream: &mut StreamState,
    ) -> Result<EventMatch<'e>, Interruption> {
        match &*event.kind {
            b"content_block_delta" => {
                let mut value: &[u8] = &[];
                let _ = json::members(event.field("delta"), |key, member| {
                    if matches!(key, b"text" | b"thinking" | b"partial_json") {
                        value = member;
                    }
                });
                return Ok(stream.note_delta(value));
            }
            b"message_start" => {
                stream.needs_closing_event = true;
                stream.counts.note_usage(json::member(event.field("message"), "usage"));
            }
            b"message_delta" => stream.has_stop_reason |= has_stop_reason(event.field("delta")),
            b"message_stop" if stream.has_stop_reason => stream.is_closed = true,
            b"message_stop" => return Err(Interruption::Broken(engine_stopped())),
            b"ping" | b"content_block_start" | b"content_block_stop" => {}
            _ => return Ok(EventMatch::Foreign),
        }
        Ok(EventMatch::Noted)
    }

    fn error_event(&self, error: &ApiError, _: &StreamState) -> Bytes {
        error.event_in(ErrorShape::Anthropic)
    }

    fn keep_alive_event(&self) -> Option<&'static [u8]> {
        Some(b"event: ping\ndata: {\"type\": \"ping\"}\n\n")
    }
}

/// Whether a message, or its `delta`, says why it ended. One that vLLM aborted does not.
pub fn has_stop_reason(message: &[u8]) -> bool {
    json::member(message, "stop_reason").is_some_and(json::is_set)
}
