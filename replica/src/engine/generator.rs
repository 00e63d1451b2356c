//! A request's side of generation: what it asks of the engine thread, and what comes back.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use plimsoll_model::{BLOCK_TOKENS, Logprobs};
use plimsoll_protocol::ApiError;
use plimsoll_scheduler::BlockHash;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::queue::Queue;
use super::sequence::{ChoiceState, Outlet};
use super::stopped;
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
    /// A mask with one bit for each token.
    pub allowed: Option<Vec<u32>>,
    pub grammar: Option<Grammar>,
    pub stop_tokens: Vec<u32>,
    /// Until `min_tokens` have been generated.
    pub banned_at_first: Vec<u32>,
    pub min_tokens: usize,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: bool,
    /// Each token is wanted at once. Otherwise they are sent together, which saves a wake-up each.
    pub is_watched: bool,
}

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
    /// With a choice's first token.
    pub start: Option<PrefillReport>,
    /// With its last.
    pub finish: Option<SequenceEnd>,
}

pub struct PrefillReport {
    pub cached_tokens: usize,
    /// For each token of the prompt but the first, if they were asked for.
    pub prompt_logprobs: Vec<Logprobs>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SequenceEnd {
    StopToken,
    /// The grammar allows nothing more.
    Complete,
    Length,
}

pub(super) enum Command {
    Add(Vec<ChoiceState>),
    /// By [`ChoiceState::key`]. Those that have finished are skipped.
    Cancel(Range<u64>),
}

pub struct Generator {
    commands: mpsc::Sender<Command>,
    queue: Queue,
    prefix_cache: bool,
    next_key: AtomicU64,
}

impl Generator {
    pub(super) fn new(queue: Queue, prefix_cache: bool) -> (Self, mpsc::Receiver<Command>) {
        let (commands, receiver) = mpsc::channel();
        (Self { commands, queue, prefix_cache, next_key: AtomicU64::new(0) }, receiver)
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
        let places = self.queue.enter(choices)?;
        let first_key = self.next_key.fetch_add(choices as u64, Ordering::Relaxed);
        let (sender, tokens) = unbounded_channel();
        let options = Arc::new(options);
        let copies = prompts.into_iter().flat_map(|prompt| std::iter::repeat_n(prompt, n));
        let sequences = copies.zip(places).enumerate().map(|(choice, (prompt, place))| {
            // As in vLLM, each prompt's choices take consecutive seeds.
            let seed = options.seed.map(|seed| seed.wrapping_add((choice % n) as u64));
            let outlet = Outlet::new(sender.clone(), choice, place, arrived);
            let seed = seed.unwrap_or_else(rand::random);
            ChoiceState::new(first_key + choice as u64, prompt, options.clone(), seed, outlet)
        });
        self.commands.send(Command::Add(sequences.collect())).map_err(|_| stopped())?;
        Ok(TokenStream {
            tokens,
            commands: self.commands.clone(),
            first_key,
            choices,
            open: choices,
        })
    }
}

/// The tokens of a request's choices. Dropping it frees their KV blocks before the next step.
pub struct TokenStream {
    tokens: UnboundedReceiver<Result<OutputToken, ApiError>>,
    commands: mpsc::Sender<Command>,
    first_key: u64,
    choices: usize,
    /// The choices whose last token has not been seen.
    open: usize,
}

impl TokenStream {
    pub fn choices(&self) -> usize {
        self.choices
    }

    pub fn has_more_now(&self) -> bool {
        !self.tokens.is_empty()
    }

    pub async fn next(&mut self) -> Result<OutputToken, ApiError> {
        let token = self.tokens.recv().await.ok_or_else(stopped)??;
        self.open -= usize::from(token.finish.is_some());
        Ok(token)
    }

    pub fn cancel(&self, choice: usize) {
        self.cancel_range(choice..choice + 1);
    }

    fn cancel_range(&self, choices: Range<usize>) {
        let keys = self.first_key + choices.start as u64..self.first_key + choices.end as u64;
        // An engine that has stopped has nothing left to cancel.
        let _ = self.commands.send(Command::Cancel(keys));
    }
}

impl Drop for TokenStream {
    fn drop(&mut self) {
        if self.open > 0 {
            self.cancel_range(0..self.choices);
        }
    }
}
