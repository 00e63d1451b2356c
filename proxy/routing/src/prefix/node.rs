//! The nodes of the prefix index, and what each upstream has of them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::PrefixBlock;
use crate::Seconds;

/// One upstream's copy of a node.
#[derive(Debug, Clone, Copy)]
pub(super) struct CachedCopy {
    pub slot: u32,
    pub users: u32,
    /// Where this upstream's copy ends, which is short of the node's end once eviction has begun.
    pub end: u32,
    /// While the copy has users: how far it would still reach if the upstream refused them all.
    pub proven: u32,
    /// The length of the output generated after this node, which takes room but has no hash.
    pub output: u32,
    pub released: u64,
    pub released_at: Seconds,
}

/// A run of blocks with no branch in it, from byte `start` of the prompts that share it.
#[derive(Debug)]
pub(super) struct RadixNode {
    pub start: u32,
    /// The hash of the block before this node.
    pub after: u64,
    pub blocks: Box<[PrefixBlock]>,
    /// The upstreams that have this node, sorted by slot. Never empty.
    pub copies: Vec<CachedCopy>,
}

impl RadixNode {
    pub fn end(&self) -> u32 {
        self.blocks[self.blocks.len() - 1].end
    }

    pub fn shared_with(&self, blocks: &[PrefixBlock]) -> usize {
        let most = self.blocks.len().min(blocks.len());
        if self.blocks[most - 1] == blocks[most - 1] {
            most
        } else {
            self.blocks.iter().zip(blocks).take_while(|(ours, theirs)| ours == theirs).count()
        }
    }

    pub fn find(&self, slot: usize) -> Result<usize, usize> {
        self.copies.binary_search_by_key(&(slot as u32), |copy| copy.slot)
    }
}

/// One upstream's totals, and its order of eviction.
#[derive(Debug, Default)]
pub(super) struct CacheState {
    /// The first blocks of the nodes that no request uses, in the order of eviction.
    pub idle: BTreeMap<(u64, Reverse<u32>), PrefixBlock>,
    pub idle_length: u64,
    pub in_use: u64,
}

/// Cuts `node` after `at` blocks and returns the rest, with the copies that reach into it.
pub(super) fn split(node: &mut RadixNode, at: usize, caches: &mut [CacheState]) -> RadixNode {
    let mut tail = RadixNode {
        start: node.blocks[at - 1].end,
        after: node.blocks[at - 1].hash,
        blocks: node.blocks[at..].into(),
        copies: Vec::new(),
    };
    node.blocks = node.blocks[..at].into();
    for copy in node.copies.iter_mut().filter(|copy| copy.end > tail.start) {
        tail.copies.push(CachedCopy { proven: copy.proven.max(tail.start), ..*copy });
        (copy.end, copy.proven, copy.output) = (tail.start, copy.proven.min(tail.start), 0);
        if copy.users == 0 {
            caches[copy.slot as usize]
                .idle
                .insert((copy.released, Reverse(tail.start)), tail.blocks[0]);
        }
    }
    tail
}
