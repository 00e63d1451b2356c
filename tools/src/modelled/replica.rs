//! The real scheduler, stepped by the cost model.

use plimsoll_scheduler::{
    Chunk, Scheduler, SchedulerConfig, Sequence, SequenceId, SequenceSpec, TooLong,
};

use super::cost::CostModel;

/// A sequence's progress, with the caller's `data`.
#[derive(Debug)]
pub struct ModelledOutput<T> {
    pub data: T,
    pub produced: usize,
    wanted: usize,
}

impl<T> ModelledOutput<T> {
    pub fn is_finished(&self) -> bool {
        self.produced == self.wanted
    }
}

/// A replica without a clock: the caller waits out each step, in real or virtual time.
#[derive(Debug)]
pub struct ModelledReplica<T> {
    pub scheduler: Scheduler<ModelledOutput<T>>,
    cost: CostModel,
    step: Vec<Chunk>,
}

impl<T> ModelledReplica<T> {
    pub fn new(limits: SchedulerConfig, cost: CostModel) -> Self {
        Self { scheduler: Scheduler::new(limits), cost, step: Vec::new() }
    }

    /// Generates exactly `max_new_tokens`. The block hashes may already cover the answer.
    pub fn add(&mut self, request: SequenceSpec, data: T) -> Result<SequenceId, TooLong> {
        let wanted = request.max_new_tokens;
        // All sequences are in one group, so that they run first come, first served, as in vLLM.
        self.scheduler.add(0, request, ModelledOutput { data, produced: 0, wanted })
    }

    /// The seconds until `finish_step` is due, or `None` if there is nothing to do.
    pub fn start_step(&mut self) -> Option<f64> {
        self.scheduler.schedule(&mut self.step);
        (!self.step.is_empty()).then(|| self.cost.step_seconds(&self.step))
    }

    /// Calls `on_token` for each sequence that gained a token, and removes the finished ones.
    pub fn finish_step(&mut self, mut on_token: impl FnMut(&mut Sequence<ModelledOutput<T>>)) {
        for chunk in self.step.drain(..).filter(|chunk| chunk.samples) {
            let Some(sequence) = self.scheduler.get_mut(chunk.id) else { continue };
            sequence.data.produced += 1;
            on_token(sequence);
            if sequence.data.is_finished() {
                self.scheduler.remove(chunk.id);
            }
        }
    }
}
