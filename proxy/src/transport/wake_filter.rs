//! Skips polls of a source that has not woken its task, by giving that source a waker of its own.
//!
//! A stream's task wakes for each token. Polling its client's socket and its timer each time would
//! take their locks and miss the cache, to learn nothing.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::task::{Context, Poll, Wake, Waker};

#[derive(Default)]
pub struct WakeFilter(Option<Arc<FlagWaker>>);

/// Notes that it was woken, and wakes the task.
struct FlagWaker {
    is_woken: AtomicBool,
    task: Waker,
}

impl Wake for FlagWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Release);
        self.task.wake_by_ref();
    }
}

impl WakeFilter {
    /// Calls `source`, unless it was pending last time and has not woken the task since.
    pub fn poll(
        &mut self,
        cx: &Context,
        source: impl FnOnce(&mut Context) -> Poll<()>,
    ) -> Poll<()> {
        self.0.take_if(|flag| !flag.task.will_wake(cx.waker()));
        let new = || Arc::new(FlagWaker { is_woken: true.into(), task: cx.waker().clone() });
        let flag = self.0.get_or_insert_with(new);
        if !(flag.is_woken.load(Acquire) && flag.is_woken.swap(false, AcqRel)) {
            return Poll::Pending;
        }
        let polled = source(&mut Context::from_waker(&flag.clone().into()));
        if polled.is_ready() {
            self.reset();
        }
        polled
    }

    /// Lets the next poll through. Call it whenever something else polls or changes the source,
    /// which then forgets this filter's waker.
    pub fn reset(&self) {
        if let Some(flag) = &self.0 {
            flag.is_woken.store(true, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_polled_at_first_after_a_wake_and_for_as_long_as_it_is_ready() {
        let task = Arc::new(FlagWaker { is_woken: false.into(), task: Waker::noop().clone() });
        let (waker, mut filter) = (Waker::from(task.clone()), WakeFilter::default());
        let mut poll = |answer| {
            let mut given = None;
            let _ = filter.poll(&Context::from_waker(&waker), |cx| {
                given = Some(cx.waker().clone());
                answer
            });
            given
        };
        let given = poll(Poll::Pending).unwrap();
        assert!(poll(Poll::Pending).is_none());
        given.wake();
        assert!(task.is_woken.load(Acquire));
        assert!(poll(Poll::Ready(())).is_some());
        assert!(poll(Poll::Pending).is_some());
        assert!(poll(Poll::Pending).is_none());
    }
}
