//! Ends a choice's reasoning at its budget, by allowing only the tokens of the closing marker.
//!
//! It depends on the choice's tokens alone, so a replay of them restores it.

use std::sync::Arc;

use crate::output::ReasoningParser;
use crate::text::{ReasoningStart, Vocabulary};

/// A token that may be forced, and the mask that allows no other.
pub struct ForcedToken {
    pub id: u32,
    pub mask: Vec<u32>,
}

/// Each choice starts with a clone of its request's.
#[derive(Clone)]
pub struct ReasoningBudget {
    tokens_left: usize,
    closing: Arc<[ForcedToken]>,
    /// How many of `closing` the choice has had.
    closed: usize,
    /// The bytes that the last character lacks. A marker before them would break it.
    missing_bytes: u32,
    parser: ReasoningParser,
    vocabulary: Arc<Vocabulary>,
}

impl ReasoningBudget {
    pub fn new(
        tokens: usize,
        start: ReasoningStart,
        closing: Arc<[ForcedToken]>,
        vocabulary: Arc<Vocabulary>,
    ) -> Self {
        let parser = ReasoningParser::new(Some(start));
        Self { tokens_left: tokens, closing, closed: 0, missing_bytes: 0, parser, vocabulary }
    }

    /// The token that must come next, if there is one.
    pub(super) fn forced(&self) -> Option<&ForcedToken> {
        let is_due = self.tokens_left == 0 && self.missing_bytes == 0 && self.parser.is_reasoning();
        self.closing.get(self.closed).filter(|_| is_due)
    }

    pub(super) fn push(&mut self, token: u32) {
        if self.forced().is_some_and(|forced| forced.id == token) {
            self.closed += 1;
        } else if self.parser.is_reasoning() {
            self.tokens_left = self.tokens_left.saturating_sub(1);
        }
        let bytes = self.vocabulary.bytes(token);
        for byte in bytes {
            self.missing_bytes = match byte.leading_ones() {
                1 => self.missing_bytes.saturating_sub(1),
                length => length.saturating_sub(1),
            };
        }
        self.parser.push(String::from_utf8_lossy(bytes).into_owned(), false);
    }
}
