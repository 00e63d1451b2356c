//! The generation loop: the scheduler chooses a step, the model runs it, and its tokens go out.
//!
//! On a device that works while the host does, step N+1's forward pass starts before step N is
//! collected, and takes its input tokens from N on the device. Its sampling follows the collection,
//! so grammars make their masks while the device works. A sequence that ends in N wastes one row.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use plimsoll_model::{BLOCK_TOKENS, Decoder};
use plimsoll_scheduler::{Chunk, Scheduler, SchedulerConfig, SequenceId};

use super::generator::Command;
use super::sequence::ChoiceState;
use crate::metrics::Metrics;

/// How long slow grammars may hold up each step, beyond the mask that is under way.
const SLOW_MASKS_PER_STEP: Duration = Duration::from_millis(50);

pub struct Batch {
    decoder: Box<dyn Decoder>,
    scheduler: Scheduler<ChoiceState>,
    /// The scheduler's name for each sequence, by its key.
    ids: BTreeMap<u64, SequenceId>,
    /// Sequences with slow grammars, which are paused until their turn for a mask comes.
    unmasked: VecDeque<SequenceId>,
    /// Kept in the scheduler until the step that has started with them is sampled.
    ended: Vec<SequenceId>,
    metrics: Arc<Metrics>,
}

impl Batch {
    pub fn new(decoder: Box<dyn Decoder>, metrics: Arc<Metrics>) -> Self {
        let scheduler = Scheduler::new(SchedulerConfig {
            block_tokens: BLOCK_TOKENS,
            blocks: decoder.kv_blocks(),
            max_step_tokens: decoder.limits().max_step_tokens,
            max_running: decoder.limits().max_sequences,
        });
        let batch = Self {
            decoder,
            scheduler,
            ids: BTreeMap::new(),
            unmasked: VecDeque::new(),
            ended: Vec::new(),
            metrics,
        };
        batch.publish();
        batch
    }

    /// Returns when no request can arrive any more.
    pub fn run(mut self, commands: &Receiver<Command>) -> anyhow::Result<()> {
        let (mut step, mut in_flight) = (Vec::new(), Vec::new());
        loop {
            if self.scheduler.is_empty() && in_flight.is_empty() {
                self.publish();
                let Ok(command) = commands.recv() else { return Ok(()) };
                self.obey(command)?;
            }
            commands.try_iter().try_for_each(|command| self.obey(command))?;
            self.update_slow_masks();
            self.scheduler.schedule(&mut step);
            self.publish();
            self.forward(&step)?;
            self.collect(&mut in_flight)?;
            self.sample(&mut step)?;
            std::mem::swap(&mut step, &mut in_flight);
            if self.decoder.steps_in_flight() == 1 {
                self.collect(&mut in_flight)?;
            }
            while let Some(id) = self.ended.pop() {
                self.end(id);
            }
        }
    }

    fn obey(&mut self, command: Command) -> anyhow::Result<()> {
        match command {
            Command::Add(sequences) => {
                let mut first_key = None;
                for mut sequence in sequences {
                    let (key, request) = (sequence.key, sequence.take_request());
                    let group = *first_key.get_or_insert(key);
                    // It fits: requests are held to `max_model_len`, which the cache can hold.
                    self.ids.insert(key, self.scheduler.add(group, request, sequence)?);
                }
            }
            Command::Cancel(keys) => {
                for (_, id) in self.ids.extract_if(keys, |_, _| true) {
                    self.scheduler.remove(id);
                }
            }
        }
        Ok(())
    }

    fn forward(&mut self, step: &[Chunk]) -> anyhow::Result<()> {
        if step.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        let vocabulary_size = self.decoder.limits().vocab_size;
        self.decoder.forward(&parts(&self.scheduler, step, vocabulary_size))?;

        let mut prompt_tokens = 0;
        for (row, &chunk) in step.iter().enumerate() {
            let sequence =
                &mut self.scheduler.get_mut(chunk.id).expect("it was just scheduled").data;
            sequence.row = row;
            prompt_tokens += sequence.prompt_tokens_in(chunk);
            if let Some(queued) = sequence.queued.take() {
                self.metrics.queue_time.record(started - queued);
            }
        }
        self.metrics.prompt_tokens.increment(prompt_tokens as u64);
        Ok(())
    }

    fn sample(&mut self, step: &mut [Chunk]) -> anyhow::Result<()> {
        if step.is_empty() {
            return Ok(());
        }
        let vocabulary_size = self.decoder.limits().vocab_size;
        self.decoder.sample(&parts(&self.scheduler, step, vocabulary_size))?;
        for chunk in step {
            // Paused since it was scheduled, it has drawn with a stale mask and must draw again.
            if self.scheduler.get(chunk.id).is_some_and(|scheduled| scheduled.paused) {
                self.scheduler.retract(chunk.id);
                chunk.samples = false;
            }
        }
        Ok(())
    }

    /// Waits for `step`, if there is one, and leaves it empty.
    fn collect(&mut self, step: &mut Vec<Chunk>) -> anyhow::Result<()> {
        if step.is_empty() {
            return Ok(());
        }
        let outputs = self.decoder.collect()?;
        let now = Instant::now();
        for (chunk, output) in step.drain(..).zip(outputs) {
            // It may have ended or been cancelled since the step was submitted.
            let Some(scheduled) = self.scheduler.get_mut(chunk.id) else { continue };
            scheduled.data.record_prompt_logprobs(chunk.start, output.prompt_logprobs);
            let Some(sampled) = output.sampled.filter(|_| chunk.samples) else { continue };
            self.metrics.generation_tokens.increment(1);
            let cached_tokens = scheduled.cached_tokens();
            let ended = scheduled.data.accept(sampled, cached_tokens, now, &self.metrics);
            scheduled.data.extend_hashes(&mut scheduled.block_hashes);
            if !ended && scheduled.data.has_slow_grammar() {
                scheduled.paused = true;
                self.unmasked.push_back(chunk.id);
            } else if ended || scheduled.data.update_mask() {
                self.ended.push(chunk.id);
            }
        }
        Ok(())
    }

    fn update_slow_masks(&mut self) {
        let started = Instant::now();
        while let Some(id) = self.unmasked.pop_front() {
            let Some(scheduled) = self.scheduler.get_mut(id) else { continue };
            scheduled.paused = false;
            if scheduled.data.update_mask() {
                self.end(id);
            }
            if started.elapsed() > SLOW_MASKS_PER_STEP {
                break;
            }
        }
    }

    fn end(&mut self, id: SequenceId) {
        if let Some(sequence) = self.scheduler.remove(id) {
            self.ids.remove(&sequence.key);
        }
    }

    fn publish(&self) {
        let stats = self.scheduler.stats();
        *self.metrics.stats.lock() = stats;
    }
}

fn parts<'a>(
    scheduler: &'a Scheduler<ChoiceState>,
    step: &[Chunk],
    vocabulary_size: usize,
) -> Vec<plimsoll_model::SequenceInput<'a>> {
    let part = |&chunk: &Chunk| {
        let scheduled = scheduler.get(chunk.id).expect("it is kept until it is sampled");
        scheduled.data.part(chunk, scheduled.block_table(), vocabulary_size)
    };
    step.iter().map(part).collect()
}

#[cfg(test)]
#[path = "batch_tests.rs"]
mod tests;
