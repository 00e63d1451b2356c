//! Estimates a request's tokens from its body, without a tokenizer.
//!
//! Text is weighed by the class of each byte, since tokenizers spend a token on about four bytes of
//! English, but on one digit or one Chinese character. The whole body is read, so that every API's
//! name for a prompt is covered.

use std::borrow::Cow;

use plimsoll_protocol::json::{self, Cursor, MAX_DEPTH};
use plimsoll_protocol::{Route, strip_bom};

use super::completions;
use super::text_counts::TextCounts;

/// Weights are in hundredths of a token.
const TOKEN: u64 = 100;
/// For each class of [`TextCounts::bytes`], a byte's weight in `prompt` and in `least_prompt`.
const CLASS_WEIGHTS: [(u64, u64); 6] = [(20, 12), (65, 12), (100, 12), (6, 0), (40, 8), (75, 0)];
/// What a chat template adds to any prompt.
const TEMPLATE_TOKENS: u64 = 24;
/// An image, a sound or a file. The length of its encoding says little of its tokens.
const MEDIA_TOKENS: u64 = 1500;
/// A `data` that is shorter than this, or holds a space, is taken for text.
const MIN_ENCODED_BYTES: usize = 256;
const WORD_WEIGHT: u64 = 60;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TokenEstimate {
    /// It errs high for prose and code, and leaves out any stored history.
    pub prompt: u64,
    /// The fewest tokens that a tokenizer is likely to make of the prompt.
    pub least_prompt: u64,
    /// How many sequences are generated, over all prompts. It is 0 on a route that generates none.
    pub sequences: u64,
    /// The request's limit on each sequence, and the field that sets it.
    pub max_tokens: Option<(&'static str, u64)>,
    /// The work goes on after the response, which so has no usage.
    pub is_background: bool,
}

impl TokenEstimate {
    pub fn of(route: Route, body: &[u8]) -> Self {
        let limit_fields = limit_fields(route);
        let (mut text, mut limits) = (PromptWeight::default(), [None; 4]);
        let (mut choices, mut best_of, mut prompts, mut is_background) = (1, 1, 1, false);
        let mut cursor = Cursor::new(strip_bom(body));
        if !cursor.enter(b'{') {
            text.usual =
                TOKEN * if route == Route::Audio { MEDIA_TOKENS } else { body.len() as u64 };
            cursor = Cursor::new(&[]);
        }
        while !cursor.leave() {
            let key = key_at(&mut cursor);
            let mut count = || json::parse::<u64>(cursor.value()).filter(|&count| count > 0);
            match &*key {
                key if let Some(at) = limit_fields.iter().position(|it| it.as_bytes() == key) => {
                    limits[at] = count().map(|count| (limit_fields[at], count));
                }
                b"n" => choices = count().unwrap_or(1),
                b"best_of" => best_of = count().unwrap_or(1),
                b"background" => is_background = json::parse(cursor.value()) == Some(true),
                b"prompt" if route == Route::Completions && cursor.peek() == Some(b'[') => {
                    let list = cursor.value();
                    prompts = completions::prompt_count(list) as u64;
                    text.add_value(&mut Cursor::new(list), 1);
                }
                b"model" | b"metadata" | b"user" | b"stream" | b"stream_options" => {
                    cursor.value();
                }
                key => text.add_member(key, &mut cursor, 1),
            }
        }
        let generates = !limit_fields.is_empty();
        let least_prompt = (text.least / TOKEN).max(text.words);
        Self {
            prompt: (text.usual / TOKEN).max(least_prompt)
                + if generates { TEMPLATE_TOKENS } else { 1 },
            least_prompt,
            sequences: if generates { choices.max(best_of).saturating_mul(prompts) } else { 0 },
            max_tokens: limits.into_iter().flatten().next(),
            is_background: is_background && route == Route::Responses,
        }
    }
}

/// The fields that limit a route's output. The first that is given wins, and another API's has no effect.
fn limit_fields(route: Route) -> &'static [&'static str] {
    match route {
        Route::Chat => &["max_completion_tokens", "max_tokens"],
        Route::Completions | Route::Messages => &["max_tokens"],
        Route::Responses => &["max_output_tokens"],
        Route::Native | Route::Custom => {
            &["n_predict", "max_new_tokens", "max_completion_tokens", "max_tokens"]
        }
        _ => &[],
    }
}

/// The next key, unescaped.
fn key_at<'b>(cursor: &mut Cursor<'b>) -> Cow<'b, [u8]> {
    let key = cursor.value();
    if !key.contains(&b'\\') {
        return key.into();
    }
    json::text(&[b"\"", key, b"\""].concat()).unwrap_or_default().into_owned().into()
}

fn is_encoded(text: &[u8]) -> bool {
    text.len() >= MIN_ENCODED_BYTES && memchr::memchr(b' ', text).is_none()
}

#[derive(Default)]
struct PromptWeight {
    usual: u64,
    least: u64,
    /// Words and token ids, each of which is at least one token.
    words: u64,
}

impl PromptWeight {
    fn add_member(&mut self, key: &[u8], cursor: &mut Cursor, depth: usize) {
        let media = match key {
            b"image_url" | b"audio_url" | b"video_url" | b"input_audio" | b"file_data" => {
                usize::from(cursor.value() != b"null")
            }
            b"images" | b"image_data" => json::elements(cursor.value()).count(),
            b"data" | b"url" | b"signature" | b"encrypted_content"
                if cursor.peek() == Some(b'"') =>
            {
                let value = cursor.value();
                let is_encoded = is_encoded(value);
                if !is_encoded {
                    self.add_text(value);
                }
                usize::from(is_encoded && matches!(key, b"data" | b"url"))
            }
            _ => return self.add_value(cursor, depth),
        };
        self.usual += media as u64 * MEDIA_TOKENS * TOKEN;
    }

    fn add_value(&mut self, cursor: &mut Cursor, depth: usize) {
        if depth < MAX_DEPTH && cursor.enter(b'{') {
            while !cursor.leave() {
                // A key stands for a message's template, or is part of a tool's schema.
                let key = cursor.value();
                self.usual += 2 * TOKEN + 20 * key.len() as u64;
                self.add_member(key, cursor, depth + 1);
            }
        } else if depth < MAX_DEPTH && cursor.enter(b'[') {
            while !cursor.leave() {
                self.words += u64::from(cursor.peek().is_some_and(|byte| byte.is_ascii_digit()));
                self.add_value(cursor, depth + 1);
            }
        } else {
            let is_text = cursor.peek() == Some(b'"');
            let value = cursor.value();
            self.usual += TOKEN;
            if is_text && value.starts_with(b"data:") && is_encoded(value) {
                self.usual += MEDIA_TOKENS * TOKEN;
            } else if is_text {
                self.add_text(value);
            }
        }
    }

    /// `escaped` is the content of a JSON string.
    fn add_text(&mut self, escaped: &[u8]) {
        let counts = TextCounts::of(escaped);
        for (count, (usual, least)) in counts.bytes.into_iter().zip(CLASS_WEIGHTS) {
            self.usual += count * usual;
            self.least += count * least;
        }
        self.usual += counts.words * WORD_WEIGHT;
        self.words += counts.words;
    }
}
