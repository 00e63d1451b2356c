//! A count of things that are open.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Default)]
pub struct OpenCount(AtomicUsize);

impl OpenCount {
    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// Adds one until the guard is dropped.
    pub fn enter(&self) -> CountGuard<'_> {
        self.0.fetch_add(1, SeqCst);
        CountGuard(&self.0)
    }
}

pub struct CountGuard<'a>(&'a AtomicUsize);

impl Drop for CountGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
