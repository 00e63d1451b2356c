//! Reads a `usage` object. Engines' own routes and custom ones may spell it as any API does, so one
//! reader takes every spelling.

use plimsoll_protocol::json;
use plimsoll_routing::TokenUsage;

/// Reads `value` over `known`, since the Messages API gives a stream's counts in two events.
pub fn read(value: &[u8], known: Option<TokenUsage>) -> Option<TokenUsage> {
    let mut usage = known.unwrap_or_default();
    let (mut prompt, mut total, mut beside_prompt) = (None, None, 0u64);
    let scanned = json::members(value, |key, value| {
        let count = || json::parse::<u64>(value);
        match key {
            b"prompt_tokens" | b"input_tokens" => prompt = count(),
            b"total_tokens" => total = count(),
            b"completion_tokens" | b"output_tokens" => {
                usage.completion_tokens = count().unwrap_or(0)
            }
            b"prompt_tokens_details" | b"input_tokens_details" => {
                usage.cached_tokens = json::member(value, "cached_tokens").and_then(json::parse);
            }
            // The Messages API leaves these out of `input_tokens`.
            b"cache_read_input_tokens" | b"cache_creation_input_tokens" => {
                beside_prompt = beside_prompt.saturating_add(count().unwrap_or(0));
                if key == b"cache_read_input_tokens" {
                    usage.cached_tokens = count();
                }
            }
            _ => {}
        }
    });
    // A reranker gives only the total.
    let prompt = prompt.or(total.map(|total| total.saturating_sub(usage.completion_tokens)));
    let prompt = prompt.map_or(0, |prompt| prompt.saturating_add(beside_prompt));
    usage.prompt_tokens = usage.prompt_tokens.max(prompt);
    if scanned.is_ok() && usage.prompt_tokens > 0 { Some(usage) } else { known }
}
