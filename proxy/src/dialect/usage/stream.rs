//! The token counts of a stream so far: those that its events report, and a guess from its text.

use plimsoll_routing::TokenUsage;

use super::fields::{read_timings, read_usage};

/// More than most tokens have, so that a stream with a token in each event is counted by its events.
const BYTES_PER_TOKEN: u64 = 5;

#[derive(Default)]
pub struct StreamCounts {
    reported: Option<TokenUsage>,
    /// The sum of llama.cpp's `timings`, and how many choices it covers.
    timed: TokenUsage,
    timed_choices: usize,
    /// The request's `n`.
    choices_per_prompt: u64,
    /// The length of the output, in JSON.
    pub text_bytes: u64,
}

impl StreamCounts {
    pub fn new(choices_per_prompt: usize) -> Self {
        Self { choices_per_prompt: choices_per_prompt as u64, ..Self::default() }
    }

    /// Notes a `usage` object, which covers the whole stream so far.
    pub fn note_usage(&mut self, usage: Option<&[u8]>) {
        self.reported = usage.map_or(self.reported, |usage| read_usage(usage, self.reported));
    }

    /// Notes the `timings` of a choice that has ended.
    pub fn note_timings(&mut self, timings: &[u8]) {
        let Some(choice) = read_timings(timings) else { return };
        let sum = &mut self.timed;
        sum.prompt_tokens = sum.prompt_tokens.saturating_add(choice.prompt_tokens);
        sum.completion_tokens = sum.completion_tokens.saturating_add(choice.completion_tokens);
        sum.cached_tokens =
            choice.cached_tokens.map(|it| it.saturating_add(sum.cached_tokens.unwrap_or(0)));
        self.timed_choices += 1;
    }

    /// llama.cpp reports each choice by itself, and repeats the prompt for each.
    pub fn reported(&self) -> Option<TokenUsage> {
        if self.timed_choices <= usize::from(self.reported.is_some()) {
            return self.reported;
        }
        let repeats = self.choices_per_prompt.clamp(1, self.timed_choices as u64);
        Some(TokenUsage {
            prompt_tokens: self.timed.prompt_tokens / repeats,
            cached_tokens: self.timed.cached_tokens.map(|cached| cached / repeats),
            ..self.timed
        })
    }

    /// What has been reported, with no less output than the text suggests.
    pub fn estimate(&self) -> TokenUsage {
        let known = self.reported().unwrap_or_default();
        let completion_tokens = known.completion_tokens.max(self.text_bytes / BYTES_PER_TOKEN);
        TokenUsage { completion_tokens, ..known }
    }
}
