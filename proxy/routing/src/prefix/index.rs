//! A mirror of every upstream's prefix cache, as one radix tree with LRU eviction.
//!
//! Like an engine's cache, it keeps a prompt for as long as a request uses it, and then until it is
//! the least recently used, losing its end first. Hashes are chained, so a node is found by its
//! first block's hash and the tree needs no links. The work for a prompt follows the number of
//! branches on its path, whatever its length.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::node::{CacheState, CachedCopy, RadixNode, split};
use super::{Fingerprint, PrefixBlock};
use crate::Seconds;

/// How much of a prompt one upstream has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PrefixMatch {
    pub cached: u32,
    /// The part that requests in flight are using, which takes no further room.
    pub in_use: u32,
}

/// The longest start of a prompt that many others have in common, such as a system prompt.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct SharedPrefix {
    pub length: u32,
    /// How many prompts a further copy could expect to serve while it stays cached.
    pub reuses: f32,
}

impl PrefixMatch {
    /// Adds what `copy` has of `start..end`, if the match reaches that far.
    fn extend(&mut self, start: u32, end: u32, copy: &CachedCopy) {
        if self.cached == start {
            self.cached = end.min(copy.end);
            self.in_use = if copy.users > 0 { end } else { self.in_use };
        }
    }
}

#[derive(Debug, Default)]
pub struct PrefixIndex {
    nodes: HashMap<PrefixBlock, RadixNode>,
    /// How many nodes follow the block with this hash.
    branches: HashMap<u64, u32>,
    caches: Vec<CacheState>,
    clock: u64,
}

impl PrefixIndex {
    /// Sets `matches[slot]` for every upstream, which `matches` must have room for.
    pub fn look_up(&self, prompt: &Fingerprint, matches: &mut [PrefixMatch]) -> SharedPrefix {
        let mut common = SharedPrefix::default();
        matches.fill(PrefixMatch::default());
        let mut blocks = prompt.blocks();
        while let Some(node) = blocks.first().and_then(|first| self.nodes.get(first)) {
            let shared = node.shared_with(blocks);
            let end = blocks[shared - 1].end;
            for copy in &node.copies {
                matches[copy.slot as usize].extend(node.start, end, copy);
            }
            let branches = self.branches.get(&blocks[shared - 1].hash).copied().unwrap_or(0);
            let reuses = branches.saturating_sub(2) as f32 / (node.copies.len() + 1) as f32;
            if reuses * end as f32 > common.reuses * common.length as f32 {
                common = SharedPrefix { length: end, reuses };
            }
            blocks = if shared == node.blocks.len() { &blocks[shared..] } else { &[] };
        }
        common
    }

    /// The length of all prompts in flight on an upstream, with shared prefixes counted once.
    pub fn in_use(&self, slot: usize) -> u64 {
        self.caches.get(slot).map_or(0, |cache| cache.in_use)
    }

    /// A request with this prompt starts on `slot`, and must later be released or withdrawn.
    /// Returns what the upstream already had of the prompt and, if the end of that was idle, since
    /// when.
    pub fn acquire(&mut self, slot: usize, prompt: &Fingerprint) -> (PrefixMatch, Option<Seconds>) {
        let (mut found, mut idle_since) = (PrefixMatch::default(), None);
        if slot >= self.caches.len() {
            self.caches.resize_with(slot + 1, CacheState::default);
        }
        let (mut blocks, mut start, mut after) = (prompt.blocks(), 0, 0);
        while let Some(&first) = blocks.first() {
            let node = self.nodes.entry(first).or_insert_with(|| {
                *self.branches.entry(after).or_default() += 1;
                RadixNode { start, after, blocks: blocks.into(), copies: Vec::with_capacity(1) }
            });
            let shared = node.shared_with(blocks);
            let tail = (shared < node.blocks.len()).then(|| split(node, shared, &mut self.caches));
            let (cache, end) = (&mut self.caches[slot], node.end());
            let index = node.find(slot).unwrap_or_else(|index| {
                node.copies.insert(
                    index,
                    CachedCopy {
                        slot: slot as u32,
                        users: 0,
                        end: start,
                        proven: start,
                        output: 0,
                        released: 0,
                        released_at: 0.0,
                    },
                );
                index
            });
            let copy = &mut node.copies[index];
            found.extend(start, end, copy);
            if copy.end > start {
                idle_since = (copy.users == 0).then_some(copy.released_at);
            }
            if copy.users == 0 {
                cache.idle.remove(&(copy.released, Reverse(start)));
                cache.idle_length -= u64::from(copy.end - start + copy.output);
                cache.in_use += u64::from(end - start);
                copy.proven = copy.end;
            }
            *copy = CachedCopy { users: copy.users + 1, end, output: 0, ..*copy };
            (after, blocks, start) = (blocks[shared - 1].hash, &blocks[shared..], end);
            if let Some(tail) = tail.filter(|tail| !tail.copies.is_empty()) {
                *self.branches.entry(after).or_default() += 1;
                self.nodes.insert(tail.blocks[0], tail);
            }
        }
        (found, idle_since)
    }

    /// The request has ended, having generated output of this length.
    pub fn release(&mut self, slot: usize, prompt: &Fingerprint, output: u32, now: Seconds) {
        self.leave(slot, prompt, Some(output.min(1 << 30)), now);
    }

    /// The request has ended without running, so the upstream has no more of its prompt than
    /// before.
    pub fn withdraw(&mut self, slot: usize, prompt: &Fingerprint, now: Seconds) {
        self.leave(slot, prompt, None, now);
    }

    fn leave(&mut self, slot: usize, prompt: &Fingerprint, output: Option<u32>, now: Seconds) {
        self.clock += 1;
        let (mut blocks, cache) = (prompt.blocks(), &mut self.caches[slot]);
        while let Some(first) = blocks.first() {
            // Only a hash collision can break the path that `acquire` made.
            let Some(node) = self.nodes.get_mut(first) else { break };
            let Some(index) = node.find(slot).ok().filter(|&index| node.copies[index].users > 0)
            else {
                break;
            };
            let copy = &mut node.copies[index];
            blocks = blocks.get(node.blocks.len()..).unwrap_or_default();
            copy.users -= 1;
            copy.proven = output.map_or(copy.proven, |_| copy.end);
            if copy.users > 0 {
                continue;
            }
            cache.in_use -= u64::from(copy.end - node.start);
            if copy.proven == node.start {
                node.copies.remove(index);
                prune(&mut self.nodes, &mut self.branches, *first);
                continue;
            }
            (copy.end, copy.released, copy.released_at) = (copy.proven, self.clock, now);
            copy.output = output.filter(|_| blocks.is_empty()).unwrap_or(0);
            cache.idle_length += u64::from(copy.end - node.start + copy.output);
            cache.idle.insert((self.clock, Reverse(node.start)), *first);
        }
    }

    /// Evicts until the upstream holds at most `capacity`, with at most `max_nodes` idle nodes.
    pub fn trim(&mut self, slot: usize, capacity: u64, max_nodes: usize) {
        let Some(cache) = self.caches.get_mut(slot) else { return };
        loop {
            let excess = if cache.idle.len() > max_nodes {
                u64::MAX
            } else {
                (cache.in_use + cache.idle_length).saturating_sub(capacity)
            };
            let Some(oldest) = cache.idle.first_entry().filter(|_| excess > 0) else { return };
            let node = self.nodes.get_mut(oldest.get()).expect("an idle run is in the tree");
            let index = node.find(slot).expect("an idle run has its holder");
            let copy = &mut node.copies[index];
            let length = copy.end - node.start + copy.output;
            let evicted = excess.min(length.into()) as u32;
            cache.idle_length -= u64::from(evicted);
            copy.end -= evicted.saturating_sub(copy.output);
            copy.output = copy.output.saturating_sub(evicted);
            if evicted == length {
                node.copies.remove(index);
                prune(&mut self.nodes, &mut self.branches, oldest.remove());
            }
        }
    }

    /// The number of nodes in the tree, to which its memory is proportional.
    pub fn nodes(&self) -> usize {
        self.nodes.len()
    }
}

/// Removes the node that starts with `first`, if no upstream has a copy of it.
fn prune(
    nodes: &mut HashMap<PrefixBlock, RadixNode>,
    branches: &mut HashMap<u64, u32>,
    first: PrefixBlock,
) {
    if let Entry::Occupied(node) = nodes.entry(first)
        && node.get().copies.is_empty()
        && let Entry::Occupied(mut siblings) = branches.entry(node.remove().after)
    {
        *siblings.get_mut() -= 1;
        if *siblings.get() == 0 {
            siblings.remove();
        }
    }
}
