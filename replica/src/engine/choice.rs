//! One choice on the engine thread: its tokens, how the next is sampled, and when it ends.

use std::sync::Arc;
use std::time::Instant;

use plimsoll_model::{
    BLOCK_TOKENS, InputTokens, Logprobs, PromptLogprobs, Sampled, Sampling, SequenceInput,
};
use plimsoll_protocol::ApiError;
use plimsoll_scheduler::{BlockHash, Chunk, SequenceSpec};

use super::drafter::Drafter;
use super::messages::{GenerationOptions, HashedPrompt, OutputToken, PrefillReport, SequenceEnd};
use super::token_sender::TokenSender;
use crate::metrics::Metrics;
use crate::text::Grammar;

pub struct ChoiceState {
    /// Identifies the choice in its request's commands.
    pub key: u64,
    /// When the choice was queued. `None` after its first step.
    pub queued_at: Option<Instant>,
    /// The choice's index in the latest step that it was part of.
    pub index_in_step: usize,
    /// The prompt, and then each token that has been collected.
    tokens: Vec<u32>,
    /// The guesses that the latest chunk with a draft verifies.
    draft: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
    salt: Option<BlockHash>,
    block_hashes: Vec<BlockHash>,
    options: Arc<GenerationOptions>,
    seed: u64,
    grammar: Option<Grammar>,
    prompt_logprobs: Vec<Logprobs>,
    sender: TokenSender,
}

impl ChoiceState {
    pub fn new(
        key: u64,
        prompt: HashedPrompt,
        options: Arc<GenerationOptions>,
        seed: u64,
        sender: TokenSender,
    ) -> Self {
        Self {
            key,
            queued_at: Some(Instant::now()),
            index_in_step: 0,
            prompt_tokens: prompt.tokens.len(),
            tokens: prompt.tokens,
            draft: Vec::new(),
            max_tokens: prompt.max_tokens,
            salt: prompt.salt,
            block_hashes: prompt.block_hashes,
            grammar: options.grammar.clone(),
            options,
            seed,
            prompt_logprobs: Vec::new(),
            sender,
        }
    }

    /// Describes the choice to the scheduler, which keeps its hashes from here on.
    pub fn take_spec(&mut self) -> SequenceSpec {
        SequenceSpec {
            prompt_tokens: self.prompt_tokens,
            max_new_tokens: self.max_tokens,
            block_hashes: std::mem::take(&mut self.block_hashes),
            reads_cache: !self.options.prompt_logprobs,
        }
    }

    pub fn prompt_tokens_in(&self, chunk: Chunk) -> usize {
        self.prompt_tokens.saturating_sub(chunk.start).min(chunk.len)
    }

    /// Asks `drafter` for up to `most` guesses, of which the first is at the token that `chunk`
    /// samples. Returns how many there are.
    pub fn propose_draft(&mut self, drafter: &mut dyn Drafter, chunk: Chunk, most: usize) -> usize {
        let end = chunk.start + chunk.len;
        // All of a draft's rows are sampled under one mask and one list of bans. A grammar's mask
        // changes with each token, and the bans end at `min_tokens`.
        let banned_samples = self.options.min_tokens.saturating_sub(end - self.prompt_tokens);
        let most = banned_samples.checked_sub(1).map_or(most, |guesses| guesses.min(most));
        if most == 0 || self.grammar.is_some() {
            return 0;
        }
        // The drafter cannot see a token that the step in flight is sampling, so it guesses that
        // too.
        let unseen = end - self.tokens.len();
        self.draft.clear();
        drafter.propose(&self.tokens, unseen + most, &mut self.draft);
        self.draft.drain(..unseen.min(self.draft.len()));
        self.draft.len().min(most)
    }

    /// What the runner must compute for `chunk`.
    pub fn step_input<'a>(
        &'a self,
        chunk: Chunk,
        blocks: &'a [u32],
        vocabulary_size: usize,
    ) -> SequenceInput<'a> {
        let end = chunk.start + chunk.len - chunk.draft;
        let sampling = self.sampling(end.saturating_sub(self.prompt_tokens), vocabulary_size);
        let scores_prompt = self.options.prompt_logprobs && self.tokens.len() == self.prompt_tokens;
        let targets = self.tokens.get(chunk.start + 1..self.prompt_tokens.min(end + 1));
        SequenceInput {
            // A token that the host lacks is the one that the step in flight is sampling.
            input: self
                .tokens
                .get(chunk.start..end)
                .map_or(InputTokens::Previous(self.index_in_step), InputTokens::Known),
            draft: &self.draft[..chunk.draft],
            position: chunk.start,
            blocks,
            sampling: chunk.samples.then_some(sampling),
            prompt_logprobs: targets
                .filter(|_| scores_prompt)
                .map(|targets| PromptLogprobs { targets, top: sampling.logprobs.unwrap_or(0) }),
        }
    }

    fn sampling(&self, generated: usize, vocabulary_size: usize) -> Sampling<'_> {
        let options = &*self.options;
        let (prompt, output) = self.tokens.split_at(self.prompt_tokens);
        Sampling {
            temperature: options.temperature,
            top_k: options.top_k,
            top_p: options.top_p,
            min_p: options.min_p,
            seed: self.seed,
            repetition_penalty: options.repetition_penalty,
            frequency_penalty: options.frequency_penalty,
            presence_penalty: options.presence_penalty,
            prompt,
            output,
            logit_bias: &options.logit_bias,
            banned: if generated < options.min_tokens { &options.banned_at_first } else { &[] },
            allowed: self.grammar.as_ref().map(Grammar::mask).or(options.allowed.as_deref()),
            logprobs: options.logprobs.map(|top| top.min(vocabulary_size)),
        }
    }

    /// A prompt that was preempted is scored again from its start.
    pub fn record_prompt_logprobs(&mut self, start: usize, scores: Vec<Logprobs>) {
        if !scores.is_empty() {
            self.prompt_logprobs.truncate(start);
            self.prompt_logprobs.extend(scores);
        }
    }

    /// Takes a sampled token and passes it on. Returns whether the choice has ended.
    pub fn push_token(
        &mut self,
        sampled: Sampled,
        cached_tokens: usize,
        now: Instant,
        metrics: &Metrics,
    ) -> bool {
        let is_first = self.tokens.len() == self.prompt_tokens;
        let histogram =
            if is_first { &metrics.first_token_time } else { &metrics.inter_token_time };
        histogram.record(self.sender.record_token_time(now));
        self.tokens.push(sampled.token);
        let finish = match self.check_end(sampled.token) {
            Ok(finish) => finish,
            Err(error) => {
                self.sender.send_error(error);
                return true;
            }
        };
        let prompt_logprobs = std::mem::take(&mut self.prompt_logprobs);
        let token = OutputToken {
            choice: self.sender.choice,
            id: sampled.token,
            logprobs: sampled.logprobs,
            start: is_first.then_some(PrefillReport { cached_tokens, prompt_logprobs }),
            finish,
        };
        self.sender.send(token, self.options.sends_each_token);
        finish.is_some()
    }

    fn check_end(&mut self, token: u32) -> Result<Option<SequenceEnd>, ApiError> {
        if self.options.stop_tokens.contains(&token) {
            return Ok(Some(SequenceEnd::StopToken));
        }
        let advanced = self.grammar.as_mut().map(|grammar| grammar.advance(token)).transpose();
        if advanced.map_err(grammar_failed)? == Some(true) {
            return Ok(Some(SequenceEnd::Complete));
        }
        Ok((self.tokens.len() - self.prompt_tokens == self.max_tokens)
            .then_some(SequenceEnd::Length))
    }

    pub fn has_slow_grammar(&self) -> bool {
        self.grammar.as_ref().is_some_and(Grammar::is_slow)
    }

    /// Must come between a token and the next step. Returns whether a failure ended the choice.
    pub fn update_mask(&mut self) -> bool {
        let Some(Err(reason)) = self.grammar.as_mut().map(Grammar::update_mask) else {
            return false;
        };
        self.sender.send_error(grammar_failed(reason));
        true
    }

    /// Hashes the blocks that generated tokens have filled, so that a follow-up finds them cached.
    pub fn extend_hashes(&self, hashes: &mut Vec<BlockHash>) {
        if let Some(salt) = self.salt {
            salt.extend_chain(hashes, &self.tokens, BLOCK_TOKENS);
        }
    }
}

fn grammar_failed(reason: anyhow::Error) -> ApiError {
    ApiError::new(400, format!("The output's grammar could not be followed: {reason}"))
}
