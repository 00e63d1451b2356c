//! Reads the counts in a response or an event. Engines' own routes and custom ones may spell them as
//! any API does, so one reader takes every spelling.

use plimsoll_protocol::json;
use plimsoll_routing::TokenUsage;

/// The top-level fields that hold counts, as JSON.
#[derive(Default, Clone, Copy)]
pub struct UsageFields<'a> {
    pub usage: Option<&'a [u8]>,
    /// llama.cpp's counts, of one choice.
    pub timings: Option<&'a [u8]>,
    /// Ollama's counts.
    prompt: Option<&'a [u8]>,
    output: Option<&'a [u8]>,
}

impl<'a> UsageFields<'a> {
    /// The keys that [`Self::note`] takes.
    pub const KEYS: [&'static str; 5] =
        ["usage", "meta_info", "timings", "prompt_eval_count", "eval_count"];

    #[inline]
    pub fn note(&mut self, key: &[u8], value: &'a [u8]) {
        match key {
            // The second is SGLang's.
            b"usage" | b"meta_info" if value != b"null" => self.usage = Some(value),
            b"timings" => self.timings = Some(value),
            b"prompt_eval_count" => self.prompt = Some(value),
            b"eval_count" => self.output = Some(value),
            _ => {}
        }
    }

    pub fn read(&self) -> Option<TokenUsage> {
        let of_ollama = || {
            let prompt_tokens = json::parse(self.prompt?)?;
            let completion_tokens = self.output.and_then(json::parse).unwrap_or(0);
            Some(TokenUsage { prompt_tokens, cached_tokens: None, completion_tokens })
        };
        let reported = self.usage.and_then(|usage| read_usage(usage, None));
        reported.or_else(|| read_timings(self.timings?)).or_else(of_ollama)
    }
}

/// Reads `value` over `known`, since the Messages API gives a stream's counts in two events.
pub fn read_usage(value: &[u8], known: Option<TokenUsage>) -> Option<TokenUsage> {
    let mut usage = known.unwrap_or_default();
    let (mut prompt, mut total, mut cached, mut beside_prompt) = (None, None, None, 0u64);
    let scanned = json::members(value, |key, value| {
        let count = || json::parse::<u64>(value);
        match key {
            b"prompt_tokens" | b"input_tokens" => prompt = count(),
            b"total_tokens" => total = count(),
            b"completion_tokens" | b"output_tokens" => {
                usage.completion_tokens = count().unwrap_or(0)
            }
            b"prompt_tokens_details" | b"input_tokens_details" => {
                cached = json::member(value, "cached_tokens").and_then(json::parse).or(cached);
            }
            b"cached_tokens" => cached = count().or(cached),
            b"cache_read_input_tokens" | b"cache_creation_input_tokens" => {
                beside_prompt = beside_prompt.saturating_add(count().unwrap_or(0));
                if key == b"cache_read_input_tokens" {
                    cached = count().or(cached);
                }
            }
            _ => {}
        }
    });
    // The Messages API leaves cached tokens out of `input_tokens`. Gateways that add its fields to
    // OpenAI's, which has a total, do not.
    let beside_prompt = if total.is_some() { 0 } else { beside_prompt };
    // A reranker gives only the total.
    let prompt = prompt.or(total.map(|total| total.saturating_sub(usage.completion_tokens)));
    let prompt = prompt.map_or(0, |prompt| prompt.saturating_add(beside_prompt));
    usage.prompt_tokens = usage.prompt_tokens.max(prompt);
    usage.cached_tokens = cached.or(usage.cached_tokens);
    if scanned.is_ok() && usage.prompt_tokens > 0 { Some(usage) } else { known }
}

pub fn read_timings(timings: &[u8]) -> Option<TokenUsage> {
    let count = |key| json::parse::<u64>(json::member(timings, key)?);
    let cached_tokens = count("cache_n");
    let prompt_tokens = count("prompt_n")?.saturating_add(cached_tokens.unwrap_or(0));
    Some(TokenUsage { prompt_tokens, cached_tokens, completion_tokens: count("predicted_n")? })
}
