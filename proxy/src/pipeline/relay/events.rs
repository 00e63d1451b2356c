//! Reads an upstream's event stream to its end. Only whole events go on.

use std::borrow::Cow;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use plimsoll_protocol::sse::Framer;
use plimsoll_routing::{Failure, Fault, Outcome};
use tokio::time::timeout;

use super::forwarder::EventForwarder;
use super::verdict;
use crate::pipeline::error::AttemptError;
use crate::telemetry::ResponseEnding;
use crate::transport::UpstreamResponse;

const MAX_EVENT_BYTES: usize = 32 << 20;
/// Events that have arrived together share a write, up to this size.
const MAX_BATCH_BYTES: usize = 16 << 10;
/// An unfinished event that is longer than this is no keep-alive, and shows progress.
const MAX_KEEP_ALIVE_BYTES: usize = 256;
/// After this many pieces, TCP acknowledgements are set to be delayed again, since Linux forgets
/// the setting. Sending one is a fifth of the cost of an event.
const DELAY_ACKS_EVERY: usize = 32;
/// vLLM writes the usage right after the last token, which waits for it no longer than this.
const USAGE_WAIT: Duration = Duration::from_millis(20);

/// An upstream's event stream, and what a continuation read of it ahead of the client.
pub struct EventSource {
    pub response: UpstreamResponse,
    pub framer: Framer,
    /// Events for the client.
    pub translated: Vec<u8>,
    /// The upstream's events that follow those.
    pub untranslated: Vec<u8>,
}

impl EventSource {
    pub fn new(response: UpstreamResponse) -> Self {
        Self {
            response,
            framer: Framer::default(),
            translated: Vec::new(),
            untranslated: Vec::new(),
        }
    }

    /// The whole events that `piece` completes.
    pub fn frame<'p>(framer: &mut Framer, piece: &'p [u8]) -> Result<Cow<'p, [u8]>, Failure> {
        let events = framer.push(piece);
        if framer.partial().len() > MAX_EVENT_BYTES {
            return Err(Failure::new(Fault::Error, "it sent an event of over 32 MiB"));
        }
        Ok(events)
    }
}

/// Relays until the upstream's body ends. The last events may still be queued.
pub async fn relay(
    mut source: EventSource,
    forwarder: &mut EventForwarder<'_, '_>,
) -> Result<Outcome, AttemptError> {
    let copied = copy_events(&mut source, forwarder).await;
    forwarder.stop_awaiting_usage();
    if forwarder.stream.has_begun || matches!(copied, Err(AttemptError::ClientGone)) {
        forwarder.note_tokens();
    }
    let EventForwarder { attempt, stream, responder, .. } = forwarder;
    let tracker = &stream.tracker;
    match copied {
        Ok(()) => {
            if !tracker.is_closed() {
                tracker.check_early_end(source.framer.partial())?;
            }
            responder.exchange.queue_body(source.framer.partial());
            attempt.release(source.response).await;
        }
        // After its last event, no failure of either connection spoils a stream.
        Err(_) if tracker.is_closed() => {}
        Err(error) => return Err(error),
    }
    responder.exchange.end_body();
    let record = &mut responder.record;
    tracker.usage().inspect(|&usage| attempt.lease.usage(usage));
    let Some(cause) = tracker.error() else { return Ok(Outcome::Success) };
    record.ending = ResponseEnding::Failed;
    record.attempt_failed(verdict::ERROR_EVENT);
    Ok(verdict::error_event_failure(cause).map_or(Outcome::Rejected, Outcome::Failed))
}

async fn copy_events(
    source: &mut EventSource,
    forwarder: &mut EventForwarder<'_, '_>,
) -> Result<(), AttemptError> {
    let EventSource { response, framer, translated, untranslated } = source;
    let attempt = forwarder.attempt;
    forwarder.forward_translated(std::mem::take(translated))?;
    forwarder.forward(&std::mem::take(untranslated))?;
    let mut pieces = 0_usize;
    while !response.is_done() {
        pieces += 1;
        // The long wait for the first piece would undo the setting, so it starts at the second.
        if pieces % DELAY_ACKS_EVERY == 2 && attempt.engine().sets_no_delay {
            response.delay_acknowledgements();
        }
        let piece = {
            let mut reading = pin!(response.read());
            let queued = forwarder.responder.exchange.queued_bytes();
            let is_batching = (1..MAX_BATCH_BYTES).contains(&queued);
            let ready = match is_batching {
                _ if forwarder.awaits_usage() => {
                    let waiting = Box::pin(timeout(USAGE_WAIT, &mut reading));
                    waiting.await.map_or(Poll::Pending, Poll::Ready)
                }
                true => futures::poll!(&mut reading),
                false => Poll::Pending,
            };
            match ready {
                Poll::Ready(piece) => piece?,
                Poll::Pending => {
                    forwarder.stop_awaiting_usage();
                    let (movable, responder) = forwarder.movable();
                    movable.flush(responder).await?;
                    let deadline = forwarder.deadline();
                    let (movable, responder) = forwarder.movable();
                    movable.wait(responder, deadline, reading).await?
                }
            }
        };
        forwarder.forward(&EventSource::frame(framer, piece)?)?;
        if framer.partial().len() > MAX_KEEP_ALIVE_BYTES {
            forwarder.note_progress();
        }
    }
    Ok(())
}
