//! The codecs of Anthropic's Messages API: `/v1/messages` and `/v1/messages/count_tokens`.
//!
//! This file decodes a request's options, and `conversation` its messages. `response` encodes events.

mod blocks;
mod content;
mod conversation;
mod response;
mod thinking;
mod tools;

use plimsoll_protocol::ApiError;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Payload;
use super::context::DecodeContext;
use super::fields::BodyFields;
use super::openai::{self, request::decode_common};
use crate::inference::{self, ChatInput, GenerationInput, GenerationRequest, ServedModel};
use crate::inference::{ContextOverflow, PromptLength, Wording, unsupported};
use crate::inference::{MAX_GRAMMAR_SOURCE_BYTES, grammar_too_large};
use crate::inference::{TokenizeInput, TokenizeOptions, ToolChoice, ToolOptions};
use crate::text::{OutputShape, TemplateInput};
use conversation::Conversation;
use response::MessageEncoder;
use thinking::Thinking;
use tools::Toolbox;

/// The extensions, such as `min_tokens`, keep the names that they have in a chat.
const WORDING: Wording = Wording {
    input: "messages",
    continue_final_message: "messages",
    stop_strings: "stop_sequences",
    explicit_tool_choices: r#"the type "any", "tool" or "none""#,
    context_overflow,
    ..openai::chat::WORDING
};
const OUTPUT_CONFIG: &str = "output_config";

/// Fields that change what the model reads, and that the replica does not honour.
const UNSUPPORTED_INPUT: &[(&str, &str)] =
    &[("chat_template", ""), ("container", ""), ("mcp_servers", "")];
/// The same for what it writes, each with its neutral value. A message has no place for the last four.
const UNSUPPORTED_OUTPUT: &[(&str, &str)] =
    &[("compaction", ""), ("echo", ""), ("logprobs", ""), ("n", "1"), ("return_token_ids", "")];

#[derive(Deserialize, Default)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<OutputFormat>,
    task_budget: Option<Value>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputFormat {
    JsonSchema { schema: Value },
}

pub fn decode(
    model: &ServedModel,
    fields: &BodyFields,
    context: &mut DecodeContext,
) -> Result<(GenerationRequest, MessageEncoder), ApiError> {
    // On this code, Anthropic's tool runners stop asking the server to hold their conversation.
    fields.refuse(&[("thread", "")]).map_err(|it| it.with_code("thread_unsupported_request"))?;
    fields.refuse(UNSUPPORTED_OUTPUT)?;
    if fields.get::<Value>("resumption")?.is_some_and(|it| it["type"] != "disabled") {
        return Err(unsupported("resumption", "`resumption`"));
    }
    let max_tokens: usize = fields.require(WORDING.max_tokens)?;
    let thinking = Thinking::read(fields)?;
    let (chat, tools) = chat_input(fields, thinking)?;
    let has_prefill = chat.conversation.continue_final_message;
    let mut request =
        decode_common(model, fields, GenerationInput::Chat(chat.into(), tools), WORDING)?;
    if let Some((field, schema)) = output_schema(fields)? {
        if request.shape.replace(OutputShape::Json(schema)).is_some() {
            let message = format!("Give `{field}` or `{}`, not both.", request.wording.shape);
            return Err(ApiError::invalid(field, message));
        }
        request.wording.shape = field;
    }
    // The grammar would start at the end of the text that is given, and not at its start.
    if has_prefill && request.shape.is_some() {
        let field = request.wording.shape;
        return Err(unsupported(field, &format!("`{field}` after a final assistant message")));
    }
    // Agents ask for more than a small context holds. As at Anthropic, the answer then ends with it.
    request.stop.default_max_tokens = Some(max_tokens);
    request.stop.max_tokens = (max_tokens == 0).then_some(0);
    if let Some(tokens) = thinking::budget(fields)? {
        request.stop.max_reasoning_tokens = Some(tokens);
    }
    request.output.hide_reasoning = thinking == Thinking::Disabled;
    Ok((request, MessageEncoder::new(model, context.identity(), thinking, max_tokens)))
}

pub fn count_tokens(model: &ServedModel, fields: &BodyFields) -> Result<Payload, ApiError> {
    let (chat, tools) = chat_input(fields, Thinking::read(fields)?)?;
    let input = TokenizeInput::Chat { chat, may_call: tools.choice != ToolChoice::Never };
    let tokens = inference::tokenize(model, input, TokenizeOptions::default(), None, &WORDING)?;
    Ok(Payload::json(&json!({"input_tokens": tokens.len()})))
}

fn chat_input(
    fields: &BodyFields,
    thinking: Thinking,
) -> Result<(ChatInput, ToolOptions), ApiError> {
    fields.refuse(UNSUPPORTED_INPUT)?;
    let config: OutputConfig = fields.get(OUTPUT_CONFIG)?.unwrap_or_default();
    if config.task_budget.is_some() {
        return Err(unsupported(OUTPUT_CONFIG, &format!("`{OUTPUT_CONFIG}.task_budget`")));
    }
    let mut toolbox = Toolbox::read(fields)?;
    let tools = toolbox.take_listed();
    let Conversation { mut messages, has_prefill, effort } =
        Conversation::read(fields, &mut toolbox)?;
    thinking::clear_old(fields, &mut messages)?;
    let conversation = TemplateInput {
        messages,
        tools,
        variables: fields.get("chat_template_kwargs")?.unwrap_or_default(),
        add_generation_prompt: !has_prefill,
        continue_final_message: has_prefill,
        time: None,
    };
    let reasoning_effort = effort.or(config.effort).filter(|_| thinking.is_on());
    let chat = ChatInput { conversation, thinking: Some(thinking.is_on()), reasoning_effort };
    Ok((chat, toolbox.into_options(fields)?))
}

/// The schema that the answer must fit, and its field. `output_format` is the older place for it.
fn output_schema(fields: &BodyFields) -> Result<Option<(&'static str, Value)>, ApiError> {
    let (field, format) = match fields.get(OUTPUT_CONFIG)? {
        Some(OutputConfig { format: Some(format), .. }) => (OUTPUT_CONFIG, Some(format)),
        _ => ("output_format", fields.get("output_format")?),
    };
    if fields.raw(field).is_some_and(|raw| raw.len() > MAX_GRAMMAR_SOURCE_BYTES) {
        return Err(grammar_too_large(field));
    }
    Ok(format.map(|OutputFormat::JsonSchema { schema }| (field, schema)))
}

/// Claude Code compacts its history on exactly these words, by as much as the numbers call for.
fn context_overflow(ContextOverflow { field, limit, length }: ContextOverflow) -> ApiError {
    let (tokens, note) = match length {
        PromptLength::Tokens(tokens) => (tokens, ""),
        PromptLength::WithOutput { prompt, output } => (prompt + output, ", with the answer"),
        PromptLength::Uncounted { .. } => (limit + 1, ", and the rest was not counted"),
    };
    let message = format!("prompt is too long: {tokens} tokens > {limit} maximum{note}");
    ApiError::invalid(field, message).with_code("context_length_exceeded")
}
