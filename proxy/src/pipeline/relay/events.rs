//! Relays an event stream. Only whole events go out.
//!
//! The head, and the events that only open the stream, wait for the model's first output.

use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use plimsoll_protocol::sse::{self, Framer};
use plimsoll_routing::{Failure, Fault, Outcome};

use crate::dialect::{Interruption, Splice, StreamTracker};
use crate::engine::ErrorCause;
use crate::pipeline::attempt::UpstreamAttempt;
use crate::pipeline::buffered::BufferedResponse;
use crate::pipeline::error::AttemptError;
use crate::pipeline::headers::{self, ACCEL_BUFFERING};
use crate::pipeline::request::ClientRequest;
use crate::pipeline::responder::Responder;
use crate::pipeline::stored::StoredResponses;
use crate::telemetry::ResponseEnding;
use crate::transport::{BodyMemory, ContentKind, HeaderLines, UpstreamResponse};

const MAX_EVENT_BYTES: usize = 32 << 20;
/// Events that have arrived together share a write, up to this size.
const MAX_BATCH_BYTES: usize = 16 << 10;
/// Opening events are held back up to this size.
const MAX_HELD_BYTES: usize = 1 << 20;
/// An event that comes this long after the head, as a keep-alive does, ends the holding back.
const MAX_HELD_TIME: Duration = Duration::from_secs(10);
/// After this many pieces, TCP acknowledgements are set to be delayed again, since Linux forgets
/// the setting. Sending one is a fifth of the cost of an event.
const DELAY_ACKS_EVERY: usize = 32;
const ERROR_EVENT: &str = "it sent an error event";

pub enum StreamStart<'r, 's> {
    /// The client has had nothing yet.
    New(&'r UpstreamResponse, &'s StoredResponses),
    /// The upstream continues a stream that another one broke.
    Continued(Box<Splice>),
}

/// One upstream's part of a client's stream.
pub struct EventRelay<'r, 'a> {
    attempt: &'r UpstreamAttempt<'r, 'a>,
    request: &'r mut ClientRequest<'a>,
    tracker: &'r mut StreamTracker,
    responder: &'r mut Responder<'a>,
    /// `None` in a continuation, which names no stored response.
    stored: Option<&'r StoredResponses>,
    splice: Option<Box<Splice>>,
    /// `None` once the client has the head.
    held: Option<HeldOpening>,
    /// This upstream has produced output.
    has_output: bool,
}

struct HeldOpening {
    headers: HeaderLines,
    events: Vec<u8>,
    since: Instant,
}

impl<'r, 'a> EventRelay<'r, 'a> {
    pub fn new(
        attempt: &'r UpstreamAttempt<'r, 'a>,
        start: StreamStart<'_, 'r>,
        request: &'r mut ClientRequest<'a>,
        tracker: &'r mut StreamTracker,
        responder: &'r mut Responder<'a>,
    ) -> Self {
        let (held, stored, splice) = match start {
            StreamStart::New(response, stored) => {
                let headers = headers::relayed(response.headers());
                let held = HeldOpening { headers, events: Vec::new(), since: Instant::now() };
                (Some(held), Some(stored), None)
            }
            StreamStart::Continued(splice) => (None, None, Some(splice)),
        };
        Self { attempt, request, tracker, responder, stored, splice, held, has_output: false }
    }

    /// Relays until the upstream's body ends. The last events may still be queued.
    pub async fn run(&mut self, mut response: UpstreamResponse) -> Result<Outcome, AttemptError> {
        let mut framer = Framer::default();
        match self.copy_events(&mut response, &mut framer).await {
            Ok(()) => {
                if !self.tracker.is_closed() {
                    self.tracker.check_early_end(framer.partial())?;
                }
                self.responder.exchange.queue_body(framer.partial());
                self.attempt.release(response).await;
            }
            // After its last event, no failure of either connection spoils a stream.
            Err(_) if self.tracker.is_closed() => {}
            Err(error) => return Err(error),
        }
        self.responder.exchange.end_body();
        let record = &mut self.responder.record;
        record.usage = self.tracker.usage().inspect(|&usage| self.attempt.lease.usage(usage));
        let Some(cause) = self.tracker.error() else { return Ok(Outcome::Success) };
        record.ending = ResponseEnding::Failed;
        record.attempt_failed(ERROR_EVENT);
        Ok(failure_of(cause).map_or(Outcome::Rejected, Outcome::Failed))
    }

    async fn copy_events(
        &mut self,
        response: &mut UpstreamResponse,
        framer: &mut Framer,
    ) -> Result<(), AttemptError> {
        let mut pieces = 0_usize;
        while !response.is_done() {
            pieces += 1;
            // The long wait for the first piece would undo the setting, so it starts at the second.
            if pieces % DELAY_ACKS_EVERY == 2 && self.attempt.engine().sets_no_delay {
                response.delay_acknowledgements();
            }
            let piece = {
                let mut reading = pin!(response.read());
                let is_batching =
                    (1..MAX_BATCH_BYTES).contains(&self.responder.exchange.queued_bytes());
                match if is_batching { futures::poll!(&mut reading) } else { Poll::Pending } {
                    Poll::Ready(piece) => piece?,
                    Poll::Pending => {
                        self.attempt.flush(self.responder).await?;
                        let timeouts = &self.attempt.config.timeouts;
                        let timeout =
                            if self.has_output { timeouts.idle } else { timeouts.first_byte };
                        self.attempt.wait(&mut self.responder.exchange, timeout, reading).await?
                    }
                }
            };
            let events = framer.push(piece);
            if framer.partial().len() > MAX_EVENT_BYTES {
                return Err(Failure::new(Fault::Error, "it sent an event of over 32 MiB").into());
            }
            if !events.is_empty() {
                self.pass_on(&events)?;
            }
        }
        Ok(())
    }

    /// Queues whole `events`, up to the first that must not be sent.
    fn pass_on(&mut self, events: &[u8]) -> Result<(), AttemptError> {
        let (mut passed_bytes, mut output_events) = (0, 0);
        let mut result = Ok(());
        for event in sse::events(events) {
            let outputs = self.tracker.outputs();
            result = self.follow(event, self.has_output || output_events > 0);
            if result.is_err() {
                break;
            }
            passed_bytes += event.len();
            output_events += u32::from(self.tracker.outputs() != outputs);
        }
        if result.is_err() && self.held.is_some() {
            return result;
        }
        if self.splice.is_none() {
            self.queue_or_hold(&events[..passed_bytes]);
        }
        if output_events > 0 && !std::mem::replace(&mut self.has_output, true) {
            self.attempt.lease.first_token();
            self.responder.record.first_token_arrived();
        }
        self.attempt.lease.progress(output_events);
        self.responder.record.count_events(output_events);
        result
    }

    /// Gives one event to the tracker. A continuation's event is also rewritten and queued.
    fn follow(&mut self, event: &[u8], has_output: bool) -> Result<(), AttemptError> {
        let rewritten = self.splice.as_mut().map(|splice| splice.rewrite(event)).transpose()?;
        match self.tracker.follow(rewritten.as_deref().unwrap_or(event)) {
            Ok(()) => {}
            Err(Interruption::Broken(failure)) => return Err(failure.into()),
            Err(Interruption::Error(cause)) => {
                let can_retry = !has_output && (self.held.is_some() || self.splice.is_some());
                if let Some(failure) = failure_of(cause).filter(|_| can_retry) {
                    if let Some(held) = &self.held {
                        let error = held.with_error(event, cause, self.attempt.memory);
                        self.responder.saved_error = Some(Box::new(error));
                    }
                    return Err(failure.into());
                }
                self.tracker.close_with_error(cause);
            }
        }
        rewritten.inspect(|event| self.responder.exchange.queue_body(event));
        Ok(())
    }

    fn queue_or_hold(&mut self, events: &[u8]) {
        if let Some(held) = self.held.as_mut().filter(|_| self.tracker.is_empty())
            && held.events.len() + events.len() <= MAX_HELD_BYTES
            && held.since.elapsed() <= MAX_HELD_TIME
        {
            return held.events.extend_from_slice(events);
        }
        if let Some(mut held) = self.held.take() {
            held.headers.push(ACCEL_BUFFERING, b"no");
            self.responder.queue_head(200, held.headers, None);
            self.responder.exchange.queue_body(&held.events);
        }
        self.responder.exchange.queue_body(events);
        if !self.tracker.is_continuable() {
            self.request.body = None;
        }
        if let (Some(id), Some(stored)) = (self.tracker.take_response_id(), self.stored) {
            stored.note_response(self.request, self.attempt.lease.id(), || Some(id));
        }
    }
}

impl HeldOpening {
    /// The response that this opening and an error `event` make, in case no other upstream does better.
    fn with_error<'m>(
        &self,
        event: &[u8],
        cause: ErrorCause,
        memory: &'m BodyMemory,
    ) -> BufferedResponse<'m> {
        let (status, content_kind, headers, body) = if cause == ErrorCause::Busy {
            // Clients try again after a 503, and not after an error event.
            let mut headers = HeaderLines::of("content-type", "application/json");
            headers.push("retry-after", b"1");
            (503, ContentKind::Json, headers, sse::data(event).unwrap_or_default().into())
        } else {
            (200, ContentKind::EventStream, self.headers.clone(), [&self.events, event].concat())
        };
        let reservation = memory.reserve(0);
        BufferedResponse { status, content_kind, headers, body, is_complete: true, reservation }
    }
}

/// The upstream's failure in sending an error event. `None` if the request is at fault.
fn failure_of(cause: ErrorCause) -> Option<Failure> {
    let fault = match cause {
        ErrorCause::Request => return None,
        ErrorCause::Busy => Fault::Busy,
        ErrorCause::EngineStopped | ErrorCause::Unknown => Fault::Error,
    };
    Some(Failure::new(fault, ERROR_EVENT))
}
