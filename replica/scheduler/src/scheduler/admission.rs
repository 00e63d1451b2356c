//! Which sequences run. Groups are admitted round robin, a share of the places at a turn, and a
//! group that holds more than its share is the first to be preempted.

use super::{SHARES, Scheduler};
use crate::{BlockId, GroupId};

/// What a sequence needs beside a cached prompt: the prompt's last block, and the answer's first.
const BLOCKS_PER_CHOICE: usize = 2;

/// Why a group's next sequence does not start in this step.
enum Obstacle {
    /// It lacks a place or KV blocks.
    NoRoom,
    /// It would gain nothing by starting now.
    TooEarly,
}

impl<T> Scheduler<T> {
    /// Finds a block for each running sequence's newest token, by preemption if need be.
    pub(super) fn extend_block_tables(&mut self) {
        let mut next = 0;
        while let Some(&slot) = self.running.get(next) {
            let sequence = &mut self.sequences[slot];
            let has_room = sequence.blocks.len() * self.limits.block_tokens >= sequence.tokens;
            if has_room || !sequence.is_ready() {
                next += 1;
            } else if let Some(block) = self.pool.allocate() {
                sequence.blocks.push(block);
            } else {
                let victim = self.newest_over_share().unwrap_or(self.running.len() - 1);
                self.preempt(victim);
                next -= usize::from(victim < next);
            }
        }
    }

    pub(super) fn admit_waiting(&mut self) {
        let (share, mut passed_over, mut reserved) = (self.limits.share_of_places(), 0, 0);
        // The first group that waits for room with nothing running. Later arrivals could keep taking
        // that room, so they get only a share of the blocks in all while it waits.
        let mut blocked: Option<GroupId> = None;
        while passed_over <= self.limits.places()
            && let Some(&id) = self.turns.get(passed_over)
        {
            let idle = self.pool.idle();
            let yielded = blocked.map(|blocked| self.groups[&blocked].yielded_blocks);
            let allowed = yielded.map_or(idle, |yielded| {
                let in_all = self.limits.blocks / SHARES;
                // More would crowd the answers that are growing, and cause preemptions.
                let spare = idle.saturating_sub(self.running.len());
                in_all.saturating_sub(yielded).min(in_all / SHARES).min(spare)
            });
            let admitted = self.admit(id, reserved.max(idle.saturating_sub(allowed)));
            if let Some(blocked) = blocked.and_then(|blocked| self.groups.get_mut(&blocked))
                && admitted.is_ok()
            {
                blocked.yielded_blocks += idle.saturating_sub(self.pool.idle()).max(1);
            }
            let group = self.groups.get_mut(&id).expect("a group lasts while it has sequences");
            match admitted {
                Ok(()) if group.waiting.is_empty() => drop(self.turns.remove(passed_over)),
                Ok(()) if group.admitted.is_multiple_of(share) => {
                    self.turns.remove(passed_over);
                    self.turns.push_back(id);
                }
                Ok(()) => {}
                // It was preempted, so the free blocks hold its cached work.
                Err(Obstacle::NoRoom) if group.running == 0 && group.admitted > 0 => break,
                Err(Obstacle::NoRoom) => {
                    blocked = blocked.or((group.running == 0).then_some(id));
                    passed_over += 1;
                }
                // Choices that run together keep one copy of their prompt in the cache, and for
                // the shortest time. So later groups leave them room.
                Err(Obstacle::TooEarly) => {
                    reserved += BLOCKS_PER_CHOICE * group.waiting.len().min(share);
                    passed_over += 1;
                }
            }
        }
    }

    /// Starts a group's next sequence if its whole prompt fits, so that no prefill stalls halfway.
    fn admit(&mut self, id: GroupId, reserved_blocks: usize) -> Result<(), Obstacle> {
        let (group, block_tokens) = (&self.groups[&id], self.limits.block_tokens);
        let victim = if self.running.len() < self.limits.places() {
            None
        } else if group.running < self.limits.share_of_places() {
            Some(self.newest_over_share().ok_or(Obstacle::NoRoom)?)
        } else {
            return Err(Obstacle::NoRoom);
        };
        let slot = group.waiting[0];
        if self.sequences[slot].is_spent() || group.running > 0 && self.fills_a_step(id) {
            return Err(Obstacle::TooEarly);
        }
        let hits = self.cached_prefix(slot)?;
        let fresh = self.sequences[slot].tokens.div_ceil(block_tokens) - hits.len();
        let revived = hits.iter().filter(|&&block| self.pool.is_idle(block)).count();
        if fresh + revived + reserved_blocks > self.pool.idle() {
            return Err(Obstacle::NoRoom);
        }

        if let Some(victim) = victim {
            self.preempt(victim);
        }
        let sequence = &mut self.sequences[slot];
        let group = self.groups.get_mut(&id).expect("it was just read");
        group.waiting.pop_front();
        group.waiting_tokens -= sequence.prefill_left();
        group.running += 1;
        group.admitted += 1;
        self.totals.prefill_tokens_waiting -= sequence.prefill_left();
        self.running.push(slot);

        hits.iter().for_each(|&block| self.pool.hold(block));
        sequence.published = hits.len();
        sequence.computed = hits.len() * block_tokens;
        sequence.blocks = hits;
        sequence.blocks.extend((0..fresh).map_while(|_| self.pool.allocate()));
        if sequence.cached_tokens.is_none() {
            sequence.cached_tokens = Some(sequence.computed);
            self.totals.prompt_tokens_total += sequence.tokens as u64;
            self.totals.cached_tokens_total += sequence.computed as u64;
        }
        Ok(())
    }

    fn fills_a_step(&self, id: GroupId) -> bool {
        let members = self.running_sequences().filter(|sequence| sequence.group == id);
        members.map(|sequence| sequence.uncomputed()).sum::<usize>() >= self.limits.max_step_tokens
    }

    /// Waiting for a block that a running sequence is about to compute is cheaper than computing it
    /// twice.
    fn cached_prefix(&self, slot: usize) -> Result<Vec<BlockId>, Obstacle> {
        let (sequence, block_tokens) = (&self.sequences[slot], self.limits.block_tokens);
        // The last token is always computed, because sampling needs its logits.
        let reusable = if sequence.reads_cache { (sequence.tokens - 1) / block_tokens } else { 0 };
        let hashes = &sequence.block_hashes[..reusable.min(sequence.block_hashes.len())];
        let hits: Vec<_> = hashes.iter().map_while(|hash| self.pool.find(hash)).collect();
        let next = hits.len();
        let is_coming = hashes.get(next).is_some_and(|missing| {
            self.running_sequences().any(|other| {
                (other.published..other.tokens / block_tokens).contains(&next)
                    && other.block_hashes.get(next) == Some(missing)
            })
        });
        if is_coming { Err(Obstacle::TooEarly) } else { Ok(hits) }
    }

    /// The index in `running` of the largest group's newest sequence, if that group is over its share.
    fn newest_over_share(&self) -> Option<usize> {
        let sizes = self.running_sequences().map(|sequence| self.groups[&sequence.group].running);
        let (index, size) = sizes.enumerate().max_by_key(|&(_, size)| size)?;
        (size > self.limits.share_of_places()).then_some(index)
    }

    fn preempt(&mut self, index: usize) {
        let slot = self.running.remove(index);
        let sequence = &mut self.sequences[slot];
        sequence.release_blocks(&mut self.pool, self.limits.block_tokens);
        let group = self.groups.get_mut(&sequence.group).expect("it has this sequence");
        group.running -= 1;
        if group.waiting.is_empty() {
            if group.running < self.limits.share_of_places() {
                self.turns.push_front(sequence.group);
            } else {
                self.turns.push_back(sequence.group);
            }
        }
        group.waiting.push_front(slot);
        group.waiting_tokens += sequence.prefill_left();
        self.totals.prefill_tokens_waiting += sequence.prefill_left();
        self.totals.preemptions_total += 1;
    }
}
