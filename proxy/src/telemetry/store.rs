//! The state that all requests' recorders write to, and that the admin port reads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metrics_exporter_prometheus::PrometheusRecorder;
use parking_lot::{Mutex, MutexGuard};

use super::{
    active::ActiveRequests,
    history::History,
    metrics::RequestMetrics,
    recent::RecentRequests,
    record::{RecordSlot, RequestRecord},
    usage::{KeyUsage, UsageLedger},
};

/// Slots or keys read under one hold of the lock, which the data path may be waiting for.
const SLOTS_PER_LOCK: usize = 128;

pub struct RecordStore {
    sinks: Mutex<RecordSinks>,
    /// Outside the lock, since every relayed event adds to it.
    output_tokens: AtomicU64,
}

/// Everything that takes records. They share one lock, so that an update takes it once.
pub struct RecordSinks {
    pub metrics: RequestMetrics,
    pub usage: UsageLedger,
    pub active: ActiveRequests,
    pub recent: RecentRequests,
    pub history: History,
}

impl RecordStore {
    pub fn new(recorder: PrometheusRecorder) -> Self {
        let sinks = RecordSinks {
            metrics: RequestMetrics::new(recorder),
            usage: UsageLedger::default(),
            active: ActiveRequests::default(),
            recent: RecentRequests::default(),
            history: History::default(),
        };
        Self { sinks: Mutex::new(sinks), output_tokens: AtomicU64::new(0) }
    }

    pub fn lock(&self) -> MutexGuard<'_, RecordSinks> {
        self.sinks.lock()
    }

    pub fn add_output_tokens(&self, tokens: u64) {
        self.output_tokens.fetch_add(tokens, Relaxed);
    }

    pub fn output_tokens(&self) -> u64 {
        self.output_tokens.load(Relaxed)
    }

    pub fn copy_usage(&self) -> Vec<KeyUsage> {
        let (mut keys, mut from) = (Vec::new(), Some(0));
        while let Some(start) = from {
            keys.reserve(SLOTS_PER_LOCK);
            let sinks = self.lock();
            from = sinks.usage.copy_part(start, SLOTS_PER_LOCK, &mut keys);
            MutexGuard::unlock_fair(sinks);
        }
        keys
    }

    pub async fn for_each_active(&self, read: impl FnMut(&RequestRecord)) {
        self.scan(|sinks, index| sinks.active.slot(index), read).await;
    }

    pub async fn for_each_recent(&self, read: impl FnMut(&RequestRecord)) {
        self.scan(|sinks, index| sinks.recent.slot(index), read).await;
    }

    /// Reads the slots at 0, 1, 2 and so on, until `slot_at` has no more.
    async fn scan(
        &self,
        slot_at: fn(&RecordSinks, usize) -> Option<&RecordSlot>,
        mut read: impl FnMut(&RequestRecord),
    ) {
        for start in (0..).step_by(SLOTS_PER_LOCK) {
            {
                let sinks = self.lock();
                for index in start..start + SLOTS_PER_LOCK {
                    let Some(slot) = slot_at(&sinks, index) else { return };
                    slot.get().into_iter().for_each(&mut read);
                }
            }
            tokio::task::yield_now().await;
        }
    }
}
