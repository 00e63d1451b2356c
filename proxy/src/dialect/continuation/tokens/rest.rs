//! Makes the next upstream's events read as the rest of the client's stream.

use plimsoll_protocol::json;
use serde_json::Value;

use super::chunk::{self, Chunk};
use super::log::{PromptDigest, TokenLog};
use super::upstream::IGNORES_IDS;
use super::{ContinuationError, unfit};

/// The output that the upstream counts as prompt.
#[derive(Clone, Copy, Default)]
pub struct Carried {
    pub tokens: usize,
    /// How many of them are reasoning.
    pub reasoning: usize,
    pub ends_in_reasoning: bool,
}

impl Carried {
    /// Turns the upstream's `usage` into the whole stream's.
    pub fn correct(self, usage: &mut Value, log: &TokenLog) {
        let count = |value: &Value| value.as_u64().unwrap_or(0) as usize;
        let prompt = log.prompt.map_or(0, |prompt| prompt.tokens);
        let completion = self.tokens + count(&usage["completion_tokens"]);
        usage["prompt_tokens"] = prompt.into();
        usage["total_tokens"] = (prompt + completion).into();
        usage["completion_tokens"] = completion.into();
        let mut uncached = prompt;
        for key in ["cached_tokens", "created_cache_tokens"] {
            let counted = usage.get_mut("prompt_tokens_details").and_then(|it| it.get_mut(key));
            if let Some(counted) = counted.filter(|it| it.is_number()) {
                let of_prompt = count(counted).min(uncached);
                (*counted, uncached) = (of_prompt.into(), uncached - of_prompt);
            }
        }
        let counted = usage.pointer_mut("/completion_tokens_details/reasoning_tokens");
        if let Some(counted) = counted.filter(|_| self.tokens > 0) {
            // A parser that starts after the reasoning may count everything, and one that starts
            // within it may count nothing.
            let told = Some(count(counted)).filter(|&told| told > 0 && self.ends_in_reasoning);
            let seen = log.reasoning().map_or(0, |it| it.tokens.saturating_sub(self.tokens));
            *counted = (self.reasoning + told.unwrap_or(seen)).into();
        }
    }
}

/// New values for an event, as JSON.
#[derive(Default)]
pub struct Corrections<'e> {
    pub old_offsets: Option<&'e [u8]>,
    pub offsets: Vec<u8>,
    pub usage: Vec<u8>,
}

pub struct Rest {
    /// The prompt that the upstream must say it has. `None` once it has said so.
    prompt: Option<PromptDigest>,
    must_start_with_text: bool,
    /// What the client gets before the upstream's first token. `None` once it has caught up.
    opening: Option<Vec<u8>>,
    /// `opening` ends the stream, and nothing that the upstream writes belongs to it.
    is_finished: bool,
    carried: Carried,
}

impl Rest {
    pub fn new(prompt: PromptDigest, must_start_with_text: bool) -> Self {
        let (prompt, carried) = (Some(prompt), Carried::default());
        Self { prompt, must_start_with_text, opening: None, is_finished: false, carried }
    }

    pub fn open_with(&mut self, opening: Vec<u8>, carried: Carried, is_finished: bool) {
        (self.opening, self.carried, self.is_finished) = (Some(opening), carried, is_finished);
    }

    pub fn has_caught_up(&self) -> bool {
        self.opening.is_none()
    }

    /// Whether the client gets the upstream's event, whose chunk is given if it is one. Writes the
    /// opening to `out` when the upstream catches up.
    pub fn admits(
        &mut self,
        chunk: Option<&Chunk>,
        out: &mut Vec<u8>,
    ) -> Result<bool, ContinuationError> {
        if self.is_finished {
            out.extend(self.opening.take().unwrap_or_default());
            return Ok(false);
        }
        if self.has_caught_up() {
            return Ok(true);
        }
        let Some(chunk) = chunk.filter(|chunk| !chunk.is_abort()) else { return Ok(false) };
        let expected = self.prompt.take();
        if expected.is_some() && expected != chunk.prompt_ids.map(PromptDigest::of_list) {
            return Err(unfit(IGNORES_IDS));
        }
        // The client has had the event that announces the role.
        if chunk.token_ids.is_none() {
            return Ok(false);
        }
        if self.must_start_with_text && chunk.content.is_none() && chunk.finish_reason.is_none() {
            return Err(unfit(
                "The next replica's parser may have taken its first token for the start of an answer.",
            ));
        }
        out.extend(self.opening.take().unwrap_or_default());
        Ok(true)
    }

    /// `log` does not hold `chunk` yet.
    pub fn corrections<'e>(&self, chunk: &Chunk<'e>, log: &TokenLog) -> Corrections<'e> {
        let mut corrections = Corrections::default();
        if let Some(old) = chunk.logprobs.and_then(|it| json::member(it, "text_offset")) {
            let first = chunk::numbers(old).next().unwrap_or(0);
            let moved = |offset: u32| log.next_offset + u64::from(offset.saturating_sub(first));
            let offsets: Value = chunk::numbers(old).map(moved).collect();
            (corrections.old_offsets, corrections.offsets) =
                (Some(old), offsets.to_string().into());
        }
        if let Some(usage) = chunk.usage {
            let mut usage = Value::Object(json::parse(usage).unwrap_or_default());
            self.carried.correct(&mut usage, log);
            corrections.usage = usage.to_string().into();
        }
        corrections
    }
}
