//! Prompts as text or token ids, alone or in a batch, and the limits on their length.

use plimsoll_protocol::ApiError;
use serde::Deserialize;

use super::Model;
use super::fields::Fields;
use crate::text::{Encoded, Truncation};

/// A query is tokenised once for each document.
const MAX_QUERY_BYTES: usize = 64 << 10;

pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

/// Reads a string, a list of strings, a list of token ids or a list of such lists.
pub fn inputs(fields: &Fields, name: &str, limit: usize) -> Result<Vec<Input>, ApiError> {
    let first_item = fields.raw(name).and_then(|raw| raw.strip_prefix('[')).map(str::trim_start);
    let inputs: Vec<_> = match first_item.and_then(|rest| rest.chars().next()) {
        None => vec![Input::Text(fields.require(name)?)],
        Some('"') => fields.list(name, limit)?.into_iter().map(Input::Text).collect(),
        Some('[') => fields.list(name, limit)?.into_iter().map(Input::Tokens).collect(),
        Some(_) => vec![Input::Tokens(fields.require(name)?)],
    };
    Ok(inputs)
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Left,
    Right,
}

/// Turns one field's inputs into tokens that fit the model.
pub struct Fitter<'a> {
    model: &'a Model,
    field: &'a str,
    add_special_tokens: bool,
    truncation: Option<Truncation>,
}

impl<'a> Fitter<'a> {
    /// `room` is what `truncate_prompt_tokens: -1` stands for, and `cut` the side that it cuts.
    pub fn new(
        model: &'a Model,
        fields: &Fields,
        field: &'a str,
        room: usize,
        cut: Side,
    ) -> Result<Self, ApiError> {
        let kept = fields.within("truncate_prompt_tokens", -1..=model.engine.max_tokens as i64)?;
        if kept == Some(0) {
            let message = "`truncate_prompt_tokens` of 0 would leave no prompt.";
            return Err(ApiError::invalid("truncate_prompt_tokens", message));
        }
        let keep_end = fields.get("truncation_side")?.unwrap_or(cut) == Side::Left;
        Ok(Self {
            model,
            field,
            // A chat template writes its own BOS.
            add_special_tokens: fields.flag("add_special_tokens", field != "messages")?,
            truncation: kept.map(|kept| Truncation {
                max_tokens: usize::try_from(kept).unwrap_or(room),
                keep_end,
            }),
        })
    }

    pub fn truncates(&self) -> bool {
        self.truncation.is_some()
    }

    pub fn tokens(&self, input: Input) -> Result<Vec<u32>, ApiError> {
        if let Input::Text(text) = &input {
            self.refuse_huge(text)?;
        }
        let tokens = self.unchecked_tokens(input)?;
        self.check(&tokens)?;
        Ok(tokens)
    }

    /// The same tokens, whether or not the model has room for them.
    pub fn unchecked_tokens(&self, input: Input) -> Result<Vec<u32>, ApiError> {
        Ok(match input {
            Input::Text(text) => {
                let text = self.needed_part(&text, 0)?;
                self.model.tokenizer()?.encode(text, self.add_special_tokens, self.truncation)?.ids
            }
            Input::Tokens(mut tokens) => {
                if let Some(truncation) = self.truncation {
                    truncation.apply(&mut tokens);
                }
                tokens
            }
        })
    }

    /// The query joined to each document.
    pub fn pairs(&self, query: &str, documents: &[String]) -> Result<Vec<Encoded>, ApiError> {
        if query.len() > MAX_QUERY_BYTES {
            let message =
                format!("`query` has {} bytes, and the limit is {MAX_QUERY_BYTES}.", query.len());
            return Err(ApiError::invalid("query", message));
        }
        let tokenizer = self.model.tokenizer()?;
        let pairs = documents.iter().map(|document| {
            self.refuse_huge(document)?;
            // Truncation favours the longer of the two, and a token has at least one byte.
            let pair = (query, self.needed_part(document, query.len())?);
            let pair = tokenizer.encode(pair, self.add_special_tokens, self.truncation)?;
            self.check(&pair.ids)?;
            Ok(pair)
        });
        pairs.collect()
    }

    /// Drops most of what truncation would. What is left has `spare` tokens more than can be kept.
    fn needed_part<'t>(&self, text: &'t str, spare: usize) -> Result<&'t str, ApiError> {
        let Some(Truncation { max_tokens, keep_end }) = self.truncation else { return Ok(text) };
        Ok(self.model.tokenizer()?.excerpt(text, max_tokens + spare, keep_end)?.unwrap_or(text))
    }

    /// Refuses a text that cannot fit without tokenising all of it.
    fn refuse_huge(&self, text: &str) -> Result<(), ApiError> {
        let limit = self.model.engine.max_tokens;
        if !self.truncates() && self.model.tokenizer()?.excerpt(text, limit, false)?.is_some() {
            let size = format!("has at least {} tokens ({} bytes)", limit + 1, text.len());
            return Err(too_long(self.model, self.field, &size));
        }
        Ok(())
    }

    fn check(&self, tokens: &[u32]) -> Result<(), ApiError> {
        if tokens.is_empty() {
            return Err(ApiError::invalid(self.field, format!("`{}` is empty.", self.field)));
        }
        if tokens.len() > self.model.engine.max_tokens {
            return Err(too_long(self.model, self.field, &format!("has {} tokens", tokens.len())));
        }
        check_ids(self.model, self.field, tokens.iter().copied())
    }
}

/// Begins as OpenAI's and vLLM's messages do, because programs match on those words.
pub fn too_long(model: &Model, field: &str, size: &str) -> ApiError {
    let limit = model.engine.max_tokens;
    let message = format!(
        "This model's maximum context length is {limit} tokens. However, your prompt {size}."
    );
    ApiError::invalid(field, message).with_code("context_length_exceeded")
}

pub fn check_ids(
    model: &Model,
    field: &str,
    ids: impl IntoIterator<Item = u32>,
) -> Result<(), ApiError> {
    let size = model.engine.vocabulary_size;
    match ids.into_iter().find(|&id| id as usize >= size) {
        Some(id) => {
            let message =
                format!("`{field}` has token {id}, and the vocabulary has {size} tokens.");
            Err(ApiError::invalid(field, message))
        }
        None => Ok(()),
    }
}
