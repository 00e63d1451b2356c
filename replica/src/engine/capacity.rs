//! The bound on sequences that are running or waiting.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use plimsoll_protocol::ApiError;

use crate::load::{LoadCounter, SequenceGuard};
use crate::metrics::Metrics;

pub struct SequenceCapacity {
    limit: usize,
    taken: Arc<AtomicUsize>,
    metrics: Arc<Metrics>,
    load: Option<Arc<LoadCounter>>,
}

/// Counts one sequence against the limit until it is dropped.
pub struct SequencePermit {
    taken: Arc<AtomicUsize>,
    /// Counts the sequence in `/load`, unless its request's own count stands for it.
    _extra: Option<SequenceGuard>,
}

impl SequenceCapacity {
    pub fn new(limit: usize, metrics: &Arc<Metrics>, load: Option<Arc<LoadCounter>>) -> Self {
        Self { limit, taken: Arc::default(), metrics: metrics.clone(), load }
    }

    /// A request gets all its permits if any is free, so that a stream of small requests cannot
    /// starve one with many sequences.
    pub fn acquire(&self, count: usize) -> Result<Vec<SequencePermit>, ApiError> {
        let take = |taken: usize| (taken < self.limit).then_some(taken + count);
        if self.taken.try_update(Relaxed, Relaxed, take).is_err() {
            self.metrics.refused.increment(1);
            return Err(ApiError::new(429, "The replica's queue is full.").with_code("queue_full"));
        }
        // `/load` already counts the request once. That count stands for the last sequence, which
        // tends to end last.
        let extra =
            |number| self.load.as_ref().filter(|_| number < count).map(LoadCounter::enter_sequence);
        let permit = |number| SequencePermit { taken: self.taken.clone(), _extra: extra(number) };
        Ok((1..=count).map(permit).collect())
    }
}

impl Drop for SequencePermit {
    fn drop(&mut self) {
        self.taken.fetch_sub(1, Relaxed);
    }
}
