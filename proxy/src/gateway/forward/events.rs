//! Relays an event stream. Only whole events go out.
//!
//! The head, and the events that only open the stream, wait for the model's first output. Until then
//! a failure can be retried unseen.

use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use plimsoll_protocol::Route;
use plimsoll_protocol::sse::{self, Framer};
use plimsoll_routing::{Failure, Fault, Outcome};

use super::reading::watch;
use super::{Forward, Lease, Stop};
use crate::fleet::{Ending, Engine};
use crate::gateway::continuation::{Diverged, Splice};
use crate::gateway::engine_error::Cause;
use crate::gateway::exchange::{Answer, Format};
use crate::gateway::headers::put;
use crate::gateway::transcript::Interruption;

const MAX_EVENT_BYTES: usize = 32 << 20;
/// Events that have arrived together share a write, up to this size.
const MOST_GATHERED: usize = 16 << 10;
/// Opening events are held up to this size, and until one comes this long after the head,
/// as a keep-alive does.
const MOST_HELD: usize = 1 << 20;
const LONGEST_HELD: Duration = Duration::from_secs(10);
const ERROR_EVENT: &str = "it sent an error event";

/// How often, in pieces, acknowledgements are delayed again. Each is a fifth of an event's cost.
const DELAY_EVERY: usize = 32;

/// One replica's part of a stream.
struct Leg {
    framer: Framer,
    splice: Option<Box<Splice>>,
    has_output: bool,
    /// Until the client has the head.
    held: Option<Held>,
}

struct Held {
    header_lines: Vec<u8>,
    events: Vec<u8>,
    since: Instant,
}

impl Forward<'_, '_> {
    pub(super) async fn relay_events(
        &mut self,
        lease: &Lease,
        mut answer: Answer,
        splice: Option<Box<Splice>>,
    ) -> Result<Outcome, Stop> {
        let held = splice.is_none().then(|| Held {
            header_lines: answer.header_lines(),
            events: Vec::new(),
            since: Instant::now(),
        });
        let mut leg = Leg { framer: Framer::default(), splice, has_output: false, held };
        self.transcript.has_whole_tokens &= lease.upstream().engine() == Engine::Plimsoll;
        let pumped = self.pump(lease, &mut answer, &mut leg).await;
        let transcript = &self.transcript;
        let (usage, error) = (transcript.usage, transcript.error);
        let ended_well = pumped.is_ok();
        // After its last event, nothing that befalls either connection spoils a stream.
        if !transcript.closed {
            let rest = leg.framer.partial().trim_ascii();
            let is_finished = transcript.finished_choices() > 0;
            pumped?;
            if transcript.is_under_way()
                || is_finished && !(rest.is_empty() || rest.ends_with(sse::DONE_DATA))
            {
                return Err(
                    Failure::new(Fault::Died, "its stream ended before the answer did").into()
                );
            }
            if transcript.is_empty() {
                return Err(
                    Failure::new(Fault::Error, "it answered 200 with an empty stream").into()
                );
            }
        }
        if ended_well {
            self.visit.client.queue_body(leg.framer.partial());
            self.visit.gateway.release(lease.upstream(), answer).await;
        }
        self.visit.client.end_body();
        usage.inspect(|&usage| lease.usage(usage));
        self.visit.record.usage = usage;
        let Some(error) = error else { return Ok(Outcome::Success) };
        self.visit.record.ending = Ending::Failed;
        self.visit.record.attempt_failed(ERROR_EVENT);
        Ok(failure_of(error).map_or(Outcome::Rejected, Outcome::Failed))
    }

    /// Passes events on until the replica's body ends. The last ones may still be queued.
    async fn pump(
        &mut self,
        lease: &Lease,
        answer: &mut Answer,
        leg: &mut Leg,
    ) -> Result<(), Stop> {
        let mut pieces = 0_usize;
        while !answer.is_done() {
            pieces += 1;
            // Not before the first piece, whose wait would undo it.
            if pieces % DELAY_EVERY == 2 && lease.upstream().engine().sends_without_delay() {
                answer.delay_acknowledgements();
            }
            let piece = {
                let mut reading = pin!(answer.read());
                let is_gathering = (1..MOST_GATHERED).contains(&self.visit.client.queued_bytes());
                match if is_gathering { futures::poll!(&mut reading) } else { Poll::Pending } {
                    Poll::Ready(piece) => piece?,
                    Poll::Pending => {
                        self.flush(lease).await?;
                        let timeouts = &self.visit.config.timeouts;
                        let patience =
                            if leg.has_output { timeouts.idle } else { timeouts.first_byte };
                        watch(self.visit.client, lease, patience, reading).await?
                    }
                }
            };
            let events = leg.framer.push(piece);
            if leg.framer.partial().len() > MAX_EVENT_BYTES {
                return Err(Failure::new(Fault::Error, "it sent an event of over 32 MiB").into());
            }
            if !events.is_empty() {
                self.pass_on(lease, &events, leg)?;
            }
        }
        Ok(())
    }

    fn pass_on(&mut self, lease: &Lease, events: &[u8], leg: &mut Leg) -> Result<(), Stop> {
        let outputs = self.transcript.outputs;
        let (mut passed, mut count) = (0, 0);
        let mut result = Ok(());
        for event in sse::events(events) {
            let before = self.transcript.outputs;
            let has_output = leg.has_output || before != outputs;
            result = self.note_event(event, leg, has_output);
            if result.is_err() {
                break;
            }
            passed += event.len();
            count += u32::from(self.transcript.outputs != before);
        }
        if result.is_err() && leg.held.is_some() {
            return result;
        }
        if leg.splice.is_none() {
            self.queue_events(lease, &events[..passed], leg);
        }
        if count > 0 && !std::mem::replace(&mut leg.has_output, true) {
            lease.first_token();
            self.visit.record.first_token_came();
        }
        lease.progress(count);
        self.visit.record.count_events(count);
        result
    }

    /// Also queues the event, if it is a continuation's. An error means that it must not be sent.
    fn note_event(&mut self, event: &[u8], leg: &mut Leg, has_output: bool) -> Result<(), Stop> {
        let rewritten = leg.splice.as_mut().map(|splice| splice.rewrite(event)).transpose();
        let rewritten = rewritten.map_err(|Diverged| Stop::Diverged)?;
        match self.transcript.note(rewritten.as_deref().unwrap_or(event)) {
            Ok(()) => {}
            Err(Interruption::Break(failure)) => return Err(failure.into()),
            Err(Interruption::Error(cause)) => {
                let is_unseen = !has_output && (leg.held.is_some() || leg.splice.is_some());
                if let Some(failure) = failure_of(cause).filter(|_| is_unseen) {
                    leg.held.as_ref().inspect(|held| self.keep_error(held, event, cause));
                    return Err(failure.into());
                }
                self.transcript.close_with(cause);
            }
        }
        rewritten.inspect(|event| self.visit.client.queue_body(event));
        Ok(())
    }

    /// Keeps an error event for the client, in case no other replica does better.
    fn keep_error(&mut self, held: &Held, event: &[u8], cause: Cause) {
        if cause == Cause::Busy {
            // Clients try again after a 503, and not after an event.
            let lines = b"content-type: application/json\r\nretry-after: 1\r\n".to_vec();
            self.keep(503, Format::Json, lines, sse::data(event).unwrap_or_default().into());
        } else {
            self.keep(
                200,
                Format::Events,
                held.header_lines.clone(),
                [&held.events, event].concat(),
            );
        }
    }

    fn queue_events(&mut self, lease: &Lease, events: &[u8], leg: &mut Leg) {
        if let Some(held) = leg.held.as_mut().filter(|_| self.transcript.is_empty())
            && held.events.len() + events.len() <= MOST_HELD
            && held.since.elapsed() <= LONGEST_HELD
        {
            return held.events.extend_from_slice(events);
        }
        if let Some(Held { header_lines: mut lines, events: held, .. }) = leg.held.take() {
            put(&mut lines, "x-accel-buffering", b"no");
            self.visit.queue_head(200, lines, None);
            self.visit.client.queue_body(&held);
            self.kept = None;
        }
        self.visit.client.queue_body(events);
        if self.transcript.text.is_none() {
            self.call.release_body();
        }
        if let Some(id) = self.transcript.response_id.take()
            && self.call.route == Route::Responses
        {
            self.remember_response(lease, &id);
        }
    }
}

/// `None` if the request is at fault.
fn failure_of(cause: Cause) -> Option<Failure> {
    let fault = match cause {
        Cause::Request => return None,
        Cause::Busy => Fault::Busy,
        Cause::Stopped | Cause::Unknown => Fault::Error,
    };
    Some(Failure::new(fault, ERROR_EVENT))
}
