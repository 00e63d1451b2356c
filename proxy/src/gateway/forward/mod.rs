//! The forwarding loop: take a lease, try its replica, and go again until there is an answer.

mod events;
mod placing;
mod reading;
mod resume;
mod verdict;
mod whole;

use plimsoll_protocol::{ApiError, Route, sse};
use plimsoll_routing::{Failure, Fault, Outcome, Refusal};

use super::call::Call;
use super::client::Gone;
use super::continuation::Continuation;
use super::stored::Holder;
use super::transcript::Transcript;
use super::visit::Visit;
use crate::fleet::{Ending, Engine, Upstream};
use whole::Whole;

type Lease = plimsoll_routing::Lease<Upstream>;
type Ticket = plimsoll_routing::Ticket<Upstream>;

pub struct Forward<'v, 'a> {
    visit: &'v mut Visit<'a>,
    call: Call<'a>,
    /// Of the event stream, if the answer is one.
    transcript: Transcript,
    is_event_stream: bool,
    last_failure: Option<Failure>,
    /// A failure's own answer, which the client gets if no better one comes.
    kept: Option<Whole<'a>>,
    search: placing::Search,
}

/// Why an attempt stopped short.
enum Stop {
    Gone,
    Failed(Failure),
    /// This replica does not hold the stored response, and another may.
    NotHere,
    /// A continuation did not write the overlap as it had been sent.
    Diverged,
    /// The stream cannot be continued, for this reason.
    Declined(String),
}

impl From<Gone> for Stop {
    fn from(Gone: Gone) -> Self {
        Self::Gone
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl<'v, 'a> Forward<'v, 'a> {
    pub fn new(visit: &'v mut Visit<'a>, mut call: Call<'a>) -> Self {
        call.summary.continuable &= visit.config.continue_streams;
        visit.record.model = call.summary.model.take();
        visit.record.streamed = call.summary.streamed;
        let search = placing::Search::default();
        Self {
            visit,
            call,
            transcript: Transcript::default(),
            is_event_stream: false,
            last_failure: None,
            kept: None,
            search,
        }
    }

    pub async fn run(&mut self) {
        let fleet = &self.visit.gateway.fleet;
        if let Some(model) =
            self.visit.record.model.as_deref().filter(|it| fleet.is_model_in_doubt(it))
        {
            Box::pin(fleet.look_for_model(model)).await;
        }
        let mut ticket = match self.first_ticket() {
            Ok(ticket) => ticket,
            Err(error) => return self.visit.refuse(&error, &[]),
        };
        let mut plan: Option<Box<Continuation>> = None;
        loop {
            let lease = match self.await_lease(ticket).await {
                Ok(Ok(lease)) => lease,
                Ok(Err(refusal)) => return Box::pin(self.give_up(refusal)).await,
                Err(Gone) => return self.visit.abandon(),
            };
            let attempt = match plan.take() {
                None => self.attempt(&lease).await,
                Some(plan) => Box::pin(self.resume(&lease, &plan)).await,
            };
            let failure = match attempt {
                Ok(outcome) => {
                    // The request counts until its last byte is written.
                    let _ = self.flush(&lease).await;
                    return lease.finish(outcome);
                }
                Err(Stop::Declined(why)) => {
                    self.conclude(&why);
                    // Not `Rejected`, which would clear the replica that broke the stream.
                    return lease.finish(Outcome::Cancelled);
                }
                Err(Stop::Diverged) => unreachable!("`resume` asks again or declines"),
                Err(Stop::Gone) => return self.visit.abandon(),
                Err(Stop::NotHere) => {
                    lease.finish(Outcome::Rejected);
                    ticket = self.admit();
                    continue;
                }
                Err(Stop::Failed(failure)) => failure,
            };
            self.visit.record.attempt_failed(&failure.detail);
            self.last_failure = Some(failure.clone());
            if !self.visit.client.has_answered() {
                // A replica that lacks the route says nothing of why one that has it failed.
                if failure.fault != Fault::Unserved {
                    self.kept.take_if(|kept| kept.lacks_route());
                }
                ticket = lease.retry(failure);
                continue;
            }
            plan = self.plan_or_conclude();
            if plan.is_none() {
                return lease.finish(Outcome::Failed(failure));
            }
            ticket = lease.continue_stream(failure);
            if !self.visit.flush().await {
                return;
            }
        }
    }

    async fn attempt(&mut self, lease: &Lease) -> Result<Outcome, Stop> {
        let timeouts = &self.visit.config.timeouts;
        let patience =
            if self.call.summary.streamed { timeouts.first_byte } else { timeouts.response };
        let body = self.call.body_with_response_id(lease.upstream());
        let answer = self.send(lease, body.as_deref().map(|body| (None, body)), patience).await?;
        drop(body);
        self.is_event_stream = answer.is_event_stream();
        if self.is_event_stream {
            self.transcript = Transcript::new(self.call.summary.continuable);
            if matches!(lease.upstream().engine(), Engine::Plimsoll | Engine::Vllm) {
                self.transcript.expected_choices = self.call.summary.choices;
            }
            self.relay_events(lease, answer, None).await
        } else {
            self.relay_whole(lease, answer, patience).await
        }
    }

    /// After a break in an answer that has begun: the way to go on, or else ends the answer.
    fn plan_or_conclude(&mut self) -> Option<Box<Continuation>> {
        let summary = &self.call.summary;
        let lacks_usage = summary.wants_usage && self.transcript.usage.is_none();
        let plan = Continuation::plan(self.call.route, self.call.body(), &self.transcript);
        let why = match plan {
            Some(plan) if lacks_usage || !self.is_finished() => return Some(Box::new(plan)),
            _ if !self.visit.config.continue_streams => "The proxy is set not to continue streams.",
            _ if !matches!(self.call.route, Route::Chat | Route::Completions) => {
                "Only chats and completions can be continued on another replica."
            }
            _ if !summary.continuable => {
                "It cannot be continued on another replica under its options, such as a seed, a schema or several choices."
            }
            _ => "It cannot be continued on another replica after reasoning or a tool call.",
        };
        self.conclude(why);
        None
    }

    /// Whether the client has every choice to its end.
    fn is_finished(&self) -> bool {
        matches!(self.call.route, Route::Chat | Route::Completions)
            && (1..=self.transcript.finished_choices()).contains(&self.call.summary.choices)
    }

    /// Ends an answer that has begun and that no replica will add to.
    fn conclude(&mut self, why: &str) {
        if self.is_finished() {
            self.visit.record.usage = self.transcript.usage;
            self.end_with_done();
        } else {
            self.break_off(why);
        }
    }

    fn end_with_done(&mut self) {
        self.visit.client.queue_body(sse::DONE_EVENT);
        self.visit.client.end_body();
    }

    /// Ends an answer that has begun, in a way that no client takes for whole.
    fn break_off(&mut self, why: &str) {
        self.visit.record.ending = Ending::Failed;
        if !self.is_event_stream {
            return self.visit.client.close_after_answer();
        }
        let message = format!("The stream broke off: {}. {why}", self.cause());
        let mut event = ApiError::new(502, message).with_code("stream_broken").event();
        if self.call.route == Route::Messages {
            event = [b"event: error\n", &event[..]].concat().into();
        }
        self.visit.client.queue_body(&event);
        self.visit.client.end_body();
    }

    async fn give_up(&mut self, refusal: Refusal) {
        if self.visit.client.has_answered() {
            return self.conclude(&format!("No replica could continue it: {refusal}."));
        }
        if refusal != Refusal::Lethal
            && let Some(kept) = self.kept.take()
        {
            if kept.status == 200 {
                self.visit.record.ending = Ending::Failed;
            }
            return self.send_whole(kept).await;
        }
        let last_fault = self.last_failure.as_ref().map(|failure| failure.fault);
        let timed_out = matches!(last_fault, Some(Fault::Timeout | Fault::Frozen));
        let failed = format!("The replica failed: {}.", self.cause());
        let refused = format!("Refused: {refusal}.");
        let mut headers = String::new();
        let (status, code, message) = match refusal {
            Refusal::QueueFull { retry_after } => {
                headers = format!("retry-after: {}\r\n", retry_after.as_secs_f64().ceil().max(1.0));
                (429, "queue_full", refused)
            }
            Refusal::Deadline { .. } if self.last_failure.is_some() => {
                (503, "queue_timeout", format!("{refused} {failed}"))
            }
            Refusal::Deadline { .. } => (503, "queue_timeout", refused),
            Refusal::UnknownModel { .. } => (404, "model_not_found", refused),
            Refusal::GaveUp if timed_out => (504, "upstream_timeout", failed),
            Refusal::GaveUp => (502, "upstream_failed", failed),
            Refusal::Lethal => {
                // OpenAI's and Anthropic's clients would otherwise send it again.
                headers = "x-should-retry: false\r\n".to_owned();
                (502, "request_kills_replicas", refused)
            }
        };
        let mut error = ApiError::new(status, message).with_code(code);
        error.param = (status == 404).then(|| "model".to_owned());
        self.visit.refuse(&error, headers.as_bytes());
    }

    fn cause(&self) -> &str {
        self.last_failure.as_ref().map_or("no cause is known", |failure| &failure.detail)
    }

    fn remember_response(&self, lease: &Lease, id: &str) {
        let holder = Holder { upstream: Some(lease.id()), owner: self.call.owner() };
        if self.call.summary.may_be_stored {
            self.visit.gateway.stored.remember(id, holder);
        }
    }
}
