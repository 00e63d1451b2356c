//! Divides a step's tokens. Every decode has one, and prefill goes shortest remaining first.
//!
//! A stream gets one token a step, so a place in each step is worth little while a long prompt makes
//! the steps long. Prompts that need several steps therefore take short chunks while others run.

use super::{Chunk, SHARES, Scheduler};
use crate::{GroupId, SequenceId};

/// One group's prefill in a step.
struct Claim {
    group: GroupId,
    /// What its running sequences have left.
    wanted: usize,
    granted: usize,
}

impl<T> Scheduler<T> {
    pub(super) fn fill_step(&mut self, chunks: &mut Vec<Chunk>) {
        let (mut prefills, mut claims) = (Vec::new(), Vec::<Claim>::new());
        for index in 0..self.running.len() {
            let slot = self.running[index];
            let sequence = &self.sequences[slot];
            let (group, wanted) = (sequence.group, sequence.prefill_left());
            if !sequence.is_ready() {
                continue;
            } else if wanted == 0 {
                chunks.push(self.advance(slot, 1));
                continue;
            }
            let claim =
                claims.iter().rposition(|claim| claim.group == group).unwrap_or_else(|| {
                    claims.push(Claim { group, wanted: 0, granted: 0 });
                    claims.len() - 1
                });
            claims[claim].wanted += wanted;
            prefills.push((slot, claim));
        }
        if claims.is_empty() {
            return;
        }
        self.grant(&mut claims, chunks);
        for (slot, claim) in prefills {
            let Claim { group, granted, .. } = &mut claims[claim];
            if *granted > 0 {
                let chunk = self.advance(slot, *granted);
                *granted -= chunk.len;
                self.groups.get_mut(group).expect("it is running").prefilled += chunk.len;
                chunks.push(chunk);
            }
        }
    }

    /// `claims` are in order of admission.
    fn grant(&self, claims: &mut [Claim], decodes: &[Chunk]) {
        let step_tokens = self.limits.max_step_tokens;
        let is_long =
            |claim: &Claim| self.groups[&claim.group].prefilled + claim.wanted > step_tokens;
        let long: Vec<_> = claims.iter().filter(|c| is_long(c)).map(|claim| claim.group).collect();
        let is_bystander = |chunk: &Chunk| !long.contains(&self.sequences[chunk.id.slot].group);
        let mut budget = step_tokens - decodes.len();
        // It grows with the decodes, which would otherwise take most of the time of a short step.
        let mut long_budget = if long.len() < claims.len() || decodes.iter().any(is_bystander) {
            long.len() * step_tokens.div_ceil(SHARES) + SHARES * decodes.len()
        } else {
            budget
        };

        let mut order: Vec<_> = (0..claims.len()).map(|index| (index, usize::MAX)).collect();
        order.sort_by_cached_key(|&(index, _)| {
            claims[index].wanted + self.groups[&claims[index].group].waiting_tokens
        });
        // The oldest has a share first, so that shorter prompts cannot starve it.
        for (index, most) in std::iter::once((0, budget.div_ceil(SHARES))).chain(order) {
            let claim = &mut claims[index];
            let mut tokens = (claim.wanted - claim.granted).min(most).min(budget);
            if is_long(claim) {
                tokens = tokens.min(long_budget);
                long_budget -= tokens;
            }
            claim.granted += tokens;
            budget -= tokens;
        }
    }

    fn advance(&mut self, slot: usize, most: usize) -> Chunk {
        let sequence = &mut self.sequences[slot];
        let (start, len) = (sequence.computed, most.min(sequence.uncomputed()));
        sequence.computed += len;
        let samples = sequence.computed == sequence.tokens;
        sequence.tokens += usize::from(samples);
        sequence.publish(&mut self.pool, self.limits.block_tokens);
        Chunk { id: SequenceId { slot, serial: sequence.serial }, start, len, samples }
    }
}
