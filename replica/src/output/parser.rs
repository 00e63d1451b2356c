//! Chains the parsers of one choice: its reasoning comes first, and calls are in what follows.

use super::reasoning::ReasoningParser;
use super::{CallParser, OutputPart};
use crate::text::ReasoningStart;

#[derive(Clone)]
pub struct OutputParser {
    reasoning: ReasoningParser,
    hide_reasoning: bool,
    calls: Option<CallParser>,
}

impl OutputParser {
    /// Without `calls`, all that follows the reasoning is text.
    pub fn new(
        reasoning: Option<ReasoningStart>,
        hide_reasoning: bool,
        calls: Option<CallParser>,
    ) -> Self {
        Self { reasoning: ReasoningParser::new(reasoning), hide_reasoning, calls }
    }

    /// Appends to `parts` what `text` makes certain. With `last`, nothing is held back.
    pub fn push(&mut self, text: String, last: bool, parts: &mut Vec<OutputPart>) {
        let (reasoning, answer) = self.reasoning.push(text, last);
        if !reasoning.is_empty() && !self.hide_reasoning {
            parts.push(OutputPart::Reasoning(reasoning));
        }
        match &mut self.calls {
            Some(calls) => calls.push(&answer, last, parts),
            None if answer.is_empty() => {}
            None => parts.push(OutputPart::Text(answer)),
        }
    }

    pub fn has_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(CallParser::has_calls)
    }
}
