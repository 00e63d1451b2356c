//! OpenAI's completions API, `/v1/completions`.

use plimsoll_protocol::json;

use super::choices::ChoicesDialect;

pub const COMPLETIONS: ChoicesDialect = ChoicesDialect { prompt_count };

/// A list of texts or of lists is several prompts, and a list of token ids is one.
pub fn prompt_count(input: &[u8]) -> usize {
    let is_prompt = |element: &&[u8]| matches!(element, [b'"' | b'[', ..]);
    json::elements(input).take_while(is_prompt).count().max(1)
}
