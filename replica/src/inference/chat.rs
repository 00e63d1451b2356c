//! Turns a conversation into the text of a prompt, with the model's chat template.

use plimsoll_protocol::ApiError;

use super::errors::Wording;
use super::request::ChatInput;
use super::system_messages;
use super::tool_history::{calls_to_text, describe_tools, one_call_per_message};
use crate::text::{ChatTemplate, ReasoningStart, RenderError, SystemRole, THINK_CLOSE, THINK_OPEN};

pub struct RenderedChat {
    pub prompt: String,
    /// The text of the last message if that is the assistant's, and otherwise empty.
    pub assistant_text: String,
    pub reasoning: Option<ReasoningStart>,
}

/// Without `may_call`, a template that has no place for tools does not mention them.
pub fn render(
    template: &ChatTemplate,
    chat: ChatInput,
    may_call: bool,
    wording: &Wording,
) -> Result<RenderedChat, ApiError> {
    let ChatInput { mut conversation, thinking, reasoning_effort } = chat;
    conversation.messages = system_messages::adapt(conversation.messages, template.system_role);
    if template.calls.one_per_message {
        conversation.messages = one_call_per_message(conversation.messages);
    }
    if !template.calls.describes_tools {
        calls_to_text(&mut conversation.messages);
        if let Some(tools) = conversation.tools.take().filter(|_| may_call) {
            describe_tools(&mut conversation.messages, &tools, template.system_role);
        }
    }
    if template.system_role == SystemRole::InLastMessage {
        system_messages::move_into_last_question(&mut conversation.messages);
    }
    if let Some(thinking) = thinking {
        conversation.variables.entry("enable_thinking").or_insert(thinking.into());
    }
    if let Some(effort) = reasoning_effort {
        conversation.variables.insert("reasoning_effort".to_owned(), effort.into());
    }

    let last = conversation.messages.last().filter(|last| last["role"] == "assistant");
    let assistant_text = last.and_then(|last| last["content"].as_str()).unwrap_or("").to_owned();
    let continued = if conversation.continue_final_message { &assistant_text } else { "" };
    let prompt = template.render(conversation).map_err(|error| {
        let field = match error {
            RenderError::Refused(_) => wording.input,
            RenderError::FinalMessageOmitted => wording.continue_final_message,
        };
        ApiError::invalid(field, error.to_string())
    })?;
    let reasoning = reasoning_start(&prompt, continued).filter(|_| template.reasons);
    Ok(RenderedChat { prompt, assistant_text, reasoning })
}

/// `continued` is the part of the answer that the prompt already holds.
fn reasoning_start(prompt: &str, continued: &str) -> Option<ReasoningStart> {
    if !continued.is_empty() {
        let is_open = continued.contains(THINK_OPEN) && !continued.contains(THINK_CLOSE);
        return is_open.then_some(ReasoningStart::InPrompt);
    }
    match prompt.trim_end() {
        end if end.ends_with(THINK_CLOSE) => None,
        end if end.ends_with(THINK_OPEN) => Some(ReasoningStart::InPrompt),
        _ => Some(ReasoningStart::Optional),
    }
}
