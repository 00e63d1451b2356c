//! Which running sequence gives way when there is no room: one of the lowest priority, from a group
//! that holds more than its share if there is one, and the newest.

use super::Scheduler;
use crate::BlockId;

impl<T> Scheduler<T> {
    /// Finds a block for each running sequence's newest token, by preemption if need be.
    pub(super) fn extend_block_tables(&mut self) {
        let mut next = 0;
        while let Some(&slot) = self.running.get(next) {
            let sequence = &mut self.sequences[slot];
            let has_room = sequence.blocks.len() * self.config.block_tokens >= sequence.tokens;
            if has_room || !sequence.is_ready() {
                next += 1;
            } else if let Some(block) = self.pool.allocate() {
                sequence.blocks.push(block);
            } else {
                let victim = self.next_victim();
                self.preempt(victim);
                next -= usize::from(victim < next);
            }
        }
    }

    /// Preempts sequences below `priority` until `wanted` blocks are idle besides the idle ones among
    /// `hits`. Returns whether they are. It preempts none if all of them hold too few.
    pub(super) fn make_room(&mut self, wanted: usize, hits: &[BlockId], priority: i64) -> bool {
        loop {
            let idle_hits = hits.iter().filter(|&&block| self.pool.is_idle(block)).count();
            let missing = (wanted + idle_hits).saturating_sub(self.pool.idle());
            if missing == 0 {
                return true;
            }
            let lower = self.running_sequences().filter(|sequence| sequence.priority > priority);
            if lower.map(|sequence| sequence.blocks.len()).sum::<usize>() < missing {
                return false;
            }
            self.preempt(self.next_victim());
        }
    }

    /// The lowest priority that is running, which is the highest number.
    pub(super) fn lowest_running(&self) -> i64 {
        self.running_sequences().map(|sequence| sequence.priority).max().unwrap_or(i64::MIN)
    }

    /// An index in `running`, which must not be empty.
    pub(super) fn next_victim(&self) -> usize {
        let lowest = self.lowest_running();
        let newest = || self.running.iter().rposition(|&it| self.sequences[it].priority == lowest);
        self.newest_over_share(lowest).or_else(newest).expect("a sequence is running")
    }

    /// The index in `running` of the largest group's newest sequence, if that group is over its
    /// share. Only groups of this priority count.
    pub(super) fn newest_over_share(&self, priority: i64) -> Option<usize> {
        let peers = self.running_sequences().enumerate().filter(|(_, it)| it.priority == priority);
        let sizes = peers.map(|(index, sequence)| (index, self.groups[&sequence.group].running));
        let (index, size) = sizes.max_by_key(|&(_, size)| size)?;
        (size > self.config.fair_share()).then_some(index)
    }

    /// Frees the blocks of `running[index]`, and makes it the next of its group to be admitted.
    pub(super) fn preempt(&mut self, index: usize) {
        let slot = self.running.remove(index);
        let sequence = &mut self.sequences[slot];
        sequence.release_blocks(&mut self.pool, self.config.block_tokens);
        let group = self.groups.get_mut(&sequence.group).expect("it has this sequence");
        group.running -= 1;
        group.waiting.push_front(slot);
        group.waiting_tokens += sequence.prefill_left();
        self.totals.prefill_tokens_waiting += sequence.prefill_left();
        self.totals.preemptions_total += 1;
        let id = sequence.group;
        match (group.waiting.len(), group.running < self.config.fair_share()) {
            (1, true) => self.line_up_first(id),
            (1, false) => self.line_up_last(id),
            _ => {}
        }
    }
}
