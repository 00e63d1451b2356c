//! What a request asks of the engine, and what the engine sends back.

use plimsoll_model::Logprobs;
use plimsoll_protocol::ApiError;
use plimsoll_scheduler::BlockHash;

use super::reasoning_budget::ReasoningBudget;
use crate::text::Grammar;

/// What all of a request's choices share. [`plimsoll_model::Sampling`] explains the numbers.
#[derive(Default)]
pub struct GenerationOptions {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    pub seed: Option<u64>,
    /// Used without `seed`. Unlike that, it gives equal prompts different answers.
    pub random_seed: u64,
    /// The tokens that may be sampled, as a mask with one bit for each.
    pub allowed: Option<Vec<u32>>,
    pub grammar: Option<Grammar>,
    pub reasoning_budget: Option<ReasoningBudget>,
    pub stop_tokens: Vec<u32>,
    /// Tokens that cannot be sampled until `min_tokens` have been generated.
    pub banned_at_first: Vec<u32>,
    pub min_tokens: usize,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: bool,
    /// Whether each token is wanted at once. Otherwise a choice's tokens are sent together at its
    /// end, which saves a wake-up for each.
    pub sends_each_token: bool,
    /// Lower is sooner.
    pub priority: i64,
}

/// A prompt with the hashes by which the prefix cache finds its blocks.
#[derive(Clone)]
pub struct HashedPrompt {
    pub(super) tokens: Vec<u32>,
    pub(super) max_tokens: usize,
    /// `None` if the prefix cache is off.
    pub(super) salt: Option<BlockHash>,
    pub(super) block_hashes: Vec<BlockHash>,
}

impl HashedPrompt {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

pub struct OutputToken {
    pub choice: usize,
    pub id: u32,
    pub logprobs: Option<Logprobs>,
    /// Present with a choice's first token.
    pub start: Option<PrefillReport>,
    /// Present with a choice's last token.
    pub finish: Option<SequenceEnd>,
}

pub struct PrefillReport {
    pub cached_tokens: usize,
    /// For each token of the prompt but the first, if they were asked for.
    pub prompt_logprobs: Vec<Logprobs>,
}

/// Why the engine ended a choice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SequenceEnd {
    StopToken,
    /// The grammar allows nothing more.
    Complete,
    Length,
}

/// The error for every request that is open, or arrives, once the engine's thread has ended.
pub(super) fn engine_failed() -> ApiError {
    ApiError::new(500, "The replica's engine has failed.").with_code("engine_failed")
}
