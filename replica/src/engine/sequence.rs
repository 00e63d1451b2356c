//! One choice on the engine thread: its tokens, how the next is sampled, and when it ends.

use std::sync::Arc;
use std::time::Instant;

use plimsoll_model::{BLOCK_TOKENS, InputTokens, Logprobs, PromptLogprobs, Sampled, Sampling};
use plimsoll_protocol::ApiError;
use plimsoll_scheduler::{BlockHash, Chunk, SequenceSpec};
use tokio::sync::mpsc::UnboundedSender;

use super::generator::{GenerationOptions, HashedPrompt, OutputToken, PrefillReport, SequenceEnd};
use super::queue::Place;
use crate::metrics::Metrics;
use crate::text::Grammar;

/// The way back to the request.
pub struct Outlet {
    sender: UnboundedSender<Result<OutputToken, ApiError>>,
    choice: usize,
    held: Vec<OutputToken>,
    /// When the request arrived, and then when its latest token did.
    latest: Instant,
    /// Freed before the last token is sent, so that a client may follow it with a request at once.
    place: Option<Place>,
}

impl Outlet {
    pub fn new(
        sender: UnboundedSender<Result<OutputToken, ApiError>>,
        choice: usize,
        place: Place,
        arrived: Instant,
    ) -> Self {
        Self { sender, choice, held: Vec::new(), latest: arrived, place: Some(place) }
    }

    /// A request that has gone has also sent its cancellation, so a failure needs no handling.
    fn send(&self, message: Result<OutputToken, ApiError>) {
        let _ = self.sender.send(message);
    }
}

pub struct ChoiceState {
    /// What its request knows it by.
    pub key: u64,
    /// Until its first step.
    pub queued: Option<Instant>,
    /// Its index in the latest step that it was part of.
    pub row: usize,
    /// The prompt, and then each token that has been collected.
    tokens: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
    salt: Option<BlockHash>,
    block_hashes: Vec<BlockHash>,
    options: Arc<GenerationOptions>,
    seed: u64,
    grammar: Option<Grammar>,
    prompt_logprobs: Vec<Logprobs>,
    outlet: Outlet,
}

impl ChoiceState {
    pub fn new(
        key: u64,
        prompt: HashedPrompt,
        options: Arc<GenerationOptions>,
        seed: u64,
        outlet: Outlet,
    ) -> Self {
        Self {
            key,
            queued: Some(Instant::now()),
            row: 0,
            prompt_tokens: prompt.tokens.len(),
            tokens: prompt.tokens,
            max_tokens: prompt.max_tokens,
            salt: prompt.salt,
            block_hashes: prompt.block_hashes,
            grammar: options.grammar.clone(),
            options,
            seed,
            prompt_logprobs: Vec::new(),
            outlet,
        }
    }

    /// Describes the sequence to the scheduler, which keeps its hashes from here on.
    pub fn take_request(&mut self) -> SequenceSpec {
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

    /// Its part in a step.
    pub fn part<'a>(
        &'a self,
        chunk: Chunk,
        blocks: &'a [u32],
        vocabulary_size: usize,
    ) -> plimsoll_model::SequenceInput<'a> {
        let end = chunk.start + chunk.len;
        let sampling = self.sampling(end.saturating_sub(self.prompt_tokens), vocabulary_size);
        let scores_prompt = self.options.prompt_logprobs && self.tokens.len() == self.prompt_tokens;
        let targets = self.tokens.get(chunk.start + 1..self.prompt_tokens.min(end + 1));
        plimsoll_model::SequenceInput {
            // A token that the host lacks is the one that the step in flight is sampling.
            input: self
                .tokens
                .get(chunk.start..end)
                .map_or(InputTokens::Previous(self.row), InputTokens::Tokens),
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

    /// Takes a sampled token and passes it on. Returns whether the sequence has ended.
    pub fn accept(
        &mut self,
        sampled: Sampled,
        cached_tokens: usize,
        now: Instant,
        metrics: &Metrics,
    ) -> bool {
        let is_first = self.tokens.len() == self.prompt_tokens;
        let histogram =
            if is_first { &metrics.first_token_time } else { &metrics.inter_token_time };
        histogram.record(now - std::mem::replace(&mut self.outlet.latest, now));
        self.tokens.push(sampled.token);
        let finish = match self.finish(sampled.token) {
            Ok(finish) => finish,
            Err(error) => {
                self.outlet.send(Err(error));
                return true;
            }
        };
        let prompt_logprobs = std::mem::take(&mut self.prompt_logprobs);
        self.outlet.held.push(OutputToken {
            choice: self.outlet.choice,
            id: sampled.token,
            logprobs: sampled.logprobs,
            start: is_first.then_some(PrefillReport { cached_tokens, prompt_logprobs }),
            finish,
        });
        self.outlet.place.take_if(|_| finish.is_some());
        if self.options.is_watched || finish.is_some() {
            let mut held = std::mem::take(&mut self.outlet.held);
            held.drain(..).for_each(|token| self.outlet.send(Ok(token)));
            self.outlet.held = held;
        }
        finish.is_some()
    }

    fn finish(&mut self, token: u32) -> Result<Option<SequenceEnd>, ApiError> {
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

    /// Must come between a token and the next step. Returns whether a failure ended the sequence.
    pub fn update_mask(&mut self) -> bool {
        let Some(Err(reason)) = self.grammar.as_mut().map(Grammar::update_mask) else {
            return false;
        };
        self.outlet.send(Err(grammar_failed(reason)));
        true
    }

    /// Names the blocks that generated tokens have filled, so that a follow-up finds them cached.
    pub fn extend_hashes(&self, hashes: &mut Vec<BlockHash>) {
        if let Some(salt) = self.salt {
            salt.extend_chain(hashes, &self.tokens, BLOCK_TOKENS);
        }
    }
}

fn grammar_failed(reason: anyhow::Error) -> ApiError {
    ApiError::new(400, format!("The output's grammar could not be followed: {reason}"))
}
