//! Relays an answer that is not an event stream.
//!
//! It is held until it is whole, so that a break in it can still be retried. One that is too long
//! for that, or that is neither JSON nor of known length, is passed on as it comes.

use std::pin::pin;
use std::time::Duration;

use memchr::memmem;
use plimsoll_protocol::Route;
use plimsoll_routing::{Fault, Outcome};

use super::reading::watch;
use super::verdict::{self, Asked, Contents};
use super::{Forward, Lease, Stop};
use crate::gateway::budget::Reservation;
use crate::gateway::exchange::{Answer, Format};
use crate::gateway::{json, usage};

const MOST_HELD: usize = 8 << 20;
/// Up to here an answer costs no more than its connection does, so it needs no reservation.
const ALWAYS_HELD: usize = 64 << 10;
/// Of an answer too long to hold, this much of the end is searched for its usage.
const TAIL: usize = 4096;

/// An answer, or the start of one, in memory.
pub(super) struct Whole<'a> {
    pub status: u16,
    pub format: Format,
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
        let contents = Contents::of(&whole.body);
        let verdict = verdict::judge(&whole, &contents, &self.asked(lease, self.call.path()));
        let is_error = whole.status >= 300 || contents.error.is_some();
        if verdict == Ok(Outcome::Success) {
            lease.first_token();
            self.note_usage(lease, contents.usage);
            let id = contents.id.filter(|_| self.call.route == Route::Responses);
            id.and_then(json::parse::<String>).inspect(|id| self.remember_response(lease, id));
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
                // A flawed 200 would pass for a whole answer, and a 401 may quote the proxy's key.
                let is_fit = is_error && failure.fault != Fault::Invalid;
                // What a replica without the route says is the least of the answers.
                if is_fit && (self.kept.is_none() || failure.fault != Fault::Unserved) {
                    self.kept = Some(whole);
                }
                Err(failure.into())
            }
        }
    }

    /// The body of an answer that is not for the client.
    pub(super) async fn read_aside(
        &mut self,
        lease: &Lease,
        mut answer: Answer,
    ) -> Result<Vec<u8>, Stop> {
        let whole = self.collect(lease, &mut answer, self.visit.config.timeouts.idle).await?;
        if whole.is_complete {
            self.visit.gateway.release(lease.upstream(), answer).await;
        }
        match verdict::judge(&whole, &Contents::of(&whole.body), &self.asked(lease, "")) {
            Err(failure) if failure.fault != Fault::Unserved => Err(failure.into()),
            _ => Ok(whole.body),
        }
    }

    /// Keeps an answer for the client, in case no better one comes.
    pub(super) fn keep(&mut self, status: u16, format: Format, headers: Vec<u8>, body: Vec<u8>) {
        let reservation = self.visit.gateway.budget.share(0);
        self.kept = Some(Whole { status, format, headers, body, is_complete: true, reservation });
    }

    fn asked<'p>(&self, lease: &Lease, path: &'p str) -> Asked<'p> {
        Asked {
            route: self.call.route,
            path,
            under_own_key: !self.call.passes_credentials(lease.upstream()),
            names_stored_response: self.call.summary.previous_response_id.is_some(),
        }
    }

    async fn collect(
        &mut self,
        lease: &Lease,
        answer: &mut Answer,
        patience: Duration,
    ) -> Result<Whole<'a>, Stop> {
        let mut whole = Whole {
            status: answer.status(),
            format: answer.format(),
            headers: answer.header_lines(),
            body: Vec::new(),
            is_complete: answer.is_done(),
            reservation: self
                .visit
                .gateway
                .budget
                .share(self.visit.config.limits.max_buffered_bytes),
        };
        let is_readable = match whole.format {
            Format::Json | Format::Html => true,
            Format::Encoded => false,
            Format::Events | Format::Other => verdict::generates(self.call.route),
        };
        let is_live = whole.status == 200 && answer.length().is_none() && !is_readable;
        while !whole.is_complete {
            let piece = watch(self.visit.client, lease, patience, pin!(answer.read())).await?;
            whole.body.extend_from_slice(piece);
            whole.is_complete = answer.is_done();
            let size = whole.body.len();
            if is_live && size > 0
                || size > ALWAYS_HELD
                    && (size > MOST_HELD || !whole.reservation.grow_to(size, size))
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
        let wants_tail = start.format == Format::Json && self.visit.record.usage.is_none();
        let mut tail = Vec::new();
        let mut keep_tail = |piece: &[u8]| {
            if wants_tail {
                tail.extend_from_slice(&piece[piece.len().saturating_sub(TAIL)..]);
                tail.drain(..tail.len().saturating_sub(TAIL));
            }
        };
        keep_tail(&start.body);
        drop(start.body);
        if self.call.summary.streamed {
            self.visit.record.first_token_came();
        }
        while !answer.is_done() {
            self.flush(lease).await?;
            let patience = self.visit.config.timeouts.idle;
            let piece = watch(self.visit.client, lease, patience, pin!(answer.read())).await?;
            lease.progress(0);
            keep_tail(piece);
            self.visit.client.queue_body(piece);
        }
        // The key cannot appear with bare quotes inside a string.
        self.note_usage(lease, memmem::rfind(&tail, b"\"usage\":").map(|at| &tail[at + 8..]));
        self.visit.client.end_body();
        self.visit.gateway.release(lease.upstream(), answer).await;
        Ok(())
    }

    fn note_usage(&mut self, lease: &Lease, counts: Option<&[u8]>) {
        if let Some(usage) = counts.and_then(|counts| usage::read(counts, None)) {
            lease.usage(usage);
            self.visit.record.usage = Some(usage);
        }
    }
}

impl Whole<'_> {
    pub(super) fn lacks_route(&self) -> bool {
        matches!(self.status, 300..=399 | 404 | 405 | 501)
    }
}
