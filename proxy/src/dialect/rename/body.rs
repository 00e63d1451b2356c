//! Renames the model in JSON that arrives in pieces: one long value, or one on each line.

use std::ops::Range;
use std::sync::Arc;

use plimsoll_protocol::json::{self, Punctuation, Scanner};

use super::{ModelNaming, write_renamed};
use crate::config::ModelName;

/// A longer member is not the model's name, and is not held back.
const MAX_MEMBER_BYTES: usize = 4096;

pub struct BodyRenamer {
    asked: Arc<ModelName>,
    scanner: Scanner,
    /// The start of a top-level member, which is held back until the next punctuation.
    member: Option<Vec<u8>>,
}

impl BodyRenamer {
    pub fn new(naming: &ModelNaming) -> Self {
        Self { asked: naming.asked.clone(), scanner: Scanner::default(), member: None }
    }

    /// What the client gets for the next `piece`.
    pub fn push(&mut self, mut piece: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(piece.len() + self.asked.json.len());
        while !piece.is_empty() {
            let start = piece;
            let mut punctuation = self.scanner.next_punctuation(&mut piece);
            while self.member.is_none() && punctuation.is_some() && self.scanner.depth() > 1 {
                punctuation = self.scanner.next_punctuation(&mut piece);
            }
            let target = self.member.as_mut().unwrap_or(&mut out);
            target.extend_from_slice(&start[..start.len() - piece.len()]);
            let is_due =
                |held: &mut Vec<u8>| punctuation.is_some() || held.len() > MAX_MEMBER_BYTES;
            if let Some(member) = self.member.take_if(is_due) {
                match model_in(&member) {
                    Some(place) => write_renamed(&member, place, &self.asked, &mut out),
                    None => out.extend_from_slice(&member),
                }
            }
            if self.scanner.depth() == 1 && punctuation.is_some_and(|it| it != Punctuation::Close) {
                self.member = Some(Vec::new());
            }
        }
        out
    }

    /// What is still held back when the body ends, as it is if the JSON was cut short.
    pub fn finish(self) -> Vec<u8> {
        self.member.unwrap_or_default()
    }
}

/// The place of the value, if `member` gives a string as `model`.
fn model_in(member: &[u8]) -> Option<Range<usize>> {
    let after_name = member.trim_ascii_start().strip_prefix(b"\"model\"")?;
    let value = after_name.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start();
    let end = value.starts_with(b"\"").then(|| json::string_end(value, 1).ok())??;
    Some(json::place(member, &value[..end]))
}
