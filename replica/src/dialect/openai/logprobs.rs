//! Log-probabilities in the two shapes that chat and completions give them. Tokens are kept as ids
//! until they are serialised, since their text takes ten times the memory.

use std::borrow::Cow;
use std::sync::Arc;

use plimsoll_protocol::ApiError;
use serde::ser::{SerializeMap, SerializeStruct};
use serde::{Serialize, Serializer};

use crate::dialect::fields::BodyFields;
use crate::engine::Logprobs;
use crate::inference::ServedModel;
use crate::text::Vocabulary;

/// JSON has no infinity, so OpenAI writes this for the logarithm of zero.
const MIN_LOGPROB: f32 = -9999.0;

/// Writes tokens as a request wants them: as text, or as `token_id:N`.
#[derive(Clone)]
pub struct TokenFormatter {
    vocabulary: Arc<Vocabulary>,
    as_ids: bool,
}

impl TokenFormatter {
    pub fn new(model: &ServedModel, fields: &BodyFields) -> Result<Self, ApiError> {
        let as_ids = fields.flag("return_tokens_as_token_ids", false)?;
        Ok(Self { vocabulary: model.vocabulary.clone(), as_ids })
    }

    fn format(&self, id: u32) -> Cow<'_, str> {
        if self.as_ids { format!("token_id:{id}").into() } else { self.vocabulary.text(id) }
    }
}

/// A JSON list of an iterator's items.
struct JsonList<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for JsonList<I> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.clone())
    }
}

pub struct ChatLogprobs {
    formatter: TokenFormatter,
    positions: Vec<(u32, Logprobs)>,
}

#[derive(Serialize)]
struct ScoredToken<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
}

#[derive(Serialize)]
struct ChatPosition<'a, T> {
    #[serde(flatten)]
    chosen: ScoredToken<'a>,
    top_logprobs: T,
}

impl ChatLogprobs {
    pub fn new(formatter: &TokenFormatter, token: u32, scores: Logprobs) -> Self {
        Self { formatter: formatter.clone(), positions: vec![(token, scores)] }
    }

    pub fn extend(&mut self, more: Self) {
        self.positions.extend(more.positions);
    }

    /// The list of positions.
    pub fn content(&self) -> impl Serialize {
        let scored = |(id, logprob): (u32, f32)| ScoredToken {
            token: self.formatter.format(id),
            logprob: logprob.max(MIN_LOGPROB),
            bytes: self.formatter.vocabulary.bytes(id),
        };
        JsonList(self.positions.iter().map(move |(token, scores)| ChatPosition {
            chosen: scored((*token, scores.logprob)),
            top_logprobs: JsonList(scores.top.iter().copied().map(scored)),
        }))
    }
}

impl Serialize for ChatLogprobs {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map([("content", self.content())])
    }
}

pub struct CompletionLogprobs {
    formatter: TokenFormatter,
    positions: Vec<CompletionPosition>,
}

struct CompletionPosition {
    offset: usize,
    token: u32,
    scores: Option<Logprobs>,
}

impl CompletionLogprobs {
    pub fn new(formatter: &TokenFormatter) -> Self {
        Self { formatter: formatter.clone(), positions: Vec::new() }
    }

    /// Appends a token that starts `offset` characters into the text, and moves `offset` past it.
    pub fn add(&mut self, offset: &mut usize, token: u32, scores: Option<Logprobs>) {
        self.positions.push(CompletionPosition { offset: *offset, token, scores });
        *offset += self.formatter.format(token).chars().count();
    }

    pub fn extend(&mut self, more: Self) {
        self.positions.extend(more.positions);
    }
}

impl Serialize for CompletionLogprobs {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let (formatter, all) = (&self.formatter, || self.positions.iter());
        let logprobs = all().map(|at| Some(at.scores.as_ref()?.logprob.max(MIN_LOGPROB)));
        let top = all().map(|at| {
            Some(TopLogprobs { formatter, token: at.token, scores: at.scores.as_ref()? })
        });
        let mut lists = out.serialize_struct("CompletionLogprobs", 4)?;
        lists.serialize_field("text_offset", &JsonList(all().map(|at| at.offset)))?;
        lists.serialize_field("token_logprobs", &JsonList(logprobs))?;
        lists.serialize_field("tokens", &JsonList(all().map(|at| formatter.format(at.token))))?;
        lists.serialize_field("top_logprobs", &JsonList(top))?;
        lists.end()
    }
}

/// A position's likeliest tokens, keyed by their text. The chosen token is always among them.
struct TopLogprobs<'a> {
    formatter: &'a TokenFormatter,
    token: u32,
    scores: &'a Logprobs,
}

impl Serialize for TopLogprobs<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut map = out.serialize_map(None)?;
        let mut seen = Vec::with_capacity(self.scores.top.len() + 1);
        for &(id, logprob) in self.scores.top.iter().chain(&[(self.token, self.scores.logprob)]) {
            // Tokens that are part of a character all have the same text. The likeliest is kept.
            let text = self.formatter.format(id);
            if !seen.contains(&text) {
                map.serialize_entry(&text, &logprob.max(MIN_LOGPROB))?;
                seen.push(text);
            }
        }
        map.end()
    }
}
