//! The checkpoint's tokenizer, without the padding and truncation that its file may switch on.

use anyhow::anyhow;
use plimsoll_protocol::ApiError;
use serde_json::Value;
use tokenizers::{DecodeOptions, EncodeOptions, Inputs, TruncationDirection, TruncationParams};

use super::Vocabulary;

/// Up to this size a text is always tokenised whole, so that a refusal can give its exact length.
const ALWAYS_COUNTED_BYTES: usize = 1 << 20;
/// Cutting a text changes the tokens next to the cut, so this many of each piece are not counted.
const BOUNDARY_TOKENS: usize = 256;
/// A huge text is counted in pieces of this size.
const PIECE_BYTES: usize = 256 << 10;

pub struct Tokenizer(tokenizers::Tokenizer);

pub struct Encoded {
    pub ids: Vec<u32>,
    /// Which text of a pair each token is from. Empty if all are from the first.
    pub type_ids: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Truncation {
    pub max_tokens: usize,
    pub keep_end: bool,
}

impl Truncation {
    pub fn apply(self, ids: &mut Vec<u32>) {
        if self.keep_end {
            ids.drain(..ids.len().saturating_sub(self.max_tokens));
        }
        ids.truncate(self.max_tokens);
    }
}

impl Tokenizer {
    /// `definition` is in the format of `tokenizer.json`.
    pub fn new(mut definition: Value) -> anyhow::Result<Self> {
        tokenizers::canonicalize_value(&mut definition)?;
        let canonical = definition.to_string();
        drop(definition);
        tokenizers::from_json(&canonical).map(Self).map_err(|error| anyhow!("{error}"))
    }

    pub fn vocabulary(&self) -> Vocabulary {
        Vocabulary::of(&self.0)
    }

    /// Encodes one text or one pair. Truncation keeps the special tokens that are added.
    pub fn encode(
        &self,
        input: impl Into<Inputs>,
        add_special_tokens: bool,
        truncation: Option<Truncation>,
    ) -> Result<Encoded, ApiError> {
        let options =
            EncodeOptions::default().with_add_special_tokens(add_special_tokens).without_padding();
        let options = match truncation {
            Some(Truncation { max_tokens, keep_end }) => {
                let direction =
                    if keep_end { TruncationDirection::Left } else { TruncationDirection::Right };
                options.with_truncation(TruncationParams::new(max_tokens).with_direction(direction))
            }
            None => options.without_truncation(),
        };
        let encodings = self.0.encode(input, &options).wait();
        let encodings = encodings.map_err(|error| {
            ApiError::new(400, format!("The text cannot be tokenised: {error}"))
        })?;
        Ok(Encoded {
            ids: encodings[0].ids().to_vec(),
            type_ids: encodings[0].type_ids().unwrap_or_default().to_vec(),
        })
    }

    /// The start or end of a huge text, if that alone is sure to have over `tokens` tokens.
    /// Tokenising can take 50 times a text's size in memory, so it is counted a piece at a time.
    pub fn excerpt<'t>(
        &self,
        text: &'t str,
        tokens: usize,
        from_end: bool,
    ) -> Result<Option<&'t str>, ApiError> {
        let (mut unread, mut counted) = (text, 0);
        while text.len() > ALWAYS_COUNTED_BYTES && unread.len() > PIECE_BYTES {
            let piece;
            if from_end {
                (unread, piece) =
                    unread.split_at(unread.ceil_char_boundary(unread.len() - PIECE_BYTES));
            } else {
                (piece, unread) = unread.split_at(unread.floor_char_boundary(PIECE_BYTES));
            }
            counted += self.encode(piece, false, None)?.ids.len().saturating_sub(BOUNDARY_TOKENS);
            if counted > tokens {
                let read =
                    if from_end { unread.len()..text.len() } else { 0..text.len() - unread.len() };
                return Ok(Some(&text[read]));
            }
        }
        Ok(None)
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String, ApiError> {
        let text = self.0.decode(ids, &DecodeOptions::keep_specials());
        text.map_err(|error| ApiError::new(400, format!("The tokens cannot be decoded: {error}")))
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.0.token_to_id(spelling)
    }

    pub fn spelling(&self, id: u32) -> Option<String> {
        self.0.id_to_token(id)
    }
}
