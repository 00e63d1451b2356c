//! One timer for all of a connection's timeouts.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::time::{Instant, Sleep, sleep_until};

use super::wake_filter::WakeFilter;

/// A lazily reset timer. Deadlines nearly always move later, so the tokio timer is reset only when
/// it fires before the current deadline.
pub struct DeadlineTimer {
    sleep: Pin<Box<Sleep>>,
    /// A copy of `sleep`'s deadline, which saves a cache miss on each poll.
    set_for: Instant,
    filter: WakeFilter,
}

impl DeadlineTimer {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { sleep: Box::pin(sleep_until(now)), set_for: now, filter: WakeFilter::default() }
    }

    pub fn poll_until(&mut self, cx: &mut Context, deadline: Instant) -> Poll<()> {
        if deadline < self.set_for {
            self.filter.reset();
        }
        self.filter.poll(cx, |cx| {
            loop {
                if deadline >= self.set_for {
                    ready!(self.sleep.as_mut().poll(cx));
                }
                if deadline == self.set_for {
                    return Poll::Ready(());
                }
                self.set_for = deadline;
                self.sleep.as_mut().reset(deadline);
            }
        })
    }

    /// Runs `work`, or gives `None` at the deadline.
    pub fn timeout_at<F: Future + Unpin>(
        &mut self,
        deadline: Instant,
        mut work: F,
    ) -> impl Future<Output = Option<F::Output>> {
        std::future::poll_fn(move |cx| match Pin::new(&mut work).poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => self.poll_until(cx, deadline).map(|()| None),
        })
    }
}
