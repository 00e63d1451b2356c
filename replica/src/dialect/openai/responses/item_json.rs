//! Writes items as the API shows them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::text_logprobs::LogprobList;
use crate::store::{Item, ItemKind, Role, ToolKind};

/// Tells our `encrypted_content` from another server's.
const REASONING_PREFIX: &str = "plimsoll:";
const EMPTY: [(); 0] = [];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
}

#[derive(Clone, Copy)]
pub struct ItemJson<'a> {
    pub item: &'a Item,
    pub status: Status,
    pub logprobs: LogprobList<'a>,
    /// Reasoning is also given as `encrypted_content`.
    pub encodes_reasoning: bool,
}

/// The one part that a message or the reasoning has.
pub struct PartJson<'a>(pub ItemJson<'a>);

pub fn id_prefix(kind: &ItemKind) -> &'static str {
    match kind {
        ItemKind::Message(_) => "msg",
        ItemKind::Reasoning => "rs",
        ItemKind::Call { kind: ToolKind::Function, .. } => "fc",
        ItemKind::Call { kind: ToolKind::Custom, .. } => "ctc",
        ItemKind::CallOutput { kind: ToolKind::Function, .. } => "fco",
        ItemKind::CallOutput { kind: ToolKind::Custom, .. } => "ctco",
    }
}

/// The item also shows its reasoning in the clear, so there is nothing to hide. It is only encoded,
/// for clients that keep no other form, and any replica can read it.
fn encode_reasoning(text: &str) -> String {
    format!("{REASONING_PREFIX}{}", BASE64_STANDARD.encode(text))
}

pub fn decode_reasoning(encoded: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(encoded.strip_prefix(REASONING_PREFIX)?).ok()?).ok()
}

impl Serialize for ItemJson<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Item { id, kind, text } = self.item;
        // An item is announced without its part, which has an event of its own.
        let part = (self.status != Status::InProgress).then_some(PartJson(*self));
        let mut map = out.serialize_map(None)?;
        map.serialize_entry("id", id)?;
        match kind {
            ItemKind::Message(role) => {
                map.serialize_entry("type", "message")?;
                map.serialize_entry("role", role)?;
                map.serialize_entry("content", part.as_slice())?;
            }
            ItemKind::Reasoning => {
                map.serialize_entry("type", "reasoning")?;
                map.serialize_entry("summary", &EMPTY)?;
                map.serialize_entry("content", part.as_slice())?;
                if self.encodes_reasoning && part.is_some() {
                    map.serialize_entry("encrypted_content", &encode_reasoning(text))?;
                }
            }
            ItemKind::Call { call_id, kind, tool } => {
                let (kind, key) = match kind {
                    ToolKind::Function => ("function_call", "arguments"),
                    ToolKind::Custom => ("custom_tool_call", "input"),
                };
                map.serialize_entry("type", kind)?;
                map.serialize_entry("call_id", call_id)?;
                if let Some(namespace) = &tool.namespace {
                    map.serialize_entry("namespace", namespace)?;
                }
                map.serialize_entry("name", &tool.name)?;
                map.serialize_entry(key, text)?;
            }
            ItemKind::CallOutput { call_id, kind } => {
                let kind = match kind {
                    ToolKind::Function => "function_call_output",
                    ToolKind::Custom => "custom_tool_call_output",
                };
                map.serialize_entry("type", kind)?;
                map.serialize_entry("call_id", call_id)?;
                map.serialize_entry("output", text)?;
            }
        }
        map.serialize_entry("status", &self.status)?;
        map.end()
    }
}

impl Serialize for PartJson<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let ItemJson { item, logprobs, .. } = self.0;
        let mut map = out.serialize_map(None)?;
        match item.kind {
            ItemKind::Reasoning => map.serialize_entry("type", "reasoning_text")?,
            ItemKind::Message(Role::Assistant) => {
                map.serialize_entry("type", "output_text")?;
                map.serialize_entry("annotations", &EMPTY)?;
                map.serialize_entry("logprobs", &logprobs)?;
            }
            _ => map.serialize_entry("type", "input_text")?,
        }
        map.serialize_entry("text", &item.text)?;
        map.end()
    }
}
