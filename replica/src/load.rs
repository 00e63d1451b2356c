//! The count behind `/load`. A request is counted for as long as its [`LoadGuard`] lives, and the
//! guard's `Drop` is the only decrement.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// A hash of the id that a proxy sends with its requests.
pub type ProxyId = u64;

#[derive(Default)]
pub struct LoadCounter {
    /// One lock, so that a proxy's share is always read together with the total that it is part of.
    counts: Mutex<LoadCounts>,
    changed: Notify,
}

#[derive(Default)]
struct LoadCounts {
    total: u64,
    extra_sequences: u64,
    /// Each proxy's part of `total`. Zeros are removed, so there are at most `total` entries.
    shares: BTreeMap<ProxyId, u64>,
    /// Whether a task awaits the next change. A notification costs more than the counting, even if
    /// no task does.
    is_awaited: bool,
}

impl LoadCounter {
    /// Counts a request.
    pub fn enter(self: &Arc<Self>, proxy: Option<ProxyId>) -> LoadGuard {
        let mut counts = self.counts.lock();
        counts.total += 1;
        if let Some(proxy) = proxy {
            *counts.shares.entry(proxy).or_default() += 1;
        }
        self.notify_change(counts);
        LoadGuard { load: self.clone(), proxy }
    }

    /// Counts one of a request's sequences beyond the first.
    pub fn enter_sequence(self: &Arc<Self>) -> SequenceGuard {
        let mut counts = self.counts.lock();
        counts.extra_sequences += 1;
        self.notify_change(counts);
        SequenceGuard(self.clone())
    }

    pub fn extra_sequences(&self) -> u64 {
        self.counts.lock().extra_sequences
    }

    /// The total, and the part of it that `proxy` sent.
    pub fn read(&self, proxy: Option<ProxyId>) -> (u64, Option<u64>) {
        let counts = self.counts.lock();
        (counts.total, proxy.map(|proxy| counts.shares.get(&proxy).copied().unwrap_or(0)))
    }

    /// Completes at the first change after this call.
    pub fn changed(&self) -> Notified<'_> {
        let notified = self.changed.notified();
        self.counts.lock().is_awaited = true;
        notified
    }

    fn notify_change(&self, mut counts: MutexGuard<LoadCounts>) {
        if std::mem::take(&mut counts.is_awaited) {
            drop(counts);
            self.changed.notify_waiters();
        }
    }
}

pub struct LoadGuard {
    load: Arc<LoadCounter>,
    proxy: Option<ProxyId>,
}

impl Drop for LoadGuard {
    fn drop(&mut self) {
        let mut counts = self.load.counts.lock();
        counts.total -= 1;
        if let Some(proxy) = self.proxy {
            match counts.shares.get_mut(&proxy) {
                Some(share @ 2..) => *share -= 1,
                _ => drop(counts.shares.remove(&proxy)),
            }
        }
        self.load.notify_change(counts);
    }
}

/// Counts one extra sequence for as long as it lives.
pub struct SequenceGuard(Arc<LoadCounter>);

impl Drop for SequenceGuard {
    fn drop(&mut self) {
        let mut counts = self.0.counts.lock();
        counts.extra_sequences -= 1;
        self.0.notify_change(counts);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn entering_and_leaving_each_wake_every_subscriber() {
        let load = Arc::new(LoadCounter::default());
        let woken = |subscribers: [Notified; 2]| subscribers.map(|s| s.now_or_never().is_some());
        let subscribers = [load.changed(), load.changed()];
        let guard = load.enter(None);
        assert_eq!(woken(subscribers), [true; 2]);
        assert_eq!(woken([load.changed(), load.changed()]), [false; 2]);
        let subscribers = [load.changed(), load.changed()];
        drop(guard);
        assert_eq!(woken(subscribers), [true; 2]);
    }

    #[test]
    fn counts_stay_exact_across_threads_and_leave_nothing_behind() {
        let load = Arc::new(LoadCounter::default());
        let held = [load.enter(Some(1)), load.enter(Some(1)), load.enter(None)];
        std::thread::scope(|scope| {
            for proxy in 0..4 {
                let load = &load;
                scope.spawn(move || (0..10_000).for_each(|_| drop(load.enter(Some(proxy)))));
            }
        });
        assert_eq!((load.read(Some(1)), load.read(Some(2))), ((3, Some(2)), (3, Some(0))));
        drop(held);
        assert_eq!(load.read(None), (0, None));
        assert!(load.counts.lock().shares.is_empty());
    }
}
