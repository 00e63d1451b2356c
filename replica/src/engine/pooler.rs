//! Embedding and reranking. Requests share batches and take turns, so that a large one does not
//! hold up the others.

use std::collections::VecDeque;
use std::sync::mpsc;
use std::time::Instant;

use plimsoll_model::config::EncoderTask;
use plimsoll_model::{Encoder, EncoderInput, ModelLimits};
use plimsoll_protocol::ApiError;
use plimsoll_scheduler::Stats;
use tokio::sync::oneshot;

use super::capacity::{SequenceCapacity, SequencePermit};
use super::messages::engine_failed;
use crate::metrics::Metrics;
use crate::text::Encoded;

pub(super) struct PoolingInput {
    tokens: Vec<u32>,
    token_types: Vec<u32>,
    queued_at: Instant,
    result: oneshot::Sender<Vec<f32>>,
    permit: SequencePermit,
}

/// The handle through which requests reach an encoder.
pub struct Pooler {
    /// The checkpoint wants a sigmoid over its scores.
    pub sigmoid: bool,
    arrivals: mpsc::Sender<Vec<PoolingInput>>,
    capacity: SequenceCapacity,
}

impl Pooler {
    pub(super) fn new(
        capacity: SequenceCapacity,
        task: EncoderTask,
    ) -> (Self, mpsc::Receiver<Vec<PoolingInput>>) {
        let (arrivals, receiver) = mpsc::channel();
        (
            Self { sigmoid: task == EncoderTask::Score { sigmoid: true }, arrivals, capacity },
            receiver,
        )
    }

    /// For each input, its embedding or its one score. Dropping the future cancels the rest.
    pub async fn encode(&self, inputs: Vec<Encoded>) -> Result<Vec<Vec<f32>>, ApiError> {
        let permits = self.capacity.acquire(inputs.len())?;
        let queued_at = Instant::now();
        let items = inputs.into_iter().zip(permits).map(|(input, permit)| {
            let mut token_types: Vec<_> = input.type_ids.into_iter().map(u32::from).collect();
            token_types.resize(input.ids.len(), 0);
            let (result, receiver) = oneshot::channel();
            (PoolingInput { tokens: input.ids, token_types, queued_at, result, permit }, receiver)
        });
        let (items, receivers): (Vec<_>, Vec<_>) = items.unzip();
        self.arrivals.send(items).map_err(|_| engine_failed())?;
        // Waiting for the last input first wakes this task once instead of once a batch.
        let mut outputs = Vec::with_capacity(receivers.len());
        for receiver in receivers.into_iter().rev() {
            outputs.push(receiver.await.map_err(|_| engine_failed())?);
        }
        outputs.reverse();
        Ok(outputs)
    }
}

/// Returns when no request can arrive any more.
pub(super) fn run(
    encoder: &mut dyn Encoder,
    arrivals: &mpsc::Receiver<Vec<PoolingInput>>,
    metrics: &Metrics,
) -> anyhow::Result<()> {
    let limits = encoder.limits();
    let mut waiting = VecDeque::new();
    loop {
        if waiting.is_empty() {
            *metrics.stats.lock() = Stats::default();
            let Ok(items) = arrivals.recv() else { return Ok(()) };
            waiting.push_back(VecDeque::from(items));
        }
        waiting.extend(arrivals.try_iter().map(VecDeque::from));
        waiting.retain(|items| items.front().is_some_and(|item| !item.result.is_closed()));

        let batch = take_round_robin(&mut waiting, limits);
        let left = || waiting.iter().flatten();
        *metrics.stats.lock() = Stats {
            running: batch.len(),
            waiting: left().count(),
            prefill_tokens_waiting: left().map(|item| item.tokens.len()).sum(),
            ..Stats::default()
        };

        let inputs = batch.iter().map(|item| {
            metrics.queue_time.record(item.queued_at.elapsed());
            EncoderInput { tokens: &item.tokens, token_types: &item.token_types }
        });
        let outputs = encoder.encode(&inputs.collect::<Vec<_>>())?;
        for (item, output) in batch.into_iter().zip(outputs) {
            metrics.prompt_tokens.increment(item.tokens.len() as u64);
            drop(item.permit);
            // The request may have gone in the meantime.
            let _ = item.result.send(output);
        }
    }
}

/// Takes one input from each request in turn, while they fit.
fn take_round_robin(
    requests: &mut VecDeque<VecDeque<PoolingInput>>,
    limits: ModelLimits,
) -> Vec<PoolingInput> {
    let (mut batch, mut tokens) = (Vec::new(), 0);
    while batch.len() < limits.max_sequences
        && let Some(mut items) = requests.pop_front_if(|items| {
            tokens += items[0].tokens.len();
            tokens <= limits.max_step_tokens
        })
    {
        batch.extend(items.pop_front());
        if !items.is_empty() {
            requests.push_back(items);
        }
    }
    batch
}
