//! The bound on sequences that are running or waiting.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use plimsoll_protocol::ApiError;

use crate::load::{Load, SequenceGuard};
use crate::metrics::Metrics;

pub struct Queue {
    capacity: usize,
    taken: Arc<AtomicUsize>,
    metrics: Arc<Metrics>,
    load: Option<Arc<Load>>,
}

/// One sequence's place, which is free again when this is dropped.
pub struct Place {
    taken: Arc<AtomicUsize>,
    _extra: Option<SequenceGuard>,
}

impl Queue {
    pub fn new(capacity: usize, metrics: &Arc<Metrics>, load: Option<Arc<Load>>) -> Self {
        Self { capacity, taken: Arc::default(), metrics: metrics.clone(), load }
    }

    /// A request gets all its places if any is free, so that small ones cannot starve a batch.
    pub fn enter(&self, count: usize) -> Result<Vec<Place>, ApiError> {
        let take = |taken: usize| (taken < self.capacity).then_some(taken + count);
        if self.taken.try_update(Relaxed, Relaxed, take).is_err() {
            self.metrics.refused.increment(1);
            return Err(ApiError::new(429, "The replica's queue is full.").with_code("queue_full"));
        }
        // The request's own count stands for the last sequence, which tends to end last.
        let extra =
            |number| self.load.as_ref().filter(|_| number < count).map(Load::enter_sequence);
        let place = |number| Place { taken: self.taken.clone(), _extra: extra(number) };
        Ok((1..=count).map(place).collect())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.taken.fetch_sub(1, Relaxed);
    }
}
