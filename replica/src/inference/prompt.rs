//! Tokenises prompts, and truncates or refuses those that are longer than the model's context.

use plimsoll_protocol::ApiError;

use super::errors::{ContextOverflow, PromptLength, Wording};
use super::model::ServedModel;
use super::request::{PromptInput, TokenizeOptions};
use crate::text::{Encoded, Truncation};

/// A query is tokenised once for each document, so it has a limit of its own.
const MAX_QUERY_BYTES: usize = 64 << 10;

/// Tokenises the prompts of one request.
pub struct PromptTokenizer<'a> {
    model: &'a ServedModel,
    wording: &'a Wording,
    add_special_tokens: bool,
    truncation: Option<Truncation>,
}

impl<'a> PromptTokenizer<'a> {
    /// If the request asks for truncation but gives no length, a prompt is cut so that the context
    /// has room for `output_tokens` more.
    pub fn new(
        model: &'a ServedModel,
        options: TokenizeOptions,
        output_tokens: usize,
        wording: &'a Wording,
    ) -> Self {
        let room = model.max_tokens().saturating_sub(output_tokens);
        let truncation = options.truncate.map(|truncate| Truncation {
            max_tokens: truncate.max_tokens.unwrap_or(room),
            keep_end: truncate.keep_end,
        });
        let add_special_tokens = options.add_special_tokens.unwrap_or(true);
        Self { model, wording, add_special_tokens, truncation }
    }

    /// Tokens that the model can take: at least one, all in its vocabulary, and not too many.
    pub fn tokens(&self, input: PromptInput) -> Result<Vec<u32>, ApiError> {
        if let PromptInput::Text(text) = &input {
            self.refuse_huge(text)?;
        }
        let tokens = self.unchecked_tokens(input)?;
        self.check(&tokens)?;
        Ok(tokens)
    }

    /// Like [`Self::tokens`], whether or not the model can take them.
    pub fn unchecked_tokens(&self, input: PromptInput) -> Result<Vec<u32>, ApiError> {
        Ok(match input {
            PromptInput::Text(text) => {
                let text = self.pre_truncate(&text, 0)?;
                self.model.tokenizer()?.encode(text, self.add_special_tokens, self.truncation)?.ids
            }
            PromptInput::Tokens(mut tokens) => {
                if let Some(truncation) = self.truncation {
                    truncation.apply(&mut tokens);
                }
                tokens
            }
        })
    }

    /// The query joined to each document, as a reranker takes them.
    pub fn pairs(&self, query: &str, documents: &[String]) -> Result<Vec<Encoded>, ApiError> {
        if query.len() > MAX_QUERY_BYTES {
            let (field, bytes) = (self.wording.query, query.len());
            let message =
                format!("`{field}` has {bytes} bytes, and the limit is {MAX_QUERY_BYTES}.");
            return Err(ApiError::invalid(field, message));
        }
        let tokenizer = self.model.tokenizer()?;
        let pairs = documents.iter().map(|document| {
            self.refuse_huge(document)?;
            // Truncation cuts the longer text of a pair first, so the document must stay the longer.
            // The query has at most as many tokens as bytes.
            let pair = (query, self.pre_truncate(document, query.len())?);
            let pair = tokenizer.encode(pair, self.add_special_tokens, self.truncation)?;
            self.check(&pair.ids)?;
            Ok(pair)
        });
        pairs.collect()
    }

    pub fn too_long(&self, length: PromptLength) -> ApiError {
        let (field, limit) = (self.wording.input, self.model.max_tokens());
        (self.wording.context_overflow)(ContextOverflow { field, limit, length })
    }

    /// Drops most of what truncation would drop from a huge text, to save tokenising it. The rest
    /// has at least `spare` tokens more than truncation keeps.
    fn pre_truncate<'t>(&self, text: &'t str, spare: usize) -> Result<&'t str, ApiError> {
        let Some(Truncation { max_tokens, keep_end }) = self.truncation else { return Ok(text) };
        Ok(self.model.tokenizer()?.excerpt(text, max_tokens + spare, keep_end)?.unwrap_or(text))
    }

    /// Refuses a huge text as soon as its start is over the context length.
    fn refuse_huge(&self, text: &str) -> Result<(), ApiError> {
        if self.truncation.is_none() && self.model.is_huge_and_too_long(text)? {
            return Err(self.too_long(PromptLength::Uncounted { bytes: text.len() }));
        }
        Ok(())
    }

    fn check(&self, tokens: &[u32]) -> Result<(), ApiError> {
        let field = self.wording.input;
        if tokens.is_empty() {
            return Err(ApiError::invalid(field, format!("`{field}` is empty.")));
        }
        if tokens.len() > self.model.max_tokens() {
            return Err(self.too_long(PromptLength::Tokens(tokens.len())));
        }
        self.model.check_tokens(field, tokens.iter().copied())
    }
}
