//! Waiting on a replica, while watching the client, the clock and the replica's health.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures::future::{Either, select};
use humantime::format_duration;
use plimsoll_routing::{Failure, Fault};
use tokio::time::{Instant, sleep};

use super::{Forward, Lease, Stop};
use crate::gateway::client::{Client, Gone, Interrupt};
use crate::gateway::exchange::Answer;

/// A client that takes nothing for this long has stopped reading.
const PAUSED_AFTER: Duration = Duration::from_secs(1);

impl Forward<'_, '_> {
    /// Writes what is queued. While the client does not take it, the replica's silence is not its own.
    pub(super) async fn flush(&mut self, lease: &Lease) -> Result<(), Gone> {
        let mut flushing = pin!(self.visit.flush());
        let is_there = match futures::poll!(&mut flushing) {
            Poll::Ready(is_there) => is_there,
            Poll::Pending => match select(flushing, Box::pin(sleep(PAUSED_AFTER))).await {
                Either::Left((is_there, _)) => is_there,
                Either::Right(((), flushing)) => {
                    lease.set_paused(true);
                    let is_there = flushing.await;
                    lease.set_paused(false);
                    is_there
                }
            },
        };
        is_there.then_some(()).ok_or(Gone)
    }

    /// Sends the client's request, or another target and body under the same headers.
    pub(super) async fn send(
        &mut self,
        lease: &Lease,
        instead: Option<(Option<&str>, &[u8])>,
        patience: Duration,
    ) -> Result<Answer, Stop> {
        let (gateway, call) = (self.visit.gateway, &self.call);
        let (target, body) = instead.unwrap_or((None, call.body()));
        let target = target.unwrap_or(&call.target);
        let head =
            call.head(&gateway.fleet, lease.upstream(), &self.visit.record.id, target, body.len());
        let exchange = pin!(gateway.exchange(lease.upstream(), &head, body));
        watch(self.visit.client, lease, patience, exchange).await
    }
}

/// Runs one step of talking to the replica that `lease` is for.
pub(super) async fn watch<T>(
    client: &mut Client,
    lease: &Lease,
    patience: Duration,
    step: impl Future<Output = Result<T, Failure>> + Unpin,
) -> Result<T, Stop> {
    let evicted = pin!(lease.evicted());
    match client.wait(Some(Instant::now() + patience), select(step, evicted)).await {
        Ok(Either::Left((result, _))) => Ok(result?),
        Ok(Either::Right(_)) => Err(Failure::new(Fault::Frozen, "it froze").into()),
        Err(Interrupt::TimedOut) => {
            let detail = format!("it sent nothing for {}", format_duration(patience));
            Err(Failure::new(Fault::Timeout, detail).into())
        }
        Err(Interrupt::Gone) => Err(Stop::Gone),
    }
}
