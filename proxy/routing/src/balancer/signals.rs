//! What the router tells a request that is already placed. The lease reads it without the lock.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum LeaseSignal {
    /// The upstream was found frozen: retry with [`Fault::Frozen`](crate::Fault::Frozen).
    Evicted = 1,
    /// The upstream is being emptied: call [`try_move`](crate::Lease::try_move), or finish there.
    Move = 2,
}

#[derive(Default)]
pub(super) struct PendingSignals(AtomicU8);

impl PendingSignals {
    pub fn raise(&self, signal: LeaseSignal) {
        self.0.fetch_or(signal as u8, Relaxed);
    }

    pub fn clear(&self) {
        self.0.store(0, Relaxed);
    }

    #[inline]
    pub fn is_evicted(&self) -> bool {
        self.0.load(Relaxed) & LeaseSignal::Evicted as u8 != 0
    }

    /// An eviction stays raised, and a move is taken once.
    #[inline]
    pub fn take(&self) -> Option<LeaseSignal> {
        match self.0.load(Relaxed) {
            0 => None,
            bits if bits & LeaseSignal::Evicted as u8 != 0 => Some(LeaseSignal::Evicted),
            _ => {
                self.0.fetch_and(!(LeaseSignal::Move as u8), Relaxed);
                Some(LeaseSignal::Move)
            }
        }
    }
}
