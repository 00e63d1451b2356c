//! Relays an answer that is not an event stream.
//!
//! It is held until it is whole, so that a break in it can still be retried. One that is too long
//! for that, or that is neither JSON nor of known length, is passed on as it comes.

use std::pin::pin;
use std::time::Duration;

use memchr::memmem;
use plimsoll_protocol::Route;
use plimsoll_routing::{Failure, Fault, Outcome};

use super::reading::watch;
use super::{Forward, Lease, Stop};
use crate::gateway::budget::Reservation;
use crate::gateway::exchange::Answer;
use crate::gateway::transcript::read_usage;
use crate::gateway::{death, json};

const MOST_HELD: usize = 8 << 20;
/// Up to here an answer costs no more than its connection does, so it needs no reservation.
const ALWAYS_HELD: usize = 64 << 10;

/// An answer, or the start of one, in memory.
pub(super) struct Whole<'a> {
    pub status: u16,
    headers: Vec<u8>,
    pub body: Vec<u8>,
    pub is_complete: bool,
    reservation: Reservation<'a>,
}

impl<'a> Forward<'_, 'a> {
    pub(super) async fn relay_whole(
        &mut self,
        lease: &Lease,
        mut answer: Answer,
        patience: Duration,
    ) -> Result<Outcome, Stop> {
        let whole = self.collect(lease, &mut answer, patience).await?;
        let verdict = whole.verdict();
        if verdict == Ok(Outcome::Success) {
            lease.first_token();
            self.note_success(lease, &whole.body);
        }
        if !whole.is_complete {
            let outcome = verdict?;
            return Box::pin(self.relay_rest(lease, answer, whole)).await.map(|()| outcome);
        }
        self.visit.gateway.release(lease.upstream(), answer).await;
        match verdict {
            Ok(_) if whole.status == 404 && self.search.has_more() => Err(Stop::NotHere),
            Ok(outcome) => {
                self.send_whole(whole).await;
                Ok(outcome)
            }
            Err(failure) => {
                // An aborted answer would pass for a whole one.
                self.kept = Some(whole).filter(|whole| whole.status >= 300);
                Err(failure.into())
            }
        }
    }

    pub(super) async fn collect(
        &mut self,
        lease: &Lease,
        answer: &mut Answer,
        patience: Duration,
    ) -> Result<Whole<'a>, Stop> {
        let mut whole = Whole {
            status: answer.status(),
            headers: answer.header_lines(),
            body: Vec::new(),
            is_complete: answer.is_done(),
            reservation: self
                .visit
                .gateway
                .budget
                .share(self.visit.config.limits.max_buffered_bytes),
        };
        let is_live = whole.status == 200 && answer.length().is_none() && !answer.is_json();
        while !whole.is_complete {
            let piece = watch(self.visit.client, lease, patience, pin!(answer.read())).await?;
            whole.body.extend_from_slice(piece);
            whole.is_complete = answer.is_done();
            let size = whole.body.len();
            if is_live && size > 0
                || size > ALWAYS_HELD && (size > MOST_HELD || !whole.reservation.grow_to(size))
            {
                break;
            }
        }
        Ok(whole)
    }

    /// Its reservation lasts until the client has taken it.
    pub(super) async fn send_whole(&mut self, whole: Whole<'_>) {
        self.visit.queue_head(whole.status, whole.headers, Some(whole.body.len()));
        self.visit.client.queue_body(&whole.body);
        drop(whole.body);
        self.visit.flush().await;
    }

    async fn relay_rest(
        &mut self,
        lease: &Lease,
        mut answer: Answer,
        start: Whole<'_>,
    ) -> Result<(), Stop> {
        self.call.release_body();
        self.visit.queue_head(start.status, start.headers, answer.length());
        self.visit.client.queue_body(&start.body);
        drop(start.body);
        if self.call.summary.streamed {
            self.visit.record.first_token_came();
        }
        while !answer.is_done() {
            if !self.visit.flush().await {
                return Err(Stop::Gone);
            }
            let patience = self.visit.config.timeouts.idle;
            let piece = watch(self.visit.client, lease, patience, pin!(answer.read())).await?;
            lease.progress(0);
            self.visit.client.queue_body(piece);
        }
        self.visit.client.end_body();
        self.visit.gateway.release(lease.upstream(), answer).await;
        Ok(())
    }

    fn note_success(&mut self, lease: &Lease, body: &[u8]) {
        // Usage comes last, and the key cannot appear with bare quotes inside a string.
        let tail = &body[body.len().saturating_sub(1024)..];
        let usage = memmem::rfind(tail, b"\"usage\":").and_then(|at| read_usage(&tail[at + 8..]));
        if let Some(usage) = usage {
            lease.usage(usage);
            self.visit.record.usage = Some(usage);
        }
        if self.call.route == Route::Responses {
            let mut id = None;
            // The body may be only a start, so what the scan finds counts even if it then fails.
            let _ = json::members(body, |key, value| {
                if key == b"id" {
                    id = json::parse::<String>(value);
                }
            });
            id.inspect(|id| self.remember_response(lease, id));
        }
    }
}

impl Whole<'_> {
    /// A failure where another replica might do better.
    pub(super) fn verdict(&self) -> Result<Outcome, Failure> {
        let fault = match self.status {
            ..300 if death::is_aborted(&self.body) => return Err(death::failure()),
            ..300 => return Ok(Outcome::Success),
            429 | 503 => Fault::Busy,
            300..=499 | 501 => return Ok(Outcome::Rejected),
            _ if death::is_in_error(&self.body) => return Err(death::failure()),
            _ => Fault::Error,
        };
        Err(Failure::new(fault, format!("it answered {}", self.status)))
    }
}
