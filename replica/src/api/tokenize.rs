//! `/tokenize` and `/detokenize`.

use plimsoll_protocol::ApiError;
use plimsoll_settings::ByteSize;
use serde::Serialize;
use serde_json::json;

use super::fields::{Fields, MAX_VALUES};
use super::prompts::{Fitter, Input, Side, check_ids, inputs};
use super::{Model, Reply, chat, messages};

/// A text may be one word to the tokenizer, which takes tens of times its size in memory and keeps
/// that for reuse.
const MAX_BYTES_BEYOND_CONTEXT: usize = 4 << 20;

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

/// Gives the tokens that chat or completions would use for the same body.
pub fn tokenize(model: &Model, fields: &Fields) -> Result<Reply, ApiError> {
    let tokenizer = model.tokenizer()?;
    let (field, input, max_tokens) = if fields.raw("messages").is_some() {
        let template = model.template()?;
        let prompt = template.render(messages::conversation(template, fields)?)?;
        ("messages", Input::Text(prompt), chat::max_tokens(fields)?)
    } else {
        let prompt = inputs(fields, "prompt", 1)?.swap_remove(0);
        ("prompt", prompt, fields.get("max_tokens")?)
    };
    let room = model.engine.max_tokens.saturating_sub(max_tokens.unwrap_or(1).max(1));
    let fitter = Fitter::new(model, fields, field, room, Side::Left)?;
    match &input {
        Input::Text(_) if fitter.truncates() => {}
        Input::Text(text) => refuse_huge(model, field, text)?,
        Input::Tokens(tokens) => check_ids(model, field, tokens.iter().copied())?,
    }
    let tokens = fitter.unchecked_tokens(input)?;
    if tokens.len() > MAX_VALUES {
        return Err(too_many_tokens(field));
    }
    let spellings =
        || tokens.iter().map(|&id| tokenizer.spelling(id).unwrap_or_default()).collect();
    let token_strs = fields.flag("return_token_strs", false)?.then(spellings);
    let (count, max_model_len) = (tokens.len(), model.engine.max_tokens);
    Ok(Reply::json(&Tokenized { count, max_model_len, tokens, token_strs }))
}

fn refuse_huge(model: &Model, field: &str, text: &str) -> Result<(), ApiError> {
    let tokenizer = model.tokenizer()?;
    if text.len() > MAX_BYTES_BEYOND_CONTEXT
        && tokenizer.excerpt(text, model.engine.max_tokens, false)?.is_some()
    {
        let limit = ByteSize(MAX_BYTES_BEYOND_CONTEXT);
        let message = format!("The text is too long for the model, and is over {limit}.");
        return Err(ApiError::invalid(field, message));
    }
    Ok(())
}

fn too_many_tokens(field: &str) -> ApiError {
    ApiError::invalid(field, format!("The text has over {MAX_VALUES} tokens."))
}

pub fn detokenize(model: &Model, fields: &Fields) -> Result<Reply, ApiError> {
    let tokens: Vec<u32> = fields.require("tokens")?;
    check_ids(model, "tokens", tokens.iter().copied())?;
    Ok(Reply::json(&json!({"prompt": model.tokenizer()?.decode(&tokens)?})))
}
