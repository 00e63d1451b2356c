//! What a stream has produced so far: its token ids, and how far the client's text has come.

use plimsoll_protocol::json;
use xxhash_rust::xxh3::xxh3_64;

use super::Obstacle;
use super::chunk::{self, Chunk, Field};

/// This much of the client's text is enough to tell where it ends among the last tokens.
pub const TAIL_BYTES: usize = 48;

const NO_IDS: Obstacle = "Its vLLM gave no token ids, without which a sampled stream cannot be continued. A later version of vLLM gives them.";
const IN_TOOL_CALL: Obstacle = "vLLM cannot continue a sampled stream once a tool call has begun.";

/// Stands for a prompt's ids, which the next upstream can work out again.
#[derive(Clone, Copy, PartialEq)]
pub struct PromptDigest {
    pub tokens: usize,
    hash: u64,
}

impl PromptDigest {
    /// `list` is JSON with no spaces, as vLLM writes it.
    pub fn of_list(list: &[u8]) -> Self {
        Self { tokens: memchr::memchr_iter(b',', list).count() + 1, hash: xxh3_64(list) }
    }

    pub fn of(ids: &[u32]) -> Self {
        Self::of_list(&serde_json::to_vec(ids).expect("a list of numbers"))
    }
}

/// The end of the text that the client has in one field.
#[derive(Clone, Default)]
pub struct SentText {
    pub field: Field,
    /// The last bytes, which may start inside a character.
    pub tail: Vec<u8>,
    /// How many tokens had been generated when they were sent.
    pub tokens: usize,
    /// Those tokens are no more than it takes to cover the text.
    pub is_flushed: bool,
    /// The last of those tokens is the marker that ends reasoning, and `tail` includes it.
    pub is_closed: bool,
}

#[derive(Clone, Default)]
pub struct TokenLog {
    head: Box<[u8]>,
    pub prompt: Option<PromptDigest>,
    pub ids: Vec<u32>,
    /// How many ids are not in `ids`, because of the obstacle.
    dropped_ids: usize,
    pub sent: SentText,
    /// The end of the reasoning, once content has followed it.
    pub earlier_reasoning: Option<Box<SentText>>,
    /// The `text_offset` of a completion's next token.
    pub next_offset: u64,
    pub is_finished: bool,
    pub obstacle: Option<Obstacle>,
}

impl TokenLog {
    /// The [head](Chunk::head) of the first upstream's events.
    pub fn head(&self) -> &[u8] {
        &self.head
    }

    pub fn reasoning(&self) -> Option<&SentText> {
        let is_reasoning = self.sent.field == Field::Reasoning;
        is_reasoning.then_some(&self.sent).or(self.earlier_reasoning.as_deref())
    }

    pub fn kept_bytes(&self) -> usize {
        self.ids.capacity() * size_of::<u32>()
    }

    pub fn give_up(&mut self, obstacle: Obstacle) {
        self.obstacle.get_or_insert(obstacle);
        self.dropped_ids += std::mem::take(&mut self.ids).len();
    }

    /// How many tokens the output has, if vLLM has told.
    pub fn output_tokens(&self) -> Option<usize> {
        let is_told = self.prompt.is_some() && self.obstacle != Some(NO_IDS);
        is_told.then_some(self.ids.len() + self.dropped_ids)
    }

    pub fn push(&mut self, chunk: &Chunk) {
        if !chunk.has_choice || chunk.is_abort() {
            return;
        }
        if self.head.is_empty() {
            self.head = chunk.head.into();
            self.prompt = chunk.prompt_ids.map(PromptDigest::of_list);
        }
        let ids = chunk::numbers(chunk.token_ids.unwrap_or_default());
        if let Some(obstacle) = self.obstacle.or_else(|| self.obstacle_in(chunk)) {
            self.dropped_ids += ids.count();
            return self.give_up(obstacle);
        }
        for id in ids {
            if self.ids.len() == self.ids.capacity() {
                // Doubling could leave half of a long stream's log unused.
                self.ids.reserve_exact(self.ids.len() / 4 + 16);
            }
            self.ids.push(id);
        }
        for (field, text) in chunk.texts() {
            self.push_text(field, &json::text(text).unwrap_or_default());
        }
        self.next_offset += chunk.logprobs.map_or(0, offset_advance);
        self.is_finished |= chunk.finish_reason.is_some();
    }

    fn obstacle_in(&self, chunk: &Chunk) -> Option<Obstacle> {
        if self.prompt.is_none() || (chunk.token_ids.is_none() && chunk.texts().next().is_some()) {
            Some(NO_IDS)
        } else {
            chunk.has_tool_call.then_some(IN_TOOL_CALL)
        }
    }

    /// Notes that the client has all of the tokens' text, but for a marker that ends reasoning.
    pub fn flush(&mut self, closing_marker: Option<&str>) {
        if let Some(marker) = closing_marker {
            self.push_text(Field::Reasoning, marker.as_bytes());
            self.sent.is_closed = true;
        }
        (self.sent.tokens, self.sent.is_flushed) = (self.ids.len(), true);
    }

    fn push_text(&mut self, field: Field, text: &[u8]) {
        if field != self.sent.field || self.sent.is_closed {
            let ended = std::mem::replace(&mut self.sent, SentText { field, ..Default::default() });
            if ended.field == Field::Reasoning {
                self.earlier_reasoning = Some(Box::new(ended));
            }
        }
        let SentText { tail, tokens, is_flushed, .. } = &mut self.sent;
        let text = &text[text.len().saturating_sub(TAIL_BYTES)..];
        if tail.len() + text.len() > 2 * TAIL_BYTES {
            tail.drain(..tail.len() + text.len() - TAIL_BYTES);
        }
        tail.extend_from_slice(text);
        (*tokens, *is_flushed) = (self.ids.len(), false);
    }
}

/// A completion's offsets count the characters of the tokens that its log-probabilities name.
fn offset_advance(logprobs: &[u8]) -> u64 {
    let tokens = json::member(logprobs, "tokens").into_iter().flat_map(json::elements);
    let characters = |token| String::from_utf8_lossy(&json::text(token)?).chars().count().into();
    tokens.filter_map(characters).map(|count: usize| count as u64).sum()
}
