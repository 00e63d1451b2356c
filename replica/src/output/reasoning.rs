//! Splits `<think>reasoning</think>answer` into its reasoning and its answer.

use std::mem::take;

use super::{partial_match, take_front};
use crate::text::{ReasoningStart, THINK_CLOSE, THINK_OPEN};

#[derive(Clone)]
pub struct ReasoningParser {
    state: ReasoningState,
    /// Text that may yet prove to be the start of a marker.
    held: String,
}

#[derive(Clone, Copy, PartialEq)]
enum ReasoningState {
    /// Where the opening marker may come.
    Start,
    Reasoning,
    /// In the blank lines that models put between reasoning and answer.
    Gap,
    Answer,
}

impl ReasoningParser {
    pub fn new(start: Option<ReasoningStart>) -> Self {
        let state = match start {
            None => ReasoningState::Answer,
            Some(ReasoningStart::Optional) => ReasoningState::Start,
            Some(ReasoningStart::InPrompt) => ReasoningState::Reasoning,
        };
        Self { state, held: String::new() }
    }

    pub fn is_reasoning(&self) -> bool {
        self.state == ReasoningState::Reasoning
    }

    /// Returns the reasoning and the answer that `text` makes certain.
    pub fn push(&mut self, text: String, last: bool) -> (String, String) {
        use ReasoningState::{Answer, Gap, Reasoning, Start};
        // Mostly nothing is held, and the text then passes through without being copied.
        self.held = if self.held.is_empty() { text } else { take(&mut self.held) + &text };
        let mut reasoning = String::new();
        loop {
            self.state = match self.state {
                Start if self.held.starts_with(THINK_OPEN) => {
                    self.held.drain(..THINK_OPEN.len());
                    Reasoning
                }
                Start if THINK_OPEN.starts_with(&self.held) && !last => break,
                Start => Answer,
                Reasoning => {
                    let Some(end) = self.held.find(THINK_CLOSE) else {
                        let partial = if last { 0 } else { partial_match(&self.held, THINK_CLOSE) };
                        let certain = self.held.len() - partial;
                        reasoning = take_front(&mut self.held, certain);
                        break;
                    };
                    reasoning = take_front(&mut self.held, end);
                    self.held.drain(..THINK_CLOSE.len());
                    Gap
                }
                Gap => {
                    let Some(start) = self.held.find(|character| character != '\n') else {
                        self.held.clear();
                        break;
                    };
                    self.held.drain(..start);
                    Answer
                }
                Answer => return (reasoning, take(&mut self.held)),
            };
        }
        (reasoning, String::new())
    }
}
