//! Finds the counts in a response that is too long to hold, wherever in it they are.

use memchr::memmem;
use plimsoll_protocol::json::Cursor;
use plimsoll_routing::TokenUsage;

use super::fields::UsageFields;

/// Pieces are gathered up to this size, and searched together.
const WINDOW_BYTES: usize = 32 << 10;
/// The end of each window is searched again with the next, since the counts may lie across the two.
const OVERLAP_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct UsageScanner {
    window: Vec<u8>,
    found: Option<TokenUsage>,
}

impl UsageScanner {
    pub fn push(&mut self, piece: &[u8]) {
        for part in piece.chunks(WINDOW_BYTES) {
            self.window.extend_from_slice(part);
            if self.window.len() >= WINDOW_BYTES {
                self.found = self.usage();
                self.window.drain(..self.window.len() - OVERLAP_BYTES);
            }
        }
    }

    /// The last counts so far.
    pub fn usage(&self) -> Option<TokenUsage> {
        let mut fields = UsageFields::default();
        for key in UsageFields::KEYS {
            // Inside a string the quotes would be escaped, so a match is a key.
            let written = format!("\"{key}\":");
            if let Some(at) = memmem::find_iter(&self.window, &written).last() {
                fields
                    .note(key.as_bytes(), Cursor::new(&self.window[at + written.len()..]).value());
            }
        }
        fields.read().or(self.found)
    }
}
