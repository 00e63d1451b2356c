//! Encodes events as the choices of a chat completion: content, reasoning and tool calls.

use std::sync::Arc;

use serde::Serialize;

use crate::dialect::identity::ResponseIdentity;
use crate::dialect::openai::envelope::{ChoiceFormat, FinishFields, append_text, merge_field};
use crate::dialect::openai::logprobs::{ChatLogprobs, TokenFormatter};
use crate::inference::{ChoiceEnd, GenerationEvent};
use crate::output::OutputPart;

pub struct ChatFormat {
    formatter: TokenFormatter,
    identity: ResponseIdentity,
    /// The request named the tool to call. Its answer then finishes with `stop`, as at OpenAI.
    names_tool: bool,
    /// Set by a choice's first event, if the request asked for token ids.
    prompt_tokens: Option<Arc<[u32]>>,
}

#[derive(Serialize, Default)]
pub struct ChatChoice {
    index: usize,
    /// A chunk has `delta`, and a whole response has `message`.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<AssistantMessage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<AssistantMessage>,
    logprobs: Option<ChatLogprobs>,
    #[serde(flatten)]
    finish: FinishFields,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize, Default)]
struct AssistantMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Beside reasoning or calls, empty content is left out of a delta, and is null in a message.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<String>>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
}

#[derive(Serialize, Default)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: FunctionCall,
}

#[derive(Serialize, Default)]
struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl ChatFormat {
    pub fn new(formatter: TokenFormatter, identity: ResponseIdentity, names_tool: bool) -> Self {
        Self { formatter, identity, names_tool, prompt_tokens: None }
    }

    fn finish(&self, end: ChoiceEnd) -> FinishFields {
        let chose_to_call = end.called_tools && !self.names_tool;
        FinishFields::new(end.reason, if chose_to_call { "tool_calls" } else { "stop" })
    }
}

impl AssistantMessage {
    fn delta(parts: impl Iterator<Item = OutputPart>, call_id: impl Fn(usize) -> String) -> Self {
        let (mut delta, mut content) = (Self::default(), String::new());
        for part in parts {
            match part {
                OutputPart::Text(text) => append_text(&mut content, text),
                OutputPart::Reasoning(text) => append_text(&mut delta.reasoning, text),
                OutputPart::CallStart { index, name } => delta.add_call(ToolCall {
                    index: Some(index),
                    id: Some(call_id(index)),
                    kind: Some("function"),
                    function: FunctionCall { name: Some(name), arguments: String::new() },
                }),
                OutputPart::CallArguments { index, json } => delta.add_call(ToolCall {
                    index: Some(index),
                    function: FunctionCall { name: None, arguments: json },
                    ..ToolCall::default()
                }),
            }
        }
        delta.content = (!content.is_empty() || delta.is_plain_text()).then_some(Some(content));
        delta
    }

    /// An entry without an id continues the call before it.
    fn add_call(&mut self, entry: ToolCall) {
        match self.tool_calls.last_mut() {
            Some(call) if entry.id.is_none() => {
                call.function.arguments += &entry.function.arguments
            }
            _ => self.tool_calls.push(entry),
        }
    }

    fn is_plain_text(&self) -> bool {
        self.reasoning.is_empty() && self.tool_calls.is_empty()
    }
}

impl ChoiceFormat for ChatFormat {
    type ChoiceJson = ChatChoice;
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn opening(&mut self, event: &GenerationEvent) -> Option<ChatChoice> {
        let start = event.start.as_ref()?;
        self.prompt_tokens = start.prompt_tokens.cloned();
        let content = Some(Some(start.echo.to_owned()));
        let delta = AssistantMessage { role: Some("assistant"), content, ..Default::default() };
        Some(ChatChoice { index: event.choice, delta: Some(delta), ..ChatChoice::default() })
    }

    fn prompt_token_ids(&self) -> Option<&[u32]> {
        self.prompt_tokens.as_deref()
    }

    fn chunk(&mut self, event: GenerationEvent) -> ChatChoice {
        let call_id = |index| self.identity.call_id(event.choice, index);
        let scored = event.token.zip(event.logprobs);
        ChatChoice {
            index: event.choice,
            delta: Some(AssistantMessage::delta(event.parts, call_id)),
            message: None,
            logprobs: scored
                .map(|(token, scores)| ChatLogprobs::new(&self.formatter, token, scores)),
            finish: event.end.map(|end| self.finish(end)).unwrap_or_default(),
            token_ids: event
                .token
                .filter(|_| self.prompt_tokens.is_some())
                .map(|token| vec![token]),
        }
    }

    fn merge(whole: &mut ChatChoice, chunk: ChatChoice) {
        let delta = chunk.delta.unwrap_or_default();
        let message = whole.message.get_or_insert_default();
        message.role = message.role.or(delta.role);
        append_text(&mut message.reasoning, delta.reasoning);
        for call in delta.tool_calls {
            message.add_call(ToolCall { index: None, ..call });
        }
        let is_plain_text = message.is_plain_text();
        let content = message.content.get_or_insert_default();
        merge_field(content, delta.content.flatten(), append_text);
        content.take_if(|text| text.is_empty() && !is_plain_text);
        merge_field(&mut whole.logprobs, chunk.logprobs, ChatLogprobs::extend);
        merge_field(&mut whole.token_ids, chunk.token_ids, Vec::extend);
        (whole.index, whole.finish) = (chunk.index, chunk.finish);
    }
}
