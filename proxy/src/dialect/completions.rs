//! OpenAI's completions API, `/v1/completions`. A stream is continued by adding the text so far to
//! the prompt.

use plimsoll_protocol::json;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::choices::{ChoicesApi, ChoicesDialect};
use super::continuation::{ContinuableDialect, EditableRequest};
use crate::engine::EngineProfile;

/// The API's limit for a request that gives none.
const DEFAULT_MAX_TOKENS: u64 = 16;

pub const COMPLETIONS: ChoicesDialect<CompletionsApi> = ChoicesDialect(CompletionsApi);

pub struct CompletionsApi;

impl ChoicesApi for CompletionsApi {
    /// A list of texts or of lists is several prompts, and a list of token ids is one.
    fn prompt_count(&self, input: &[u8]) -> usize {
        let is_prompt = |element: &&[u8]| matches!(element, [b'"' | b'[', ..]);
        json::elements(input).take_while(is_prompt).count().max(1)
    }
}

impl ContinuableDialect for CompletionsApi {
    fn token_limit(&self, request: &EditableRequest) -> Option<u64> {
        request.get("max_tokens").or(Some(DEFAULT_MAX_TOKENS))
    }

    fn empty_output(&self) -> (&'static str, Value) {
        ("text", json!(""))
    }

    fn token_ids_field(&self) -> Option<&'static str> {
        Some("prompt")
    }

    fn given_token_ids(&self, request: &EditableRequest) -> Option<Vec<u32>> {
        only_prompt(request)
    }

    fn append_text(&self, request: &mut EditableRequest, text: &str) -> Option<()> {
        request.set("prompt", only_prompt::<String>(request)? + text);
        Some(())
    }

    fn adapt_for_tokenize(&self, request: &mut EditableRequest, _: &EngineProfile) {
        request.set("prompt", only_prompt::<String>(request));
    }
}

/// The prompt, whether bare or the only one in a list.
fn only_prompt<T: DeserializeOwned>(request: &EditableRequest) -> Option<T> {
    request.get("prompt").or_else(|| request.get("prompt").map(|[prompt]: [T; 1]| prompt))
}
