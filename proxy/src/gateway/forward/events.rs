//! Relays an event stream. Only whole events go out, and the head waits for the first of them.

use std::pin::pin;
use std::task::Poll;

use plimsoll_protocol::Route;
use plimsoll_protocol::sse::{self, Framer};
use plimsoll_routing::{Failure, Fault, Outcome};

use super::reading::watch;
use super::{Forward, Lease, Stop};
use crate::fleet::Ending;
use crate::gateway::continuation::{Diverged, Splice};
use crate::gateway::death;
use crate::gateway::exchange::Answer;
use crate::gateway::headers::put;
use crate::gateway::transcript::{StreamError, Transcript};

const MAX_EVENT_BYTES: usize = 32 << 20;
/// Events that have arrived together share a write, up to this size.
const MOST_GATHERED: usize = 16 << 10;

/// How often, in pieces, acknowledgements are delayed again. Each is a fifth of an event's cost.
const DELAY_EVERY: usize = 32;

/// One replica's part of a stream.
struct Leg {
    framer: Framer,
    splice: Option<Box<Splice>>,
    has_output: bool,
    diverged: bool,
}

impl Forward<'_, '_> {
    /// Gives `Outcome::Cancelled` for a continuation that was dropped because it did not follow on.
    pub(super) async fn relay_events(
        &mut self,
        lease: &Lease,
        mut answer: Answer,
        splice: Option<Box<Splice>>,
    ) -> Result<Outcome, Stop> {
        let mut leg = Leg { framer: Framer::default(), splice, has_output: false, diverged: false };
        let pumped = self.pump(lease, &mut answer, &mut leg).await;
        if leg.diverged {
            return Ok(Outcome::Cancelled);
        }
        let Some(transcript) = &self.transcript else {
            return pumped.and(Err(ended_early()));
        };
        let (usage, error) = (transcript.usage, transcript.error);
        let ended_well = pumped.is_ok();
        // After its last event, nothing that befalls either connection spoils a stream.
        if !transcript.closed {
            let rest = leg.framer.partial().trim_ascii();
            let is_cut = transcript.is_under_way() || transcript.is_finished() && !rest.is_empty();
            pumped?;
            if is_cut && !rest.ends_with(sse::DONE_DATA) {
                return Err(ended_early());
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
        let detail = "it sent an error event";
        self.visit.record.ending = Ending::Failed;
        self.visit.record.attempt_failed(detail);
        Ok(match error {
            StreamError::Request => Outcome::Rejected,
            StreamError::Replica => Outcome::Failed(Failure::new(Fault::Error, detail)),
        })
    }

    /// Passes events on until the replica's body ends. The last ones may still be queued.
    async fn pump(
        &mut self,
        lease: &Lease,
        answer: &mut Answer,
        leg: &mut Leg,
    ) -> Result<(), Stop> {
        let mut head = self.transcript.is_none().then(|| answer.header_lines());
        let mut pieces = 0_usize;
        while !answer.is_done() && !leg.diverged {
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
                    Poll::Pending if !self.visit.flush().await => return Err(Stop::Gone),
                    Poll::Pending => {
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
            let death = death::find_event(&events);
            let events = &events[..death.unwrap_or(events.len())];
            if !events.is_empty() {
                if let Some(lines) = head.take() {
                    self.begin_stream(lines);
                }
                leg.diverged = self.pass_on(lease, events, leg).is_err();
            }
            if death.is_some() {
                return Err(death::failure().into());
            }
        }
        Ok(())
    }

    fn begin_stream(&mut self, mut lines: Vec<u8>) {
        put(&mut lines, "x-accel-buffering", b"no");
        self.visit.queue_head(200, lines, None);
        self.transcript = Some(Transcript::new(self.call.summary.continuable));
    }

    fn pass_on(&mut self, lease: &Lease, events: &[u8], leg: &mut Leg) -> Result<(), Diverged> {
        let transcript = self.transcript.as_mut().expect("the stream has begun");
        let mut count = 0;
        for event in sse::events(events) {
            let outputs = transcript.outputs;
            match leg.splice.as_mut().map(|splice| splice.rewrite(event)).transpose()? {
                None => transcript.note(event),
                Some(event) => {
                    transcript.note(&event);
                    self.visit.client.queue_body(&event);
                }
            }
            count += u32::from(transcript.outputs != outputs);
        }
        if leg.splice.is_none() {
            self.visit.client.queue_body(events);
        }
        if transcript.text.is_none() {
            self.call.release_body();
        }
        if let Some(id) =
            transcript.response_id.take().filter(|_| self.call.route == Route::Responses)
        {
            self.remember_response(lease, &id);
        }
        if count > 0 && !std::mem::replace(&mut leg.has_output, true) {
            lease.first_token();
            self.visit.record.first_token_came();
        }
        lease.progress(count);
        self.visit.record.count_events(count);
        Ok(())
    }
}

fn ended_early() -> Stop {
    Failure::new(Fault::Died, "its stream ended before the answer did").into()
}
