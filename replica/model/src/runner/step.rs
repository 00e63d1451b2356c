//! What goes into one step of generation and what comes out.

use crate::sampling::{Logprobs, Sampled, Sampling};

#[derive(Debug, Clone, Copy)]
pub enum InputTokens<'a> {
    Known(&'a [u32]),
    /// The one token sampled for the sequence at this index in the step submitted just before,
    /// whether or not that step has been collected. That sequence must have had no draft.
    Previous(usize),
}

/// One sequence's part of a step.
///
/// Each layer writes the keys and values of every sequence before any attends, so a sequence may
/// read shared blocks that another fills in the same step.
#[derive(Debug, Clone, Copy)]
pub struct SequenceInput<'a> {
    pub input: InputTokens<'a>,
    /// Guesses at the tokens that follow `input`, as in speculative decoding. The step samples
    /// after `input` and after each guess, as separate steps would, and keeps the guesses up to the
    /// first that differs. The mask and the bans of `sampling` apply to all of those samples.
    ///
    /// Nothing needs undoing after a wrong guess: the next step starts at that guess's position,
    /// and overwrites it in the KV cache.
    pub draft: &'a [u32],
    /// The position of the first new token, which is the number of tokens already cached.
    pub position: usize,
    /// KV blocks covering the cached and the new tokens.
    pub blocks: &'a [u32],
    /// How to choose the next token; `None` for a chunk that does not end the prompt.
    pub sampling: Option<Sampling<'a>>,
    pub prompt_logprobs: Option<PromptLogprobs<'a>>,
}

impl SequenceInput<'_> {
    /// The tokens of `input`, without the draft.
    pub fn input_tokens(&self) -> usize {
        match self.input {
            InputTokens::Known(tokens) => tokens.len(),
            InputTokens::Previous(_) => 1,
        }
    }

    /// The tokens that the step computes: `input` and the draft.
    pub fn new_tokens(&self) -> usize {
        self.input_tokens() + self.draft.len()
    }

    /// The position after the last new token.
    pub fn end(&self) -> usize {
        self.position + self.new_tokens()
    }
}

/// Asks how likely the prompt's own tokens were.
#[derive(Debug, Clone, Copy)]
pub struct PromptLogprobs<'a> {
    /// `targets[i]` is the prompt token that follows input token `i`. The chunk that ends a prompt
    /// has one target fewer than it has tokens.
    pub targets: &'a [u32],
    /// How many of the likeliest tokens to list at each position.
    pub top: usize,
}

/// The result for the [`SequenceInput`] at the same index.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SequenceOutput {
    /// The leading tokens of [`SequenceInput::draft`] that the model also chose.
    pub accepted: Vec<Sampled>,
    /// The token after those. It is not in the KV cache yet.
    pub sampled: Option<Sampled>,
    /// One for each of [`PromptLogprobs::targets`].
    pub prompt_logprobs: Vec<Logprobs>,
}
