//! What follows an attempt: nothing, another attempt, or the best ending that is left.
//!
//! Until the client has had more than keep-alives, a failed request is simply sent again. After
//! that, only a stream that can be continued goes on. How often to try is the balancer's decision.

use plimsoll_protocol::ApiError;
use plimsoll_routing::{Failure, Fault, Lease, Outcome, Refusal, Ticket};

use super::error::{AttemptError, RequestError};
use super::permit::AllowedModels;
use super::relay::{ClientStream, Handover};
use super::request::ClientRequest;
use super::responder::Responder;
use super::tokens;
use crate::fleet::Upstream;
use crate::telemetry::ResponseEnding;
use crate::transport::{ClientGone, HeaderLines};

/// What one attempt leaves for the next.
#[derive(Default)]
pub struct RetryState {
    /// The event stream of the latest response, if that was one.
    pub stream: Option<ClientStream>,
    last_failure: Option<Failure>,
    /// Why the latest upstream that was unfit to continue the stream was so.
    unfit_reason: Option<String>,
}

pub enum NextStep {
    Done,
    Admit(Ticket<Upstream>),
    Move(Box<Handover>),
    /// Admit the request again, for the next upstream that may hold its stored response.
    AskNextHolder,
}

impl RetryState {
    /// Tells the balancer how an attempt ended, and decides what comes next.
    pub fn settle(
        &mut self,
        lease: Lease<Upstream>,
        result: Result<Outcome, AttemptError>,
        request: &ClientRequest,
        responder: &mut Responder,
    ) -> Result<NextStep, ClientGone> {
        match result {
            Ok(outcome) => {
                lease.finish(outcome);
                Ok(NextStep::Done)
            }
            Err(AttemptError::ClientGone) => {
                tokens::note_abandoned(request, &mut responder.record);
                Err(ClientGone)
            }
            Err(AttemptError::NotHeld) => {
                lease.finish(Outcome::Rejected);
                Ok(NextStep::AskNextHolder)
            }
            Err(AttemptError::Moved(handover)) => {
                lease.finish(Outcome::Moved);
                responder.record.moved(&handover.lease);
                Ok(NextStep::Move(handover))
            }
            Err(AttemptError::Failed(failure)) => {
                Ok(self.after_failure(lease, failure, request, responder))
            }
        }
    }

    fn after_failure(
        &mut self,
        lease: Lease<Upstream>,
        failure: Failure,
        request: &ClientRequest,
        responder: &mut Responder,
    ) -> NextStep {
        responder.record.attempt_failed(&failure.detail);
        if request.naming.is_some() && responder.exchange.has_responded() {
            lease.forgo_fallbacks();
        }
        if failure.fault == Fault::Unfit && self.last_failure.is_some() {
            self.unfit_reason = Some(failure.detail.clone());
        } else {
            self.last_failure = Some(failure.clone());
        }
        let has_only_keep_alives = self.stream.as_ref().is_some_and(|stream| !stream.has_begun);
        if !responder.exchange.has_responded() || has_only_keep_alives {
            // A saved "no such route" error would hide this failure, from an upstream that has the route.
            if failure.fault != Fault::Unsupported {
                responder.saved_error.take_if(|saved| saved.lacks_route());
            }
            return NextStep::Admit(lease.retry(failure));
        }
        let stream = self.stream.as_ref().ok_or("It is not an event stream.");
        match stream.and_then(|stream| stream.continuation_spec(request)) {
            Ok(spec) => NextStep::Admit(lease.continue_stream(failure, spec)),
            Err(why) => {
                self.end_response(why, request, responder);
                lease.finish(Outcome::Failed(failure));
                NextStep::Done
            }
        }
    }

    /// Ends a request to which the balancer gives no further upstream.
    pub async fn give_up(
        &mut self,
        mut refusal: Refusal,
        request: &ClientRequest<'_>,
        responder: &mut Responder<'_>,
    ) -> Result<(), RequestError> {
        if let Refusal::UnknownModel { known } = &mut refusal
            && let Some(allowed) = AllowedModels::of(&request.identity)
        {
            known.retain(|model| allowed.contains(model));
        }
        if responder.exchange.has_responded() {
            let reason = self.unfit_reason.as_deref().unwrap_or_default();
            let why = format!("No replica could continue it: {refusal}. {reason}");
            self.end_response(why.trim_end(), request, responder);
        } else if let Some(saved) = responder.saved_error.take()
            && refusal != Refusal::PoisonRequest
        {
            if saved.status == 200 {
                responder.record.ending = ResponseEnding::Failed;
            }
            responder.send(*saved).await;
        } else {
            let (error, headers) = self.explain(&refusal, request);
            responder.queue_error(&error, headers);
        }
        Ok(())
    }

    /// Ends a response that has begun and that no upstream will add to. Unless the client has all
    /// the output, it ends in a way that no client takes for whole.
    fn end_response(&mut self, why: &str, request: &ClientRequest, responder: &mut Responder) {
        let message = format!("The stream broke off: {}. {why}", self.cause());
        let Some(stream) = &mut self.stream else {
            responder.record.ending = ResponseEnding::Failed;
            return responder.exchange.abort();
        };
        if let Some(events) = stream.close(request) {
            responder.exchange.queue_body(&events);
        } else {
            responder.record.ending = ResponseEnding::Failed;
            let error = ApiError::new(502, message).with_code("stream_broken");
            responder.exchange.queue_body(&stream.tracker.error_event(&error));
        }
        responder.exchange.end_body();
    }

    /// The error for a refusal, and its headers where its status does not imply them.
    fn explain(
        &self,
        refusal: &Refusal,
        request: &ClientRequest,
    ) -> (ApiError, Option<HeaderLines>) {
        let last_fault = self.last_failure.as_ref().map(|failure| failure.fault);
        let timed_out = matches!(last_fault, Some(Fault::Timeout | Fault::Frozen));
        let failed = format!("The replica failed: {}.", self.cause());
        let refused = format!("Refused: {refusal}.");
        let mut headers = None;
        let (status, code, message) = match refusal {
            Refusal::QueueFull { retry_after } => {
                let seconds = retry_after.as_secs_f64().ceil().max(1.0);
                headers = Some(HeaderLines::of("retry-after", seconds));
                (429, "queue_full", refused)
            }
            Refusal::Deadline { .. } if last_fault.is_some() => {
                (503, "queue_timeout", format!("{refused} {failed}"))
            }
            Refusal::Deadline { .. } => (503, "queue_timeout", refused),
            Refusal::UnknownModel { .. } if let Some(naming) = &request.naming => {
                let name = &naming.asked.text;
                (404, "model_not_found", format!("No replica serves the model behind `{name}`."))
            }
            Refusal::UnknownModel { .. } => (404, "model_not_found", refused),
            Refusal::RetriesExhausted if timed_out => (504, "upstream_timeout", failed),
            Refusal::RetriesExhausted | Refusal::Fallback { .. } => {
                (502, "upstream_failed", failed)
            }
            Refusal::PoisonRequest => {
                // OpenAI's and Anthropic's clients would otherwise send the request again.
                headers = Some(HeaderLines::of("x-should-retry", false));
                (502, "request_kills_replicas", refused)
            }
        };
        let mut error = ApiError::new(status, message).with_code(code);
        error.param = (status == 404).then(|| "model".to_owned());
        (error, headers)
    }

    fn cause(&self) -> &str {
        self.last_failure.as_ref().map_or("no cause is known", |failure| &failure.detail)
    }
}
