//! Decodes prompts, and the fields that say how to tokenise them.

use plimsoll_protocol::ApiError;
use serde::Deserialize;

use crate::dialect::fields::BodyFields;
use crate::inference::{PromptInput, ServedModel, TokenizeOptions, TruncateOptions};

/// The end of a prompt that truncation cuts.
#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum TruncationSide {
    Left,
    Right,
}

/// Reads a string, a list of strings, a list of token ids or a list of such lists.
pub fn prompts(
    fields: &BodyFields,
    name: &str,
    limit: usize,
) -> Result<Vec<PromptInput>, ApiError> {
    let first_item = fields.raw(name).and_then(|raw| raw.strip_prefix('[')).map(str::trim_start);
    Ok(match first_item.and_then(|rest| rest.chars().next()) {
        None => vec![PromptInput::Text(fields.require(name)?)],
        Some('"') => fields.list(name, limit)?.into_iter().map(PromptInput::Text).collect(),
        Some('[') => fields.list(name, limit)?.into_iter().map(PromptInput::Tokens).collect(),
        Some(_) => vec![PromptInput::Tokens(fields.require(name)?)],
    })
}

pub fn tokenize_options(
    model: &ServedModel,
    fields: &BodyFields,
    default_side: TruncationSide,
) -> Result<TokenizeOptions, ApiError> {
    const KEPT: &str = "truncate_prompt_tokens";
    // -1 keeps as many tokens as fit.
    let kept = fields.in_range(KEPT, -1..=model.max_tokens() as i64)?;
    if kept == Some(0) {
        return Err(ApiError::invalid(KEPT, format!("`{KEPT}` of 0 would leave no prompt.")));
    }
    let keep_end = fields.get("truncation_side")?.unwrap_or(default_side) == TruncationSide::Left;
    Ok(TokenizeOptions {
        add_special_tokens: fields.get("add_special_tokens")?,
        truncate: kept.map(|kept| TruncateOptions { max_tokens: kept.try_into().ok(), keep_end }),
    })
}
