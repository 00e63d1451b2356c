//! Embedding and reranking. Requests share batches and take turns, so that a large one does not
//! hold up the others.

use std::collections::VecDeque;
use std::sync::mpsc;
use std::time::Instant;

use plimsoll_model::config::Task;
use plimsoll_model::{Encoder, EncoderInput, ModelLimits};
use plimsoll_protocol::ApiError;
use plimsoll_scheduler::Stats;
use tokio::sync::oneshot;

use super::queue::{Place, Queue};
use super::stopped;
use crate::metrics::Metrics;
use crate::text::Encoded;

pub(super) struct Item {
    tokens: Vec<u32>,
    token_types: Vec<u32>,
    queued: Instant,
    result: oneshot::Sender<Vec<f32>>,
    place: Place,
}

pub struct Pooler {
    /// The checkpoint wants a sigmoid over its scores.
    pub sigmoid: bool,
    arrivals: mpsc::Sender<Vec<Item>>,
    queue: Queue,
}

impl Pooler {
    pub(super) fn new(queue: Queue, task: Task) -> (Self, mpsc::Receiver<Vec<Item>>) {
        let (arrivals, receiver) = mpsc::channel();
        (Self { sigmoid: task == Task::Score { sigmoid: true }, arrivals, queue }, receiver)
    }

    /// For each input, its embedding or its one score. Dropping the future cancels the rest.
    pub async fn encode(&self, inputs: Vec<Encoded>) -> Result<Vec<Vec<f32>>, ApiError> {
        let places = self.queue.enter(inputs.len())?;
        let queued = Instant::now();
        let items = inputs.into_iter().zip(places).map(|(input, place)| {
            let mut token_types: Vec<_> = input.type_ids.into_iter().map(u32::from).collect();
            token_types.resize(input.ids.len(), 0);
            let (result, receiver) = oneshot::channel();
            (Item { tokens: input.ids, token_types, queued, result, place }, receiver)
        });
        let (items, receivers): (Vec<_>, Vec<_>) = items.unzip();
        self.arrivals.send(items).map_err(|_| stopped())?;
        // From the last, which wakes this task once instead of once a batch.
        let mut outputs = Vec::with_capacity(receivers.len());
        for receiver in receivers.into_iter().rev() {
            outputs.push(receiver.await.map_err(|_| stopped())?);
        }
        outputs.reverse();
        Ok(outputs)
    }
}

/// Returns when no request can arrive any more.
pub(super) fn run(
    encoder: &mut dyn Encoder,
    arrivals: &mpsc::Receiver<Vec<Item>>,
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

        let batch = take_turns(&mut waiting, limits);
        let left = || waiting.iter().flatten();
        *metrics.stats.lock() = Stats {
            running: batch.len(),
            waiting: left().count(),
            prefill_tokens_waiting: left().map(|item| item.tokens.len()).sum(),
            ..Stats::default()
        };

        let inputs = batch.iter().map(|item| {
            metrics.queue_time.record(item.queued.elapsed());
            EncoderInput { tokens: &item.tokens, token_types: &item.token_types }
        });
        let outputs = encoder.encode(&inputs.collect::<Vec<_>>())?;
        for (item, output) in batch.into_iter().zip(outputs) {
            metrics.prompt_tokens.increment(item.tokens.len() as u64);
            drop(item.place);
            // The request may have gone in the meantime.
            let _ = item.result.send(output);
        }
    }
}

/// Takes one input from each request in turn, while they fit.
fn take_turns(requests: &mut VecDeque<VecDeque<Item>>, limits: ModelLimits) -> Vec<Item> {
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
