//! Which replica already holds the start of a prompt, found without a tokenizer.

mod fingerprint;
mod index;

pub use fingerprint::{Block, Fingerprint};
pub use index::{Common, Match, PrefixIndex};
