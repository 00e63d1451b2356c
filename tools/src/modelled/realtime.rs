//! Runs a modelled replica in real time, on a thread of its own.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use plimsoll_scheduler::{SequenceSpec, Stats};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;

use super::ModelledReplica;

pub struct GeneratedToken {
    pub cached_prompt_tokens: usize,
}

#[derive(Clone, Copy)]
pub struct ModelledGauges {
    pub stats: Stats,
    pub generated_tokens: u64,
}

pub struct RealTimeReplica {
    requests: mpsc::Sender<(SequenceSpec, UnboundedSender<GeneratedToken>)>,
    gauges: watch::Receiver<ModelledGauges>,
}

impl RealTimeReplica {
    pub fn start(mut replica: ModelledReplica<UnboundedSender<GeneratedToken>>) -> Self {
        let (requests, arrivals) = mpsc::channel();
        let (publisher, gauges) = watch::channel(ModelledGauges {
            stats: replica.scheduler.stats(),
            generated_tokens: 0,
        });
        std::thread::spawn(move || {
            let mut generated_tokens = 0;
            // Steps end at set times, so that late wake-ups do not add up.
            let mut due = Instant::now();
            loop {
                let mut first = None;
                if replica.scheduler.is_empty() {
                    let Ok(arrival) = arrivals.recv() else { return };
                    (first, due) = (Some(arrival), Instant::now());
                }
                for (request, tokens) in first.into_iter().chain(arrivals.try_iter()) {
                    replica.add(request, tokens).expect("the server checks lengths");
                }
                let abandoned =
                    replica.scheduler.iter().filter(|(_, sequence)| sequence.data.data.is_closed());
                for id in abandoned.map(|(id, _)| id).collect::<Vec<_>>() {
                    replica.scheduler.remove(id);
                }
                due += Duration::from_secs_f64(replica.start_step().unwrap_or(0.0));
                publisher.send_replace(ModelledGauges {
                    stats: replica.scheduler.stats(),
                    generated_tokens,
                });
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                replica.finish_step(|sequence| {
                    generated_tokens += 1;
                    let _ = sequence
                        .data
                        .data
                        .send(GeneratedToken { cached_prompt_tokens: sequence.cached_tokens() });
                });
                publisher.send_replace(ModelledGauges {
                    stats: replica.scheduler.stats(),
                    generated_tokens,
                });
            }
        });
        Self { requests, gauges }
    }

    /// The request must fit the cache. Dropping the receiver cancels it.
    pub fn submit(&self, request: SequenceSpec) -> UnboundedReceiver<GeneratedToken> {
        let (sender, tokens) = unbounded_channel();
        self.requests.send((request, sender)).expect("the engine outlives its handle");
        tokens
    }

    pub fn gauges(&self) -> ModelledGauges {
        *self.gauges.borrow()
    }
}
