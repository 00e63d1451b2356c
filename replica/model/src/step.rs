//! What goes into one step of generation and what comes out.

use crate::Sampling;

/// Tokens in a KV block. Position `p` lives in block `blocks[p / 16]`, slot `p % 16`.
pub const BLOCK_TOKENS: usize = 16;

/// A sequence's new tokens.
#[derive(Debug, Clone, Copy)]
pub enum InputTokens<'a> {
    Tokens(&'a [u32]),
    /// The one token sampled for the sequence at this index in the step submitted just before,
    /// whether or not that step has been collected.
    Previous(usize),
}

/// One sequence's part of a step.
///
/// Each layer writes the keys and values of every sequence before any attends, so a sequence may
/// read shared blocks that another fills in the same step.
#[derive(Debug, Clone, Copy)]
pub struct SequenceInput<'a> {
    pub input: InputTokens<'a>,
    /// The position of the first new token, which is the number of tokens already cached.
    pub position: usize,
    /// KV blocks covering the cached and the new tokens.
    pub blocks: &'a [u32],
    /// How to choose the next token; `None` for a chunk that does not end the prompt.
    pub sampling: Option<Sampling<'a>>,
    pub prompt_logprobs: Option<PromptLogprobs<'a>>,
}

impl SequenceInput<'_> {
    pub fn new_tokens(&self) -> usize {
        match self.input {
            InputTokens::Tokens(tokens) => tokens.len(),
            InputTokens::Previous(_) => 1,
        }
    }

    /// The context length after this step, and so the position of the sampled token.
    pub fn end(&self) -> usize {
        self.position + self.new_tokens()
    }
}

/// Asks how likely the prompt's own tokens were.
#[derive(Debug, Clone, Copy)]
pub struct PromptLogprobs<'a> {
    /// `targets[i]` is the prompt token that follows new token `i`. The chunk that ends a prompt
    /// has one target fewer than it has tokens.
    pub targets: &'a [u32],
    /// How many of the likeliest tokens to list at each position.
    pub top: usize,
}

/// Log-probabilities from the model's raw logits, before penalties and temperature, as vLLM's.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Logprobs {
    /// Of the sampled or target token.
    pub logprob: f32,
    /// The likeliest tokens, best first; among equals the lowest id first.
    pub top: Vec<(u32, f32)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Sampled {
    pub token: u32,
    /// Present when [`Sampling::logprobs`] asked for it.
    pub logprobs: Option<Logprobs>,
}

/// The result for the [`SequenceInput`] at the same index.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SequenceOutput {
    pub sampled: Option<Sampled>,
    /// One for each of [`PromptLogprobs::targets`].
    pub prompt_logprobs: Vec<Logprobs>,
}

/// What to do with one row of logits.
#[derive(Debug, Clone, Copy)]
pub enum Pick<'a> {
    Sample(&'a Sampling<'a>),
    Score { target: u32, top: usize },
}

/// The rows that need logits, as (sequence index, row among the step's tokens, what to do), in
/// order of rows. There are at most as many as the step has tokens.
pub fn picks<'a>(step: &'a [SequenceInput<'a>]) -> impl Iterator<Item = (usize, usize, Pick<'a>)> {
    let mut next_row = 0;
    step.iter().enumerate().flat_map(move |(index, sequence)| {
        let first = next_row;
        next_row += sequence.new_tokens();
        let last = next_row - 1;
        let scored = sequence.prompt_logprobs.into_iter().flat_map(move |asked| {
            let top = asked.top;
            (first..)
                .zip(asked.targets)
                .map(move |(row, &target)| (index, row, Pick::Score { target, top }))
        });
        scored
            .chain(sequence.sampling.as_ref().map(|sampling| (index, last, Pick::Sample(sampling))))
    })
}
