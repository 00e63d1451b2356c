//! The items that a conversation is made of.

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Item {
    pub id: String,
    pub kind: ItemKind,
    /// A message's or the reasoning's text, a call's arguments or input, or a tool's output.
    pub text: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum ItemKind {
    Message(Role),
    Reasoning,
    Call { call_id: String, kind: ToolKind, tool: ToolName },
    CallOutput { call_id: Option<String>, kind: ToolKind },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ToolKind {
    /// It takes a JSON object.
    Function,
    /// It takes a text.
    Custom,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ToolName {
    pub namespace: Option<String>,
    pub name: String,
}

impl Item {
    /// About how much memory the item takes.
    pub fn bytes(&self) -> usize {
        let length = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        let names = match &self.kind {
            ItemKind::Message(_) | ItemKind::Reasoning => 0,
            ItemKind::Call { call_id, tool, .. } => {
                call_id.len() + tool.name.len() + length(&tool.namespace)
            }
            ItemKind::CallOutput { call_id, .. } => length(call_id),
        };
        size_of::<Self>() + self.id.len() + self.text.len() + names
    }
}
