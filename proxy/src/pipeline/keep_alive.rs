//! Waiting without neglecting the client: what is queued for it is written meanwhile, and a silent
//! stream gets the keep-alive that its API calls for.

use std::time::Duration;

use futures::future::{Either, select};
use tokio::time::Instant;

use super::deadline::Deadline;
use super::error::AttemptError;
use super::responder::Responder;
use crate::transport::WaitError;

/// A little longer than the interval of Plimsoll's replica, so that a client does not get both.
const INTERVAL: Duration = Duration::from_secs(11);

pub struct KeepAlive {
    event: &'static [u8],
    due: Instant,
}

impl KeepAlive {
    pub fn new(event: &'static [u8]) -> Self {
        Self { event, due: Instant::now() + INTERVAL }
    }

    /// Notes that the client is being sent something.
    pub fn postpone(&mut self) {
        *self = Self::new(self.event);
    }
}

/// Runs `work` until it is done, the client leaves or the upstream misses its `deadline`.
pub async fn wait<F: Future + Unpin>(
    responder: &mut Responder<'_>,
    deadline: Option<Deadline>,
    mut work: F,
) -> Result<F::Output, AttemptError> {
    loop {
        if responder.exchange.queued_bytes() > 0 {
            match select(Box::pin(responder.flush()), &mut work).await {
                Either::Left((flushed, _)) => flushed?,
                Either::Right((output, _)) => return Ok(output),
            }
        }
        let is_first = |it: &&KeepAlive| deadline.is_none_or(|deadline| it.due < deadline.at);
        let keep_alive = responder.keep_alive.as_ref().filter(is_first);
        let until = keep_alive.map(|it| it.due).or(deadline.map(|it| it.at));
        match (responder.exchange.wait(until, &mut work).await, keep_alive, deadline) {
            (Ok(output), ..) => return Ok(output),
            (Err(WaitError::TimedOut), Some(it), _) => responder.exchange.queue_body(it.event),
            (Err(WaitError::TimedOut), _, Some(deadline)) => return Err(deadline.failure().into()),
            (Err(_), ..) => return Err(AttemptError::ClientGone),
        }
    }
}
