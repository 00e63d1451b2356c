//! Encodes events as one message, or as the stream of named events that builds it.

use plimsoll_protocol::{ApiError, ErrorShape};
use serde::Serialize;
use serde_json::json;

use super::blocks::{BlockEvent, BlockSplitter, OutputBlock};
use super::thinking::Thinking;
use crate::dialect::Payload;
use crate::dialect::generate::ResponseEncoder;
use crate::dialect::identity::ResponseIdentity;
use crate::inference::{ChoiceEnd, FinishReason, GenerationEvent, GenerationUsage, ServedModel};

pub struct MessageEncoder {
    id: String,
    model: String,
    /// As requested. An answer that reaches a lower limit has filled the context.
    max_tokens: usize,
    blocks: BlockSplitter,
    stop: StopFields,
    /// Stays empty in a stream.
    content: Vec<OutputBlock>,
}

#[derive(Serialize, Default)]
struct StopFields {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
}

#[derive(Serialize)]
struct OutputMessage<'a> {
    id: &'a str,
    #[serde(rename = "type")]
    kind: &'static str,
    role: &'static str,
    model: &'a str,
    content: &'a [OutputBlock],
    #[serde(flatten)]
    stop: &'a StopFields,
    usage: MessageUsage,
}

/// The three counts of input add up to the prompt. Caching is automatic, so none is for creating it.
#[derive(Serialize)]
struct MessageUsage {
    input_tokens: usize,
    cache_creation_input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
}

impl From<GenerationUsage> for MessageUsage {
    fn from(usage: GenerationUsage) -> Self {
        Self {
            input_tokens: usage.prompt - usage.cached,
            cache_creation_input_tokens: 0,
            cache_read_input_tokens: usage.cached,
            output_tokens: usage.output,
        }
    }
}

impl MessageEncoder {
    pub fn new(
        model: &ServedModel,
        identity: &ResponseIdentity,
        thinking: Thinking,
        max_tokens: usize,
    ) -> Self {
        Self {
            id: identity.response_id("msg_"),
            model: model.names[0].clone(),
            max_tokens,
            blocks: BlockSplitter::new(identity.clone(), thinking == Thinking::Omitted),
            stop: StopFields::default(),
            content: Vec::new(),
        }
    }

    fn message(&self, usage: GenerationUsage) -> OutputMessage<'_> {
        let Self { id, model, content, stop, .. } = self;
        let (kind, role, usage) = ("message", "assistant", usage.into());
        OutputMessage { id, kind, role, model, content, stop, usage }
    }

    fn follow(&mut self, event: GenerationEvent, mut emit: impl FnMut(BlockEvent)) {
        event.parts.for_each(|part| self.blocks.push(part, &mut emit));
        if let Some(end) = event.end {
            self.blocks.stop(&mut emit);
            self.stop = self.stop_fields(end, event.usage);
        }
    }

    fn stop_fields(&self, end: ChoiceEnd, usage: GenerationUsage) -> StopFields {
        let (reason, stop_sequence) = match end.reason {
            FinishReason::StopString(string) => ("stop_sequence", Some(string)),
            FinishReason::Length if usage.output < self.max_tokens => {
                ("model_context_window_exceeded", None)
            }
            FinishReason::Length => ("max_tokens", None),
            // It tells the client not to run the calls.
            _ if self.blocks.has_broken_call => ("schema_enforcement_failed", None),
            _ if end.called_tools => ("tool_use", None),
            FinishReason::Complete | FinishReason::StopToken(_) => ("end_turn", None),
        };
        StopFields { stop_reason: Some(reason), stop_sequence }
    }
}

impl ResponseEncoder for MessageEncoder {
    fn write_event(&mut self, event: GenerationEvent, out: &mut Vec<u8>) {
        if event.start.is_some() {
            write_named(out, "message_start", &json!({"message": self.message(event.usage)}));
        }
        self.follow(event, |event| write_named(out, event.name(), &event));
    }

    fn write_end(&mut self, usage: GenerationUsage, out: &mut Vec<u8>) {
        let usage = MessageUsage::from(usage);
        write_named(out, "message_delta", &json!({"delta": self.stop, "usage": usage}));
        write_named(out, "message_stop", &());
    }

    fn write_error(&mut self, error: &ApiError, out: &mut Vec<u8>) {
        out.extend_from_slice(&error.event_in(ErrorShape::Anthropic));
    }

    fn write_keep_alive(&self, out: &mut Vec<u8>) {
        write_named(out, "ping", &());
    }

    fn accumulate(&mut self, event: GenerationEvent) {
        let mut content = std::mem::take(&mut self.content);
        self.follow(event, |event| event.add_to(&mut content));
        self.content = content;
    }

    fn into_whole(self, usage: GenerationUsage) -> Payload {
        Payload::json(&self.message(usage))
    }
}

/// Writes an event whose data is `fields`, after a `type` that repeats the event's name.
fn write_named(out: &mut Vec<u8>, name: &str, fields: &impl Serialize) {
    #[derive(Serialize)]
    struct Typed<'a, T> {
        r#type: &'a str,
        #[serde(flatten)]
        fields: T,
    }
    ["event: ", name, "\ndata: "].iter().for_each(|text| out.extend_from_slice(text.as_bytes()));
    let typed = Typed { r#type: name, fields };
    serde_json::to_writer(&mut *out, &typed).expect("events have only string keys");
    out.extend_from_slice(b"\n\n");
}
