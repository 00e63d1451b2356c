//! What `bench` sends and `simulate` replays: conversations, generated or read from a file.

mod files;
mod generated;
pub mod words;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use clap::value_parser;
use plimsoll_scheduler::BlockHash;
use xxhash_rust::xxh3::xxh3_128;

pub use generated::Shape;

/// The longest prompt or answer that a workload may ask for.
const MAX_TOKENS: u32 = 10_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
}

/// A run of tokens. Segments with equal ids start with the same tokens.
#[derive(Debug, Clone, PartialEq)]
pub struct Segment {
    pub role: Role,
    pub id: u64,
    pub tokens: u32,
    /// Real text, where the source has it. Otherwise the text is made from `id`.
    pub text: Option<Arc<str>>,
}

impl Segment {
    pub fn new(role: Role, id: u64, tokens: u32) -> Self {
        Self { role, id, tokens, text: None }
    }

    pub fn write_text(&self, out: &mut String) {
        match &self.text {
            Some(text) => out.push_str(text),
            None => out.extend(self.token_ids().flat_map(|id| [" ", words::word(id)])),
        }
    }

    pub fn token_ids(&self) -> impl Iterator<Item = u8> + use<> {
        let id = self.id;
        (0u64..)
            .flat_map(move |index| mix(id.into(), index, 0).to_le_bytes())
            .take(self.tokens as usize)
    }
}

/// One request. Its prompt is the inputs and answers of all earlier turns, then `input`.
#[derive(Debug, Clone, PartialEq)]
pub struct Turn {
    /// Seconds between the end of the previous answer and this request.
    pub pause: f64,
    pub input: Vec<Segment>,
    pub answer: Segment,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Conversation {
    /// Seconds from the start of the run.
    pub start: f64,
    pub turns: Vec<Turn>,
}

impl Conversation {
    pub fn prompt(&self, turn: usize) -> impl Iterator<Item = &Segment> + Clone {
        let earlier =
            self.turns[..turn].iter().flat_map(|turn| turn.input.iter().chain([&turn.answer]));
        earlier.chain(&self.turns[turn].input)
    }

    pub fn prompt_tokens(&self, turn: usize) -> usize {
        self.prompt(turn).map(|segment| segment.tokens as usize).sum()
    }

    /// Hashes for each full block of a turn's prompt and answer, equal where the tokens are.
    pub fn block_hashes(&self, turn: usize, block_tokens: usize) -> Vec<BlockHash> {
        let mut hashes = Vec::new();
        let (mut earlier, mut start) = (0, 0);
        for segment in self.prompt(turn).chain([&self.turns[turn].answer]) {
            let end = start + segment.tokens as usize;
            let block_ends = hashes.len() + 1..=end / block_tokens;
            hashes.extend(
                block_ends.map(|blocks| BlockHash(mix(earlier, segment.id, blocks as u64))),
            );
            (earlier, start) = (mix(earlier, segment.id, u64::MAX - end as u64), end);
        }
        hashes
    }
}

fn mix(state: u128, first: u64, second: u64) -> u128 {
    xxh3_128(
        [state.to_le_bytes(), (u128::from(first) << 64 | u128::from(second)).to_le_bytes()]
            .as_flattened(),
    )
}

/// Conversations in order of their start.
#[derive(Debug, Clone, PartialEq)]
pub struct Workload {
    pub conversations: Vec<Conversation>,
    /// Whether the starts are a trace's own. If not, they are random, at one request a second.
    pub is_timed: bool,
}

impl Workload {
    pub fn requests(&self) -> usize {
        self.conversations.iter().map(|conversation| conversation.turns.len()).sum()
    }

    /// Requests a second. Infinite for a trace whose requests all start together.
    pub fn rate(&self) -> f64 {
        match self.conversations.last() {
            Some(last) if self.is_timed => self.requests() as f64 / last.start,
            _ => 1.0,
        }
    }

    /// Brings the starts closer together. Pauses within a conversation stay as they are.
    pub fn speed_up(&mut self, factor: f64) {
        self.conversations.iter_mut().for_each(|conversation| conversation.start /= factor);
    }

    fn truncate(&mut self, mut requests: usize) {
        self.conversations.retain_mut(|conversation| {
            conversation.turns.truncate(requests);
            requests -= conversation.turns.len();
            !conversation.turns.is_empty()
        });
    }
}

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Workload")]
pub struct WorkloadArgs {
    /// The kind of requests to generate
    #[arg(long, value_enum, default_value_t = Shape::Random)]
    pub workload: Shape,
    /// Replay a Mooncake (JSON lines) or Azure (CSV) trace, or a ShareGPT (JSON) file
    #[arg(long, value_name = "FILE", visible_alias = "dataset")]
    #[arg(conflicts_with_all = ["workload", "input_tokens", "output_tokens", "prefix_tokens"])]
    pub trace: Option<PathBuf>,
    /// How many requests to send [default: all of a file]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000_000))]
    pub requests: Option<u32>,
    /// New prompt tokens in a request; the mean, in chat and agent [default: 1024, 200, 1500]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_TOKENS)))]
    pub input_tokens: Option<u32>,
    /// Tokens in an answer; the mean, in chat and agent [default: 128, 300, 150]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_TOKENS)))]
    pub output_tokens: Option<u32>,
    /// Tokens of shared system prompt before the input [default: 0, 1000, 8000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=i64::from(MAX_TOKENS)))]
    pub prefix_tokens: Option<u32>,
    /// Runs with equal seeds send equal prompts, which a server may still have cached
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

impl WorkloadArgs {
    /// The defaults apply where the flags name no count or seed.
    pub fn load(&self, default_requests: usize, default_seed: u64) -> anyhow::Result<Workload> {
        let requests = self.requests.map(|requests| requests as usize);
        let seed = self.seed.unwrap_or(default_seed);
        let Some(path) = &self.trace else {
            let requests = requests.unwrap_or(default_requests);
            let mut workload = generated::generate(self, requests, seed);
            workload.truncate(requests);
            return Ok(workload);
        };
        let read = || files::parse(&std::fs::read(path)?, seed);
        let mut workload = read().with_context(|| format!("cannot read {}", path.display()))?;
        workload.truncate(requests.unwrap_or(usize::MAX));
        Ok(workload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_shared_exactly_as_far_as_tokens_are() {
        let hashes = |segments: &[(u64, u32)]| {
            let input =
                segments.iter().map(|&(id, tokens)| Segment::new(Role::User, id, tokens)).collect();
            let turn = Turn { pause: 0.0, input, answer: Segment::new(Role::Assistant, 0, 1) };
            Conversation { start: 0.0, turns: vec![turn] }.block_hashes(0, 4)
        };
        let base = hashes(&[(1, 10), (2, 10)]);
        let shared =
            |other: Vec<_>| base.iter().zip(&other).filter(|(ours, theirs)| ours == theirs).count();
        assert_eq!(base.len(), 5);
        assert_eq!(shared(hashes(&[(1, 10), (2, 7)])), 4);
        assert_eq!(shared(hashes(&[(1, 10), (3, 10)])), 2);
        assert_eq!(shared(hashes(&[(1, 9), (2, 11)])), 2);
        assert_eq!(shared(hashes(&[(3, 10), (2, 10)])), 0);
    }
}
