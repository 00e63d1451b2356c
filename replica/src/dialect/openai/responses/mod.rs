//! The codec of `/v1/responses`.
//!
//! Decoding reads the request's items (`input`), joins them to what the store holds
//! (`conversation`), and rewrites them as a chat (`messages`, `tools`). Encoding gathers the events
//! into items again (`output`), inside a response object (`response`). `stored` serves the routes
//! of a stored response.

mod conversation;
mod custom_input;
mod echo;
mod events;
mod input;
mod item_json;
mod lark;
mod messages;
mod output;
mod response;
mod stored;
mod text_logprobs;
mod tool_choice;
mod tools;

use plimsoll_protocol::{ApiError, Route};
use serde::Deserialize;

use super::chat::chat_input_of;
use super::logprobs::TokenFormatter;
use super::request::decode_common;
use super::structured::{ResponseFormat, check_size};
use crate::dialect::context::DecodeContext;
use crate::dialect::fields::BodyFields;
use crate::inference::{GenerationInput, GenerationRequest, ServedModel, Wording};
use crate::inference::{MAX_TOP_LOGPROBS, unsupported};
use crate::store::ResponseKey;
use crate::text::OutputShape;
use conversation::Conversation;
use echo::RequestEcho;
use output::OutputBuilder;
use response::{PendingTurn, ResponsesEncoder};
pub use stored::serve_stored;
use text_logprobs::TextLogprobs;
use tools::ToolSet;

const WORDING: Wording = Wording {
    input: "input",
    max_tokens: "max_output_tokens",
    shape: "text.format",
    ..super::WORDING
};

/// Fields that OpenAI or the chat route honours and this route does not, each with its neutral value.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("background", ""),
    ("context_management", ""),
    ("conversation", ""),
    ("echo", ""),
    ("include_reasoning", "true"),
    ("moderation", ""),
    ("n", "1"),
    ("previous_input_messages", ""),
    ("prompt", ""),
    ("return_token_ids", ""),
];

/// An id is repeated in each item's, and so in most events.
const MAX_ID_BYTES: usize = 128;

#[derive(Deserialize, Default)]
struct ReasoningOptions {
    context: Option<String>,
    effort: Option<String>,
    mode: Option<String>,
}

#[derive(Deserialize, Default)]
struct TextOptions {
    format: Option<ResponseFormat>,
}

#[derive(Deserialize, Default)]
struct CacheOptions {
    prewarm: Option<bool>,
}

pub fn decode(
    model: &ServedModel,
    fields: &BodyFields,
    context: &mut DecodeContext,
) -> Result<(GenerationRequest, ResponsesEncoder), ApiError> {
    fields.refuse(UNSUPPORTED)?;
    if fields.get::<CacheOptions>("prompt_cache_options")?.unwrap_or_default().prewarm == Some(true)
    {
        return Err(unsupported("prompt_cache_options", "`prompt_cache_options.prewarm`"));
    }
    let id = response_id(fields, context)?;
    let tools = ToolSet::decode(fields)?;
    let options = tool_choice::tool_options(fields, tools.functions, &tools.names)?;
    let conversation = Conversation::gather(&model.responses, fields, &id, context)?;
    let mut messages = messages::from_items(fields.get("instructions")?, conversation.items())?;
    let reasoning = reasoning_options(fields)?;
    if reasoning.context.as_deref() == Some("current_turn") {
        messages::clear_earlier_reasoning(&mut messages);
    }
    let chat = chat_input_of(fields, messages, tools.described, reasoning.effort)?;

    let mut request =
        decode_common(model, fields, GenerationInput::Chat(chat.into(), options), WORDING)?;
    if let Some(shape) = text_shape(fields)?
        && request.shape.replace(shape).is_some()
    {
        let (ours, other) = (WORDING.shape, request.wording.shape);
        return Err(ApiError::invalid(other, format!("Give `{ours}` or `{other}`, not both.")));
    }
    request.stop.max_tokens = fields.in_range(WORDING.max_tokens, 1..)?;
    let include: Vec<String> = fields.get("include")?.unwrap_or_default();
    let includes = |name: &str| include.iter().any(|included| included == name);
    let top = fields.in_range("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let mut logprobs = None;
    if top > 0 || includes("message.output_text.logprobs") {
        request.output.logprobs = Some(top);
        context.repeat_logprobs();
        logprobs = Some(TextLogprobs::new(model, TokenFormatter::new(model, fields)?));
    }

    let identity = context.identity();
    let echo = RequestEcho::new(model, fields, &id, identity.created, &tools.offered)?;
    let pending = fields.flag("store", true)?.then(|| PendingTurn {
        store: model.responses.clone(),
        key: ResponseKey { owner: context.caller.identity, id: id.clone() },
        conversation,
    });
    let encodes_reasoning = includes("reasoning.encrypted_content");
    let output = OutputBuilder::new(id, identity.clone(), tools.names, logprobs, encodes_reasoning);
    Ok((request, ResponsesEncoder::new(echo, output, pending)))
}

/// As in vLLM, `request_id` chooses the id. A proxy uses that to make ids that name their replica.
fn response_id(fields: &BodyFields, context: &mut DecodeContext) -> Result<String, ApiError> {
    if let Some(id) = fields.get::<String>("request_id")? {
        if id.len() > MAX_ID_BYTES || !Route::is_response_id(&id) {
            let message =
                format!("`request_id` must be 1 to {MAX_ID_BYTES} letters, digits, `_` and `-`.");
            return Err(ApiError::invalid("request_id", message));
        }
        context.choose_id(id);
    }
    Ok(context.identity().response_id("resp_"))
}

fn reasoning_options(fields: &BodyFields) -> Result<ReasoningOptions, ApiError> {
    let options: ReasoningOptions = fields.get("reasoning")?.unwrap_or_default();
    match options.mode.as_deref().filter(|&mode| mode != "standard") {
        Some(mode) => Err(unsupported("reasoning", &format!("a `reasoning.mode` of `{mode}`"))),
        None => Ok(options),
    }
}

fn text_shape(fields: &BodyFields) -> Result<Option<OutputShape>, ApiError> {
    check_size(fields, "text")?;
    let format = fields.get::<TextOptions>("text")?.unwrap_or_default().format;
    format.map_or(Ok(None), |format| format.shape(WORDING.shape, "schema"))
}
