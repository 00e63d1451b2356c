//! Runs the scheduler against a stand-in model that checks every KV slot that it reads.

use std::collections::VecDeque;

use plimsoll_scheduler::{
    BlockHash, Chunk, GroupId, Scheduler, SchedulerConfig, SequenceId, SequenceSpec, TooLong,
};

pub struct Generation {
    salt: BlockHash,
    /// Grows when a step is run; `collected` of them are known to the host.
    tokens: Vec<u32>,
    collected: usize,
    final_len: usize,
}

pub struct Harness {
    pub scheduler: Scheduler<Generation>,
    /// Each slot holds a digest of the salt and the tokens up to its position.
    kv: Vec<u64>,
    in_flight: VecDeque<Vec<Chunk>>,
    pub finished_with_cached: Vec<usize>,
    /// The group that `add` adds to.
    pub group: GroupId,
}

impl Harness {
    pub fn new(limits: SchedulerConfig) -> Self {
        let kv = vec![0; limits.kv_tokens()];
        Self {
            scheduler: Scheduler::new(limits),
            kv,
            in_flight: VecDeque::new(),
            finished_with_cached: Vec::new(),
            group: 0,
        }
    }

    pub fn add(
        &mut self,
        key: &str,
        tokens: Vec<u32>,
        max_new_tokens: usize,
    ) -> Result<SequenceId, TooLong> {
        let (salt, prompt_tokens) = (BlockHash::salt([key.as_bytes()]), tokens.len());
        let mut block_hashes = Vec::new();
        salt.extend_chain(&mut block_hashes, &tokens, self.scheduler.limits().block_tokens);
        let request =
            SequenceSpec { prompt_tokens, max_new_tokens, block_hashes, reads_cache: true };
        let final_len = prompt_tokens + max_new_tokens;
        self.scheduler.add(
            self.group,
            request,
            Generation { salt, tokens, collected: prompt_tokens, final_len },
        )
    }

    /// Schedules and runs a step, then collects all but `overlap` of the steps in flight.
    pub fn step(&mut self, overlap: usize) -> Vec<Chunk> {
        let limits = self.scheduler.limits();
        let mut chunks = Vec::new();
        self.scheduler.schedule(&mut chunks);
        assert!(chunks.iter().map(|chunk| chunk.len).sum::<usize>() <= limits.max_step_tokens);
        assert!(self.scheduler.stats().running <= limits.max_running);
        // Backwards, so that a chunk that depends on an earlier one of the same step fails.
        chunks.iter().rev().for_each(|chunk| self.compute(chunk));
        self.in_flight.push_back(chunks.clone());
        while self.in_flight.len() > overlap {
            self.collect();
        }
        chunks
    }

    fn compute(&mut self, chunk: &Chunk) {
        let block_tokens = self.scheduler.limits().block_tokens;
        let sequence = self.scheduler.get_mut(chunk.id).unwrap();
        assert!(chunk.len > 0);
        assert!(
            chunk.len == 1 || chunk.start + chunk.len <= sequence.data.collected,
            "a prefill needs known tokens"
        );
        let mut digest = sequence.data.salt.0 as u64;
        for (position, &token) in sequence.data.tokens[..chunk.start + chunk.len].iter().enumerate()
        {
            digest =
                (digest ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23);
            let slot = sequence.block_table()[position / block_tokens] as usize * block_tokens
                + position % block_tokens;
            if position < chunk.start {
                assert_eq!(self.kv[slot], digest, "position {position} holds another context");
            } else {
                self.kv[slot] = digest;
            }
        }
        assert_eq!(chunk.samples, chunk.start + chunk.len == sequence.data.tokens.len());
        if chunk.samples {
            sequence.data.tokens.push(0);
            assert!(sequence.data.tokens.len() <= sequence.data.final_len);
        }
    }

    fn collect(&mut self) {
        let block_tokens = self.scheduler.limits().block_tokens;
        for chunk in self.in_flight.pop_front().unwrap().iter().filter(|chunk| chunk.samples) {
            let Some(sequence) = self.scheduler.get_mut(chunk.id) else { continue };
            sequence.data.collected += 1;
            let known = &sequence.data.tokens[..sequence.data.collected];
            sequence.data.salt.extend_chain(&mut sequence.block_hashes, known, block_tokens);
            if known.len() == sequence.data.final_len {
                self.finished_with_cached.push(sequence.cached_tokens());
                self.scheduler.remove(chunk.id);
            }
        }
    }

    pub fn drain(&mut self, overlap: usize) {
        for _ in 0..100_000 {
            if self.scheduler.is_empty() {
                let stats = self.scheduler.stats();
                assert_eq!((stats.running, stats.waiting, stats.kv_tokens_used), (0, 0, 0));
                assert_eq!(stats.prefill_tokens_waiting, 0);
                return;
            }
            self.step(overlap);
        }
        panic!("a sequence waits forever");
    }
}
