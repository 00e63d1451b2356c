//! The limit on an upstream's silence.

use std::time::Duration;

use humantime::format_duration;
use plimsoll_routing::{Failure, Fault};
use tokio::time::{Instant, timeout_at};

#[derive(Clone, Copy)]
pub struct Deadline {
    pub at: Instant,
    timeout: Duration,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self { at: Instant::now() + timeout, timeout }
    }

    /// The failure of an upstream that has missed the deadline.
    pub fn failure(self) -> Failure {
        Failure::new(
            Fault::Timeout,
            format!("it sent nothing for {}", format_duration(self.timeout)),
        )
    }

    /// Runs `step` on a timer of its own, which costs too much to do for each event.
    pub async fn limit<T, E: Into<Failure>>(
        self,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Failure> {
        timeout_at(self.at, step).await.map_err(|_| self.failure())?.map_err(E::into)
    }
}
