//! A modelled replica's tokenizer and text. A token is a word or a line break. Each output token
//! follows from a hash of all those before it, so a stream that was continued elsewhere can be
//! checked.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::workload::words::word;

const LINE_BREAK: &str = "\n";

#[derive(Deserialize)]
pub struct GenerateRequest {
    #[serde(default)]
    messages: Vec<PromptMessage>,
    #[serde(default)]
    prompt: Value,
    pub max_tokens: Option<usize>,
    pub max_completion_tokens: Option<usize>,
    pub temperature: Option<f64>,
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

/// A token that is not in the vocabulary is written as its number.
pub fn decode(tokens: &[u32]) -> String {
    static PIECES: LazyLock<HashMap<u32, &str>> = LazyLock::new(|| {
        (0..=u8::MAX).map(word).chain([LINE_BREAK]).map(|piece| (token(piece), piece)).collect()
    });
    tokens
        .iter()
        .map(|id| PIECES.get(id).map_or_else(|| format!(" {id}"), |it| spell(it)))
        .collect()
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
    fn choices(self) -> [&'static str; 4] {
        let [first, second, third, ..] = self.0.to_le_bytes();
        [word(first), word(second), word(third), LINE_BREAK]
    }
}

/// Appends `count` tokens to `tokens`, and returns their pieces.
pub fn extend(tokens: &mut Vec<u32>, count: usize, samples: bool) -> Vec<&'static str> {
    let mut context = ContextHash::of(tokens);
    let next_piece = || {
        let choices = context.choices();
        let piece = choices[if samples { rand::random_range(0..choices.len()) } else { 0 }];
        tokens.push(token(piece));
        context = context.with(token(piece));
        piece
    };
    std::iter::repeat_with(next_piece).take(count).collect()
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
        let text: String = extend(&mut tokens, 200, true).into_iter().map(spell).collect();
        assert_eq!(decode(&tokens), format!(" one two{text}"));
        assert_eq!(sampled_length(request, &text), Some(200));
        for altered in [format!("\n{text}"), text.replacen(' ', "  ", 1), format!("{text} ")] {
            assert_eq!(sampled_length(request, &altered), None);
        }
    }
}
