//! Decodes a chat's messages, and the other fields that its template reads.

use plimsoll_protocol::ApiError;
use serde_json::{Map, Value};

use crate::dialect::fields::BodyFields;
use crate::inference::{ChatInput, MAX_MESSAGES, MAX_TOOLS, unsupported};
use crate::text::{TemplateInput, TemplateMessage};

pub fn chat_input(fields: &BodyFields) -> Result<ChatInput, ApiError> {
    let messages: Vec<TemplateMessage> = fields.list("messages", MAX_MESSAGES)?;
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "`messages` must have at least one message."));
    }
    let tools = fields.list("tools", MAX_TOOLS)?;
    chat_input_of(fields, messages, tools, fields.get("reasoning_effort")?)
}

/// Takes messages and tools in the chat API's form, and reads vLLM's template options from `fields`.
pub fn chat_input_of(
    fields: &BodyFields,
    mut messages: Vec<TemplateMessage>,
    tools: Vec<Value>,
    reasoning_effort: Option<String>,
) -> Result<ChatInput, ApiError> {
    fields.refuse(&[("chat_template", "")])?;
    for (index, message) in messages.iter_mut().enumerate() {
        normalize(message, index)?;
    }
    let tools = Some(tools).filter(|tools| !tools.is_empty());

    let continue_final_message = fields.flag("continue_final_message", false)?;
    let add_generation_prompt = fields.flag("add_generation_prompt", !continue_final_message)?;
    if continue_final_message && add_generation_prompt {
        let message = "`continue_final_message` and `add_generation_prompt` cannot both be true.";
        return Err(ApiError::invalid("continue_final_message", message));
    }
    let mut variables: Map<_, _> = fields.get("chat_template_kwargs")?.unwrap_or_default();
    if let Some(documents) = fields.get::<Vec<Value>>("documents")? {
        variables.insert("documents".to_owned(), documents.into());
    }
    let conversation = TemplateInput {
        messages,
        tools,
        variables,
        add_generation_prompt,
        continue_final_message,
        time: None,
    };
    let thinking = reasoning_effort.as_ref().map(|effort| effort != "none");
    Ok(ChatInput { conversation, thinking, reasoning_effort })
}

/// Gives a message the form of a [`TemplateMessage`]. Keys that it does not know reach the template.
fn normalize(message: &mut TemplateMessage, index: usize) -> Result<(), ApiError> {
    let invalid =
        |what: &str| ApiError::invalid("messages", format!("`messages[{index}]` {what}."));
    // Templates test whether a key is there, and clients send back the nulls they were given.
    message
        .retain(|_, value| !value.is_null() && value.as_array().is_none_or(|all| !all.is_empty()));
    if !message.get("role").is_some_and(Value::is_string) {
        return Err(invalid("needs a `role`"));
    }
    match message.get("content") {
        Some(Value::String(_)) => {}
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| {
                let kind = part["type"].as_str().unwrap_or("text");
                let text = match kind {
                    "text" | "input_text" | "output_text" => {
                        part.as_str().or(part["text"].as_str())
                    }
                    "refusal" => part["refusal"].as_str(),
                    _ => return Err(unsupported("messages", &format!("`{kind}` content"))),
                };
                text.ok_or_else(|| invalid("has a part without its `text`"))
            });
            message["content"] = texts.collect::<Result<Vec<_>, _>>()?.join("\n").into();
        }
        Some(_) => return Err(invalid("needs a string or a list of parts as its `content`")),
        None => drop(message.insert("content".to_owned(), "".into())),
    }
    if let Some(reasoning) = message.get("reasoning").cloned() {
        message.entry("reasoning_content").or_insert(reasoning);
    }
    if let Some(calls) = message.get_mut("tool_calls") {
        for call in calls.as_array_mut().ok_or_else(|| invalid("needs a list as `tool_calls`"))? {
            let function = call.get_mut("function").and_then(Value::as_object_mut);
            let function =
                function.ok_or_else(|| invalid("has a tool call without a `function`"))?;
            let arguments = function.entry("arguments").or_insert(Value::Null);
            // A model's broken or cut-off call stays in the history, so refusing it would fail
            // every later turn. As in vLLM, it reads as having no arguments.
            if !arguments.is_object() {
                let parsed = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
                *arguments = Value::Object(parsed.unwrap_or_default());
            }
        }
    }
    Ok(())
}
