//! The codecs of vLLM's `/tokenize` and `/detokenize`.

use plimsoll_protocol::ApiError;
use serde::Serialize;
use serde_json::json;

use super::prompts::{TruncationSide, prompts, tokenize_options};
use super::{WORDING, chat};
use crate::dialect::Payload;
use crate::dialect::fields::BodyFields;
use crate::inference::{self, ServedModel, TokenizeInput};

#[derive(Serialize)]
struct TokenizeResponse {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

/// Gives the tokens that chat or completions would use for the same body.
pub fn tokenize(model: &ServedModel, fields: &BodyFields) -> Result<Payload, ApiError> {
    let tokenizer = model.tokenizer()?;
    let (input, max_tokens, wording) = if fields.raw(chat::WORDING.input).is_some() {
        let may_call = fields.raw(WORDING.tool_choice) != Some(r#""none""#);
        let input = TokenizeInput::Chat { chat: chat::chat_input(fields)?, may_call };
        (input, chat::max_tokens(fields)?, &chat::WORDING)
    } else {
        let prompt = prompts(fields, WORDING.input, 1)?.swap_remove(0);
        (TokenizeInput::Prompt(prompt), fields.get(WORDING.max_tokens)?, &WORDING)
    };
    let options = tokenize_options(model, fields, TruncationSide::Left)?;
    let tokens = inference::tokenize(model, input, options, max_tokens, wording)?;
    let spellings =
        || tokens.iter().map(|&id| tokenizer.spelling(id).unwrap_or_default()).collect();
    let token_strs = fields.flag("return_token_strs", false)?.then(spellings);
    let (count, max_model_len) = (tokens.len(), model.max_tokens());
    Ok(Payload::json(&TokenizeResponse { count, max_model_len, tokens, token_strs }))
}

pub fn detokenize(model: &ServedModel, fields: &BodyFields) -> Result<Payload, ApiError> {
    let tokens: Vec<u32> = fields.require("tokens")?;
    Ok(Payload::json(&json!({"prompt": inference::detokenize(model, "tokens", &tokens)?})))
}
