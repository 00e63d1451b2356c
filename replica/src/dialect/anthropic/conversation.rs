//! Translates `system` and `messages` to the messages that chat templates read.
//!
//! Nothing is moved, so the prompt of one turn is the start of the next turn's.

use plimsoll_protocol::{ApiError, is_billing_header};
use serde::Deserialize;
use serde_json::{Value, json};

use super::content::{BodyPath, InputBlock, ResultStatus, ToolResult, for_each_block};
use super::tools::Toolbox;
use super::{OutputConfig, WORDING, thinking};
use crate::dialect::fields::BodyFields;
use crate::inference::MAX_MESSAGES;
use crate::text::{TemplateMessage, template_message};

const SYSTEM: &str = "system";
/// Between blocks of text. The assistant's have none, since they are pieces of what it wrote.
const PARAGRAPH: &str = "\n\n";

#[derive(Deserialize)]
struct InputMessage {
    role: Role,
    #[serde(default)]
    content: Value,
    /// This and `output_config` belong to system messages.
    clear_at: Option<ClearAt>,
    output_config: Option<OutputConfig>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Role {
    User,
    Assistant,
    System,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ClearAt {
    NextUserMessage,
    Never,
}

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<TemplateMessage>,
    /// The last message is the assistant's, and the model is to go on with it.
    pub has_prefill: bool,
    /// The latest effort that a system message set.
    pub effort: Option<String>,
}

impl Conversation {
    /// Tools that the messages load, add or remove are changed in `toolbox`.
    pub fn read(fields: &BodyFields, toolbox: &mut Toolbox) -> Result<Self, ApiError> {
        let mut conversation = Self::default();
        let system = fields.get(SYSTEM)?.unwrap_or_default();
        for_each_block(system, &BodyPath::Field(SYSTEM), |block, path| match block {
            InputBlock::Text { text } if is_billing_header(text.as_bytes()) => Ok(()),
            block => conversation.push(Role::System, block, path, toolbox),
        })?;

        let list = BodyPath::Field(WORDING.input);
        let messages: Vec<InputMessage> = fields.list(WORDING.input, MAX_MESSAGES)?;
        let last_user = messages.iter().rposition(|message| message.role == Role::User);
        for (index, message) in messages.into_iter().enumerate() {
            let InputMessage { role, content, clear_at, output_config } = message;
            let path = BodyPath::Index(&list, index);
            if let Some(effort) = output_config.and_then(|config| config.effort) {
                conversation.effort = Some(effort);
            } else if content.is_null() {
                return Err(path.invalid("needs a `content`"));
            }
            if clear_at == Some(ClearAt::NextUserMessage) && Some(index) < last_user {
                continue;
            }
            // A message without blocks still takes its turn.
            if role != Role::System && content.as_array().is_some_and(Vec::is_empty) {
                conversation.turn(role);
            }
            for_each_block(content, &BodyPath::Key(&path, "content"), |block, path| {
                conversation.push(role, block, path, toolbox)
            })?;
        }
        if conversation.messages.iter().all(|message| message["role"] == SYSTEM) {
            return Err(list.invalid("must have at least one message of the user or the assistant"));
        }
        conversation.find_prefill(&list)?;
        Ok(conversation)
    }

    fn push(
        &mut self,
        role: Role,
        block: InputBlock,
        path: &BodyPath,
        toolbox: &mut Toolbox,
    ) -> Result<(), ApiError> {
        match (role, block) {
            (Role::System, InputBlock::Text { text }) if text.is_empty() => {}
            (_, InputBlock::Text { text }) => self.push_text(role, text),
            (Role::Assistant, InputBlock::Thinking { thinking, signature }) => {
                let hidden = signature.as_deref().and_then(thinking::hidden_in);
                let reasoning = hidden.filter(|_| thinking.is_empty()).unwrap_or(thinking);
                let turn = self.turn(role);
                if !reasoning.is_empty() {
                    append(turn.entry("reasoning_content").or_insert("".into()), "", reasoning);
                }
            }
            // Only the provider that wrote it can read it.
            (Role::Assistant, InputBlock::RedactedThinking) => drop(self.turn(role)),
            (Role::Assistant, InputBlock::ToolUse { id, name, input }) => {
                let function = json!({"name": name, "arguments": input});
                let calls = self.turn(role).entry("tool_calls").or_insert(json!([]));
                if let Value::Array(calls) = calls {
                    calls.push(json!({"id": id, "type": "function", "function": function}));
                }
            }
            (Role::User, InputBlock::ToolResult(result)) => {
                self.messages.push(result_message(result, path, toolbox)?);
            }
            (Role::System, InputBlock::ToolAddition { tool }) => {
                self.push_text(role, toolbox.add(tool, path)?);
            }
            (Role::System, InputBlock::ToolRemoval { tool }) => {
                self.push_text(role, toolbox.remove(tool, path)?);
            }
            _ => {
                return Err(
                    path.invalid(format!("has a `type` that the {} cannot send", role.name()))
                );
            }
        }
        // Each result is a message of its own, so they could outnumber the request's messages.
        if self.messages.len() > MAX_MESSAGES {
            return Err(
                path.invalid(format!("is past the limit of {MAX_MESSAGES} messages and results"))
            );
        }
        Ok(())
    }

    fn push_text(&mut self, role: Role, text: String) {
        let separator = if role == Role::Assistant { "" } else { PARAGRAPH };
        append(&mut self.turn(role)["content"], separator, text);
    }

    /// The message that takes the next block of `role`. Messages in a row from one role are one turn.
    fn turn(&mut self, role: Role) -> &mut TemplateMessage {
        if self.messages.last().is_none_or(|last| last["role"] != role.name()) {
            self.messages.push(template_message(role.name(), ""));
        }
        self.messages.last_mut().expect("one was just added")
    }

    fn find_prefill(&mut self, list: &BodyPath) -> Result<(), ApiError> {
        let empty = template_message("assistant", "");
        if self.messages.len() > 1 {
            self.messages.pop_if(|last| *last == empty);
        }
        let last = self.messages.last().filter(|last| last["role"] == "assistant");
        if last.is_some_and(|last| last.contains_key("tool_calls")) {
            return Err(list.invalid("ends with a `tool_use` block that has no `tool_result`"));
        }
        self.has_prefill = last.is_some();
        Ok(())
    }
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::System => SYSTEM,
        }
    }
}

fn result_message(
    result: ToolResult,
    path: &BodyPath,
    toolbox: &mut Toolbox,
) -> Result<TemplateMessage, ApiError> {
    let mut message = template_message("tool", "");
    for_each_block(result.content, &BodyPath::Key(path, "tool_result.content"), |block, path| {
        let text = match block {
            InputBlock::Text { text } => text,
            InputBlock::ToolReference { tool_name } => toolbox.load(&tool_name, path)?,
            _ => return Err(path.invalid("has a `type` that a tool's result cannot hold")),
        };
        append(&mut message["content"], PARAGRAPH, text);
        Ok(())
    })?;
    // Templates have no place for the flag, so the text must say it.
    if let Value::String(text) = &mut message["content"]
        && (result.is_error == Some(true) || result.status == Some(ResultStatus::Failed))
        && !text.starts_with("Error")
    {
        text.insert_str(0, "Error: ");
    }
    message.insert("tool_call_id".to_owned(), result.tool_use_id.into());
    Ok(message)
}

fn append(text: &mut Value, separator: &str, more: String) {
    match text {
        Value::String(text) if !text.is_empty() => text.extend([separator, &more]),
        _ => *text = more.into(),
    }
}
