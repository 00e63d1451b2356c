//! Rewrites items as a chat's messages. The reasoning, text and calls of one answer are separate
//! items, and become one message again, so that the prompt repeats what the model wrote.

use std::collections::HashSet;

use plimsoll_protocol::ApiError;
use serde_json::{Value, json};

use super::WORDING;
use super::custom_input::INPUT_KEY;
use super::tools::qualified_name;
use crate::inference::abbreviate;
use crate::store::{Item, ItemKind, Role, ToolKind};
use crate::text::{TemplateMessage, template_message};

/// An assistant's message that later items may add to.
#[derive(Default)]
struct PartialAnswer {
    reasoning: Option<String>,
    text: Option<String>,
    calls: Vec<Value>,
}

pub fn from_items<'a>(
    instructions: Option<String>,
    items: impl Iterator<Item = &'a Item>,
) -> Result<Vec<TemplateMessage>, ApiError> {
    let instructions = instructions.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| template_message("system", text)));
    let (mut answer, mut call_ids) = (PartialAnswer::default(), HashSet::new());
    for Item { kind, text, .. } in items {
        if !answer.goes_on_with(kind) {
            messages.extend(std::mem::take(&mut answer).into_message());
        }
        match kind {
            ItemKind::Reasoning => append(&mut answer.reasoning, text),
            ItemKind::Message(Role::Assistant) => append(&mut answer.text, text),
            ItemKind::Message(Role::User) => messages.push(template_message("user", &**text)),
            ItemKind::Message(Role::System) => messages.push(template_message("system", &**text)),
            ItemKind::Message(Role::Developer) => {
                messages.push(template_message("developer", &**text));
            }
            ItemKind::Call { call_id, kind, tool } => {
                let arguments = match kind {
                    ToolKind::Function => json!(text),
                    ToolKind::Custom => json!({INPUT_KEY: text}),
                };
                let function = json!({"name": qualified_name(tool), "arguments": arguments});
                answer.calls.push(json!({"id": call_id, "type": "function", "function": function}));
                call_ids.insert(call_id);
            }
            ItemKind::CallOutput { call_id, .. } => {
                let mut message = template_message("tool", &**text);
                if let Some(call_id) = call_id {
                    if !call_ids.contains(call_id) {
                        return Err(no_such_call(call_id));
                    }
                    message.insert("tool_call_id".to_owned(), json!(call_id));
                }
                messages.push(message);
            }
        }
    }
    messages.extend(answer.into_message());
    if messages.is_empty() {
        let field = WORDING.input;
        return Err(ApiError::invalid(field, format!("`{field}` has only empty reasoning.")));
    }
    Ok(messages)
}

/// Drops the reasoning that comes before the user's last message.
pub fn clear_earlier_reasoning(messages: &mut [TemplateMessage]) {
    for message in messages.iter_mut().rev().skip_while(|message| message["role"] != "user") {
        message.remove("reasoning");
    }
}

impl PartialAnswer {
    fn goes_on_with(&self, kind: &ItemKind) -> bool {
        match kind {
            ItemKind::Reasoning => self.text.is_none() && self.calls.is_empty(),
            // Text after a call stays with the call, which its output must follow.
            ItemKind::Message(Role::Assistant) => self.text.is_none() || !self.calls.is_empty(),
            ItemKind::Call { .. } => true,
            ItemKind::Message(_) | ItemKind::CallOutput { .. } => false,
        }
    }

    fn into_message(self) -> Option<TemplateMessage> {
        let reasoning = self.reasoning.filter(|text| !text.is_empty());
        if reasoning.is_none() && self.text.is_none() && self.calls.is_empty() {
            return None;
        }
        let mut message = template_message("assistant", self.text.unwrap_or_default());
        message.insert("reasoning".to_owned(), reasoning.into());
        message.insert("tool_calls".to_owned(), self.calls.into());
        Some(message)
    }
}

fn append(text: &mut Option<String>, more: &str) {
    text.get_or_insert_default().push_str(more);
}

fn no_such_call(call_id: &str) -> ApiError {
    let field = WORDING.input;
    let message =
        format!("`{field}` has the output of call `{call_id}`, and no such call before it.");
    ApiError::invalid(field, abbreviate(message))
}
