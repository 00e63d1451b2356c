//! A request's side of generation: it submits choices to the engine, reads their tokens, and
//! cancels them.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::time::Instant;

use plimsoll_model::BLOCK_TOKENS;
use plimsoll_protocol::ApiError;
use plimsoll_scheduler::BlockHash;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::capacity::SequenceCapacity;
use super::choice::ChoiceState;
use super::choice_tokens::ChoiceTokens;
use super::messages::{GenerationOptions, HashedPrompt, OutputToken, engine_failed};
use super::token_sender::TokenSender;

pub(super) enum EngineCommand {
    Add(Vec<ChoiceState>),
    /// Cancels the choices with these [`ChoiceState::key`]s, unless they have ended.
    Cancel(Range<u64>),
}

/// The handle through which requests reach a decoder.
pub struct Generator {
    commands: mpsc::Sender<EngineCommand>,
    capacity: SequenceCapacity,
    prefix_cache: bool,
    next_key: AtomicU64,
}

impl Generator {
    pub(super) fn new(
        capacity: SequenceCapacity,
        prefix_cache: bool,
    ) -> (Self, mpsc::Receiver<EngineCommand>) {
        let (commands, receiver) = mpsc::channel();
        (Self { commands, capacity, prefix_cache, next_key: AtomicU64::new(0) }, receiver)
    }

    /// Hashes the prompt here, to spare the engine thread.
    pub fn prompt(&self, tokens: Vec<u32>, max_tokens: usize, salt: BlockHash) -> HashedPrompt {
        let salt = self.prefix_cache.then_some(salt);
        let mut block_hashes = Vec::new();
        if let Some(salt) = salt {
            salt.extend_chain(&mut block_hashes, &tokens, BLOCK_TOKENS);
        }
        HashedPrompt { tokens, max_tokens, salt, block_hashes }
    }

    /// Queues `n` choices for each prompt, numbered in that order.
    pub fn generate(
        &self,
        prompts: Vec<HashedPrompt>,
        n: usize,
        options: GenerationOptions,
        arrived: Instant,
    ) -> Result<TokenStream, ApiError> {
        let choices = prompts.len() * n;
        self.submit(choices, choices, ChoiceTokens::of_prompts(prompts, n, options), arrived)
    }

    /// Queues the `open` choices that a request has left, of its `choices` in all.
    pub fn submit(
        &self,
        choices: usize,
        open: usize,
        open_choices: impl IntoIterator<Item = ChoiceTokens>,
        arrived: Instant,
    ) -> Result<TokenStream, ApiError> {
        let permits = self.capacity.acquire(open)?;
        let first_key = self.next_key.fetch_add(choices as u64, Ordering::Relaxed);
        let (channel, tokens) = unbounded_channel();
        let states = open_choices.into_iter().zip(permits).map(|(tokens, permit)| {
            let sender = TokenSender::new(channel.clone(), permit, arrived);
            ChoiceState::new(first_key + tokens.number as u64, tokens, sender)
        });
        self.commands.send(EngineCommand::Add(states.collect())).map_err(|_| engine_failed())?;
        Ok(TokenStream { tokens, commands: self.commands.clone(), first_key, choices, open })
    }
}

/// The tokens of a request's choices. Dropping it frees their KV blocks before the next step.
pub struct TokenStream {
    tokens: UnboundedReceiver<Result<OutputToken, ApiError>>,
    commands: mpsc::Sender<EngineCommand>,
    first_key: u64,
    choices: usize,
    /// The choices whose last token has not been seen.
    open: usize,
}

impl TokenStream {
    pub fn has_more_now(&self) -> bool {
        !self.tokens.is_empty()
    }

    pub async fn next(&mut self) -> Result<OutputToken, ApiError> {
        let token = self.tokens.recv().await.ok_or_else(engine_failed)??;
        self.open -= usize::from(token.finish.is_some());
        Ok(token)
    }

    pub fn cancel(&self, choice: usize) {
        self.cancel_range(choice..choice + 1);
    }

    fn cancel_range(&self, choices: Range<usize>) {
        let keys = self.first_key + choices.start as u64..self.first_key + choices.end as u64;
        // An engine that has stopped has nothing left to cancel.
        let _ = self.commands.send(EngineCommand::Cancel(keys));
    }
}

impl Drop for TokenStream {
    fn drop(&mut self) {
        if self.open > 0 {
            self.cancel_range(0..self.choices);
        }
    }
}
