//! [`GenerationEvent`], the one event type from which every generating API's response is encoded,
//! streamed or whole.

use std::sync::Arc;
use std::vec::Drain;

use crate::engine::Logprobs;
use crate::output::OutputPart;

/// What one token adds to one choice. Choices are numbered prompt by prompt, and their events
/// interleave. An event borrows the stream's buffers, so that it needs no allocation of its own.
pub struct GenerationEvent<'a> {
    pub choice: usize,
    /// Set in a choice's first event.
    pub start: Option<ChoiceStart<'a>>,
    /// `None` if the request asked for no tokens. Its one event then has `start` and `end`.
    pub token: Option<u32>,
    pub logprobs: Option<Logprobs>,
    /// The output that this token made certain, in the order of writing. There may be none.
    pub parts: Drain<'a, OutputPart>,
    /// Set in a choice's last event.
    pub end: Option<ChoiceEnd>,
    /// The last choice ends with this event.
    pub is_last: bool,
    /// The whole request's usage, up to and including this event.
    pub usage: GenerationUsage,
}

/// A choice's prompt, as far as [`super::OutputOptions`] asked for it.
pub struct ChoiceStart<'a> {
    /// Empty unless `echo` is set.
    pub echo: &'a str,
    /// Set with `prompt_tokens` or `prompt_logprobs`.
    pub prompt_tokens: Option<&'a Arc<[u32]>>,
    /// One for each token of the prompt but the first, which nothing precedes.
    pub prompt_logprobs: Option<Vec<Logprobs>>,
}

pub struct ChoiceEnd {
    pub reason: FinishReason,
    pub called_tools: bool,
}

pub enum FinishReason {
    /// The model wrote an end-of-sequence token, or its grammar allows nothing more.
    Complete,
    /// One of the request's stop strings.
    StopString(String),
    /// One of the request's stop tokens.
    StopToken(u32),
    /// The token limit.
    Length,
}

#[derive(Default, Clone, Copy)]
pub struct GenerationUsage {
    /// Each prompt counts once, however many choices it has.
    pub prompt: usize,
    /// The part of `prompt` that the prefix cache held.
    pub cached: usize,
    pub output: usize,
}
