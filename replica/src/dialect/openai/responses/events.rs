//! Frames and numbers the events of a stream.

use serde::{Serialize, Serializer};

use super::text_logprobs::LogprobList;
use crate::store::{ItemKind, ToolKind};

/// Where events go. A whole response is built by the same code as a stream, with [`Self::Nowhere`].
pub enum EventSink<'a> {
    Stream { out: &'a mut Vec<u8>, sequence_number: &'a mut u64 },
    Nowhere,
}

impl EventSink<'_> {
    /// `members` must serialise as an object that is not empty.
    pub fn write(&mut self, kind: &str, members: &impl Serialize) {
        let Self::Stream { out, sequence_number } = self else { return };
        for text in ["event: ", kind, "\ndata: {\"type\":\"", kind, "\",\"sequence_number\":"] {
            out.extend_from_slice(text.as_bytes());
        }
        write_json(out, sequence_number);
        let brace = out.len();
        write_json(out, members);
        out[brace] = b',';
        out.extend_from_slice(b"\n\n");
        **sequence_number += 1;
    }
}

fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("responses have only string keys");
}

/// The members of an event about the content of one item.
#[derive(Serialize)]
pub struct ContentEvent<'a, T> {
    pub item_id: &'a str,
    pub output_index: usize,
    /// A call has no parts to number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_index: Option<usize>,
    #[serde(flatten)]
    pub content: Member<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<LogprobList<'a>>,
}

/// An object of one member.
pub struct Member<T>(pub &'static str, pub T);

impl<T: Serialize> Serialize for Member<T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map([(self.0, &self.1)])
    }
}

#[derive(Serialize)]
pub struct ItemEvent<T> {
    pub output_index: usize,
    pub item: T,
}

/// The events that add to an item's content and that end it.
pub struct ContentEventNames {
    pub delta: &'static str,
    pub done: &'static str,
    /// The member of `done` that repeats the content.
    pub whole_key: &'static str,
}

impl ContentEventNames {
    pub fn of(kind: &ItemKind) -> &'static Self {
        match kind {
            ItemKind::Reasoning => &Self {
                delta: "response.reasoning_text.delta",
                done: "response.reasoning_text.done",
                whole_key: "text",
            },
            ItemKind::Call { kind: ToolKind::Function, .. } => &Self {
                delta: "response.function_call_arguments.delta",
                done: "response.function_call_arguments.done",
                whole_key: "arguments",
            },
            ItemKind::Call { kind: ToolKind::Custom, .. } => &Self {
                delta: "response.custom_tool_call_input.delta",
                done: "response.custom_tool_call_input.done",
                whole_key: "input",
            },
            _ => &Self {
                delta: "response.output_text.delta",
                done: "response.output_text.done",
                whole_key: "text",
            },
        }
    }
}
