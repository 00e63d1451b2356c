//! Copies of the records of requests that are queued or in flight.

use serde::Serialize;
use tokio::time::Instant;

use super::{
    format::milliseconds,
    record::{RecordSlot, RequestRecord},
};

#[derive(Clone, Copy)]
pub struct ActiveIndex(u32);

/// A slab whose vacant slots keep their buffers. It is as large as the load has ever been.
#[derive(Default)]
pub struct ActiveRequests {
    slots: Vec<RecordSlot>,
    vacant: Vec<ActiveIndex>,
}

impl ActiveRequests {
    /// Copies `record` to `index`, or to a vacant slot if it has no index yet.
    pub fn update(&mut self, index: Option<ActiveIndex>, record: &RequestRecord) -> ActiveIndex {
        let index = index.or_else(|| self.vacant.pop()).unwrap_or_else(|| {
            self.slots.push(RecordSlot::default());
            ActiveIndex(self.slots.len() as u32 - 1)
        });
        self.slots[index.0 as usize].fill(record);
        index
    }

    pub fn remove(&mut self, index: ActiveIndex) {
        self.slots[index.0 as usize].clear();
        self.vacant.push(index);
    }

    pub fn slot(&self, index: usize) -> Option<&RecordSlot> {
        self.slots.get(index)
    }
}

/// The streams that have no first token yet.
#[derive(Clone, Copy, Default, Serialize)]
pub struct FirstTokenWaits {
    pub waiting: u32,
    pub longest_wait_ms: f64,
}

impl FirstTokenWaits {
    pub fn add(&mut self, active: &RequestRecord, now: Instant) {
        if active.streamed && active.first_token.is_none() {
            self.waiting += 1;
            self.longest_wait_ms = self.longest_wait_ms.max(milliseconds(active.duration(now)));
        }
    }
}
