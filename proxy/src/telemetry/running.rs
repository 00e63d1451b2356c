//! The requests that are queued or in flight.

use serde::Serialize;
use tokio::time::Instant;

use super::{Record, entry::Entry, milliseconds};

#[derive(Clone, Copy)]
pub struct Slot(u32);

/// A slab whose vacant entries keep their buffers. It is as large as the load has ever been.
#[derive(Default)]
pub struct Running {
    entries: Vec<Entry>,
    vacant: Vec<Slot>,
}

impl Running {
    /// Brings the request's entry up to date, or makes one if it has no `slot` yet.
    pub fn show(&mut self, slot: Option<Slot>, record: &Record) -> Slot {
        let slot = slot.or_else(|| self.vacant.pop()).unwrap_or_else(|| {
            self.entries.push(Entry::default());
            Slot(self.entries.len() as u32 - 1)
        });
        self.entries[slot.0 as usize].fill(record, None);
        slot
    }

    pub fn remove(&mut self, slot: Slot) {
        self.entries[slot.0 as usize].vacate();
        self.vacant.push(slot);
    }

    pub fn get(&self, at: usize) -> Option<&Entry> {
        self.entries.get(at)
    }
}

/// The streams that have no first token yet.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Waits {
    pub waiting: u32,
    pub longest_wait_ms: f64,
}

impl Waits {
    pub fn note(&mut self, running: &Entry, now: Instant) {
        if running.streamed && running.first_token.is_none() {
            self.waiting += 1;
            self.longest_wait_ms = self.longest_wait_ms.max(milliseconds(running.total(now)));
        }
    }
}
