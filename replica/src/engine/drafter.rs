//! Where speculative decoding plugs into the step loop.

/// Guesses how a sequence goes on. A step verifies the guesses, so they cannot change the output:
/// right ones save steps, and wrong ones waste rows.
pub trait Drafter {
    /// Appends up to `most` guesses at what follows `tokens` to `draft`, which is empty. Each must
    /// be within the vocabulary.
    fn propose(&mut self, tokens: &[u32], most: usize, draft: &mut Vec<u32>);
}
