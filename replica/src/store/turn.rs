//! A conversation as a chain of turns. A follow-up shares the turns before it and copies none, so
//! memory grows with the conversation's length and not with its square.

use std::iter::successors;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Item;

/// What one response added to a conversation.
pub struct Turn {
    pub previous: Option<Arc<Turn>>,
    pub input: Box<[Item]>,
    pub output: Box<[Item]>,
    /// The size of this turn and of all those before it.
    conversation_bytes: usize,
    _charge: Charge,
}

impl Turn {
    /// The turn counts in `used` for as long as it lives, which a later turn may prolong.
    pub(super) fn new(
        previous: Option<Arc<Self>>,
        input: Vec<Item>,
        mut output: Vec<Item>,
        used: &Arc<AtomicUsize>,
    ) -> Self {
        output.iter_mut().for_each(|item| item.text.shrink_to_fit());
        let bytes = size_of::<Self>() + input.iter().chain(&output).map(Item::bytes).sum::<usize>();
        Self {
            conversation_bytes: bytes + previous.as_ref().map_or(0, |it| it.conversation_bytes),
            previous,
            input: input.into(),
            output: output.into(),
            _charge: Charge::new(used, bytes),
        }
    }

    pub fn conversation_bytes(&self) -> usize {
        self.conversation_bytes
    }

    /// Every item from the conversation's first to this turn's last.
    pub fn conversation(&self) -> Vec<&Item> {
        let turns = Vec::from_iter(successors(Some(self), |turn| turn.previous.as_deref()));
        turns.into_iter().rev().flat_map(|turn| turn.input.iter().chain(&turn.output)).collect()
    }
}

impl Drop for Turn {
    /// Dropping a long chain by recursion would overflow the stack.
    fn drop(&mut self) {
        let mut previous = self.previous.take();
        while let Some(mut turn) = previous.and_then(Arc::into_inner) {
            previous = turn.previous.take();
        }
    }
}

/// Counts some bytes as used until it is dropped.
pub(super) struct Charge {
    used: Arc<AtomicUsize>,
    bytes: usize,
}

impl Charge {
    pub(super) fn new(used: &Arc<AtomicUsize>, bytes: usize) -> Self {
        used.fetch_add(bytes, Relaxed);
        Self { used: used.clone(), bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}
