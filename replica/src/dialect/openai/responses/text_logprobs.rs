//! Pairs tokens' log-probabilities with the text that they spell. The parsers may hold a token's
//! text back, and drop the markers around reasoning and calls.

use std::sync::Arc;

use serde::{Serialize, Serializer};

use crate::dialect::openai::logprobs::{ChatLogprobs, TokenFormatter};
use crate::engine::Logprobs;
use crate::inference::ServedModel;
use crate::text::Vocabulary;

pub struct TextLogprobs {
    formatter: TokenFormatter,
    vocabulary: Arc<Vocabulary>,
    /// The tokens that no text has claimed, since the last one that gave any other output.
    held: Vec<(u32, Logprobs)>,
}

impl TextLogprobs {
    pub fn new(model: &ServedModel, formatter: TokenFormatter) -> Self {
        Self { formatter, vocabulary: model.vocabulary.clone(), held: Vec::new() }
    }

    pub fn push(&mut self, token: u32, scores: Logprobs) {
        self.held.push((token, scores));
    }

    /// Forgets the tokens before the latest, which alone can also hold text that is still to come.
    pub fn skip(&mut self) {
        self.held.drain(..self.held.len().saturating_sub(1));
    }

    /// Takes the tokens of `text`. If it starts a message, those before it are dropped.
    pub fn take(&mut self, text: &str, starts_message: bool) -> Option<ChatLogprobs> {
        let bytes = |(token, _): &(u32, Logprobs)| self.vocabulary.bytes(*token);
        let mut before = 0;
        if starts_message {
            let spelt = Vec::from_iter(self.held.iter().flat_map(bytes).copied());
            let start = memchr::memmem::rfind(&spelt, text.as_bytes()).unwrap_or(0);
            let mut end = 0;
            before = (self.held.iter())
                .take_while(|token| {
                    end += bytes(token).len();
                    end <= start
                })
                .count();
        }
        let tokens = self.held.drain(..).skip(before);
        let each = tokens.map(|(token, scores)| ChatLogprobs::new(&self.formatter, token, scores));
        each.reduce(|mut all, next| {
            all.extend(next);
            all
        })
    }
}

/// A JSON list, which is empty if there are no log-probabilities.
#[derive(Clone, Copy)]
pub struct LogprobList<'a>(pub Option<&'a ChatLogprobs>);

impl Serialize for LogprobList<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Some(logprobs) => logprobs.content().serialize(out),
            None => [(); 0].serialize(out),
        }
    }
}
