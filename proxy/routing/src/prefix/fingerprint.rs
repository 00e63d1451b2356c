//! Chained block hashes of a prompt.
//!
//! Blocks end with each message, so a follow-up matches its conversation exactly. Within a message
//! each is a sixteenth of what precedes it, so a shared prefix is found to within 6% and a prompt of
//! any size makes few blocks. Only what reaches the model is hashed: a message is the same whether
//! its role comes first or last, and whether its content is a string or a text part.

use std::ops::Range;
use std::sync::LazyLock;

use plimsoll_protocol::json::Cursor;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const MIN_BLOCK: u32 = 256;
const BLOCKS_PER_PREFIX: u32 = 16;
/// A run of tiny messages shares one block.
const MESSAGE_ENDS_PER_PREFIX: u32 = 256;
const MIN_MESSAGE_BLOCK: u32 = 16;
/// An image or a sound costs about a thousand tokens, however long its encoding is.
const MEDIA_BYTES: u32 = 4096;
const MAX_CONTENT_DEPTH: u32 = 3;
/// Far beyond any model's context, and low enough that positions never overflow.
const MAX_PROMPT_BYTES: u32 = 1 << 30;

/// A random seed, which keeps a client from crafting prompts whose hash chains collide.
static SECRET: LazyLock<u64> = LazyLock::new(rand::random);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PrefixBlock {
    /// The hash of this block and of all that precedes it.
    pub hash: u64,
    /// The length of the prompt up to the end of this block.
    pub end: u32,
}

/// Two prompts share blocks as far as they share a prefix. Lengths are in bytes of text.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Fingerprint {
    blocks: Vec<PrefixBlock>,
    /// The span of the last assistant message. An upstream that has everything before that message
    /// generated it, and so has it cached too.
    last_output: Range<u32>,
    /// A hash of the first user message, which every turn repeats and every proxy computes alike.
    conversation: Option<u64>,
}

impl Fingerprint {
    /// `parts` are raw JSON values in the order the engine reads them: model, cache salt, tools,
    /// system prompt, messages. Different keys share nothing.
    pub fn new(key: u64, parts: &[&[u8]]) -> Self {
        let mut builder =
            FingerprintBuilder { chain: key ^ *SECRET, ..FingerprintBuilder::default() };
        builder.fingerprint.blocks.reserve(64);
        for part in parts {
            let mut json = Cursor::new(part);
            if !json.enter(b'[') {
                builder.text(json.value());
            } else if json.peek().is_some_and(|first| first.is_ascii_digit()) {
                // Token ids, whose digits are about as long as the text they stand for.
                builder.text(part);
            } else {
                while !json.leave() {
                    builder.message(&mut json);
                }
            }
            builder.end_message();
        }
        builder.cut();
        builder.fingerprint
    }

    /// For prompts that are already hashed, in any unit of length. The blocks' ends must rise.
    pub fn from_blocks(blocks: Vec<PrefixBlock>) -> Self {
        Self { blocks, ..Self::default() }
    }

    pub fn length(&self) -> u32 {
        self.blocks.last().map_or(0, |block| block.end)
    }

    pub(crate) fn conversation(&self) -> Option<u64> {
        self.conversation
    }

    /// The length of the conversation's earlier turns, with the assistant's replies.
    pub(crate) fn history(&self) -> u32 {
        self.last_output.end
    }

    pub(super) fn blocks(&self) -> &[PrefixBlock] {
        &self.blocks
    }

    /// How much an upstream has cached, given how much of the prompt it has been sent before.
    pub(crate) fn cached_given(&self, matched: u32) -> u32 {
        if matched < MIN_BLOCK {
            0
        } else if self.last_output.contains(&matched) {
            self.last_output.end
        } else {
            matched
        }
    }
}

#[derive(Default)]
struct FingerprintBuilder<'a> {
    fingerprint: Fingerprint,
    chain: u64,
    /// A hash chain without the secret, which every proxy computes alike.
    public_chain: u64,
    length: u32,
    /// The current message's pieces, kept until its role is known.
    pieces: Vec<MessagePiece<'a>>,
}

enum MessagePiece<'a> {
    Text(&'a [u8]),
    Media(&'a [u8]),
}

impl<'a> FingerprintBuilder<'a> {
    /// Hashes the next message, tool, or prompt of a batch.
    fn message(&mut self, json: &mut Cursor<'a>) {
        let start = self.length;
        let role = self.gather(json, 0);
        self.text(role);
        self.hash_pieces();
        if role == b"user" {
            self.fingerprint.conversation.get_or_insert(self.public_chain);
        }
        if role == b"assistant" {
            self.fingerprint.last_output = start..self.length;
        }
        self.end_message();
    }

    /// Collects the pieces of a message, of its content or of a content part, and returns its role.
    fn gather(&mut self, json: &mut Cursor<'a>, depth: u32) -> &'a [u8] {
        let mut role: &[u8] = &[];
        if (1..=MAX_CONTENT_DEPTH).contains(&depth) && json.enter(b'[') {
            while !json.leave() {
                self.gather(json, depth + 1);
            }
        } else if depth <= MAX_CONTENT_DEPTH + 1 && json.enter(b'{') {
            while !json.leave() {
                match json.value() {
                    b"role" => role = json.value(),
                    b"content" => drop(self.gather(json, depth + 1)),
                    // Clients move their cache marker to the newest message on every turn.
                    b"type" | b"cache_control" => drop(json.value()),
                    b"image_url" | b"video_url" | b"audio_url" | b"input_audio" | b"source"
                    | b"file" | b"file_data" => {
                        self.push(MessagePiece::Media(json.value()));
                    }
                    _ if json.peek() == Some(b'n') => drop(json.value()),
                    _ => self.push(MessagePiece::Text(json.value())),
                }
            }
        } else {
            self.push(MessagePiece::Text(json.value()));
        }
        role
    }

    fn push(&mut self, piece: MessagePiece<'a>) {
        // Bounds the memory that a message of very many parts takes.
        if self.pieces.len() == 1024 {
            self.hash_pieces();
        }
        self.pieces.push(piece);
    }

    fn hash_pieces(&mut self) {
        let mut pieces = std::mem::take(&mut self.pieces);
        for piece in pieces.drain(..) {
            match piece {
                MessagePiece::Text(text) => self.text(text),
                MessagePiece::Media(data) => {
                    self.absorb(data, MEDIA_BYTES);
                    if self.room() == 0 {
                        self.cut();
                    }
                }
            }
        }
        self.pieces = pieces;
    }

    fn text(&mut self, mut text: &[u8]) {
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.len().min(self.room() as usize));
            self.absorb(piece, piece.len() as u32);
            if self.room() == 0 {
                self.cut();
            }
            text = rest;
        }
    }

    fn absorb(&mut self, bytes: &[u8], length: u32) {
        // Seeding the long hash itself would cost a key schedule for each piece.
        let hash = xxh3_64(bytes);
        self.chain = xxh3_64_with_seed(&hash.to_le_bytes(), self.chain);
        self.public_chain = self.public_chain.rotate_left(7) ^ hash;
        self.length = (self.length + length).min(MAX_PROMPT_BYTES);
    }

    /// The bytes that the open block still has room for.
    fn room(&self) -> u32 {
        let start = self.fingerprint.length();
        (start + MIN_BLOCK.max(start / BLOCKS_PER_PREFIX)).saturating_sub(self.length)
    }

    fn end_message(&mut self) {
        if self.length - self.fingerprint.length()
            >= MIN_MESSAGE_BLOCK.max(self.length / MESSAGE_ENDS_PER_PREFIX)
        {
            self.cut();
        }
    }

    fn cut(&mut self) {
        if self.length > self.fingerprint.length() {
            self.fingerprint.blocks.push(PrefixBlock { hash: self.chain, end: self.length });
        }
    }
}
