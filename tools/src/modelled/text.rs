//! A modelled replica's tokenizer and text. A token is a word or a line break. Each output token
//! follows from a hash of all those before it, so a stream that was continued elsewhere can be
//! checked.

use serde::Deserialize;
use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::workload::words::word;

const LINE_BREAK: &str = "\n";
/// How many tokens may come next, at any point.
pub const CHOICES: u8 = 4;

#[derive(Deserialize)]
pub struct GenerateRequest {
    #[serde(default)]
    messages: Vec<PromptMessage>,
    #[serde(default)]
    prompt: Value,
    pub max_tokens: Option<usize>,
    pub max_completion_tokens: Option<usize>,
    pub temperature: Option<f64>,
    pub seed: Option<i64>,
    pub stream: Option<bool>,
    pub stream_options: Option<UsageOption>,
}

#[derive(Deserialize)]
pub struct UsageOption {
    pub include_usage: Option<bool>,
}

#[derive(Deserialize)]
struct PromptMessage {
    #[serde(default)]
    content: Value,
}

impl GenerateRequest {
    pub fn tokens(&self) -> Vec<u32> {
        let mut tokens = Vec::new();
        for content in self.messages.iter().map(|message| &message.content).chain([&self.prompt]) {
            push_tokens(content, &mut tokens);
        }
        tokens
    }

    /// `None` for greedy decoding.
    pub fn sampling_seed(&self) -> Option<u64> {
        let samples = self.temperature.is_some_and(|temperature| temperature > 0.0);
        samples.then(|| self.seed.map_or_else(rand::random, i64::cast_unsigned))
    }
}

fn push_tokens(content: &Value, tokens: &mut Vec<u32>) {
    match content {
        Value::String(text) => tokens.extend(pieces(text).map(token)),
        Value::Number(id) => tokens.extend(id.as_u64().map(|id| id as u32)),
        Value::Array(parts) => parts.iter().for_each(|part| push_tokens(part, tokens)),
        Value::Object(_) => push_tokens(&content["text"], tokens),
        Value::Null | Value::Bool(_) => {}
    }
}

fn pieces(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(LINE_BREAK).flat_map(|line| {
        line.split_ascii_whitespace().chain(line.ends_with(LINE_BREAK).then_some(LINE_BREAK))
    })
}

fn token(piece: &str) -> u32 {
    xxh3_64(piece.as_bytes()) as u32
}

/// A token's text as it appears in the output.
pub fn spell(piece: &str) -> String {
    if piece == LINE_BREAK { piece.to_owned() } else { format!(" {piece}") }
}

/// A hash of all the tokens so far.
#[derive(Clone, Copy)]
struct ContextHash(u64);

impl ContextHash {
    fn of(tokens: &[u32]) -> Self {
        tokens.iter().fold(Self(0), |context, &token| context.with(token))
    }

    fn with(self, token: u32) -> Self {
        Self(xxh3_64_with_seed(&token.to_le_bytes(), self.0))
    }

    /// The tokens that may come next. Greedy decoding takes the first.
    fn choices(self) -> [&'static str; CHOICES as usize] {
        let [first, second, third, ..] = self.0.to_le_bytes();
        [word(first), word(second), word(third), LINE_BREAK]
    }
}

#[derive(Clone, Copy)]
pub struct OutputToken {
    pub piece: &'static str,
    /// Which of the tokens that could have come here it is, below [`CHOICES`].
    pub rank: u8,
}

/// Appends `count` tokens to `tokens`, and returns them. The first have the `given` ranks.
pub fn extend(
    tokens: &mut Vec<u32>,
    count: usize,
    given: &[u8],
    seed: Option<u64>,
) -> Vec<OutputToken> {
    let mut context = ContextHash::of(tokens);
    let next_token = |position| {
        let draw = |seed| xxh3_64_with_seed(&context.0.to_le_bytes(), seed) as u8 % CHOICES;
        let rank = given.get(position).copied().or(seed.map(draw)).unwrap_or(0);
        let piece = context.choices()[usize::from(rank)];
        tokens.push(token(piece));
        context = context.with(token(piece));
        OutputToken { piece, rank }
    };
    (0..count).map(next_token).collect()
}

/// The number of tokens in `text`, if a modelled replica could sample it in answer to `request`.
pub fn sampled_length(request: &[u8], text: &str) -> Option<usize> {
    let mut context =
        ContextHash::of(&serde_json::from_slice::<GenerateRequest>(request).ok()?.tokens());
    let (mut rest, mut count) = (text, 0);
    for piece in pieces(text) {
        rest = rest.strip_prefix(&spell(piece)).filter(|_| context.choices().contains(&piece))?;
        (context, count) = (context.with(token(piece)), count + 1);
    }
    rest.is_empty().then_some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_text_that_follows_from_its_prompt_passes_for_sampled() {
        let request = br#"{"prompt":"one two"}"#;
        let mut tokens = vec![token("one"), token("two")];
        let output = extend(&mut tokens, 200, &[], Some(1));
        let text: String = output.iter().map(|token| spell(token.piece)).collect();
        assert_eq!(sampled_length(request, &text), Some(200));
        for altered in [format!("\n{text}"), text.replacen(' ', "  ", 1), format!("{text} ")] {
            assert_eq!(sampled_length(request, &altered), None);
        }
    }
}
