//! Waits for conditions that nothing signals, in the rare steps of starting and stopping.

use std::time::Duration;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
