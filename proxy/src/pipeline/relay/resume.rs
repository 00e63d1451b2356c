//! Has another upstream finish a broken stream. The dialect says what to ask, and this does the I/O.

use plimsoll_routing::{Fault, Outcome};

use super::events::{EventRelay, StreamStart};
use super::{verdict, whole};
use crate::dialect::{
    Continuation, Declined, ResponseFields, Resumption, Splice, StreamTracker, TokenizerRoutes,
};
use crate::pipeline::attempt::UpstreamAttempt;
use crate::pipeline::error::AttemptError;
use crate::pipeline::request::ClientRequest;
use crate::pipeline::responder::Responder;
use crate::transport::UpstreamResponse;

/// An upstream that samples may not write the overlap as the first one did. Asking until it does
/// is rejection sampling, which leaves the distribution of what follows as it was.
const MAX_TRIES: usize = 16;

/// Relays the rest of a broken stream from the upstream of `attempt`. The future is boxed, so that
/// streams that never break do not pay for its size.
pub fn resume<'a>(
    attempt: &UpstreamAttempt<'_, 'a>,
    plan: Box<Continuation>,
    request: &mut ClientRequest<'a>,
    stream: &mut Option<StreamTracker>,
    responder: &mut Responder<'a>,
) -> impl Future<Output = Result<Outcome, AttemptError>> {
    Box::pin(async move {
        responder.record.continuations += 1;
        let routes = SideRequests { attempt, request, responder };
        let outcome = match plan.prepare(routes, attempt.engine()).await? {
            Resumption::Generate { body, splice } => {
                let tracker = stream.as_mut().expect("only a stream is continued");
                generate(attempt, &body, splice, request, tracker, responder).await?
            }
            Resumption::End { events, usage } => {
                responder.exchange.queue_body(&events);
                responder.exchange.end_body();
                responder.record.usage = Some(usage);
                // The upstream generated nothing, so this says nothing of its health or speed.
                Outcome::Cancelled
            }
        };
        let _ = attempt.flush(responder).await;
        Ok(outcome)
    })
}

async fn generate<'a>(
    attempt: &UpstreamAttempt<'_, 'a>,
    body: &[u8],
    splice: Box<Splice>,
    request: &mut ClientRequest<'a>,
    tracker: &mut StreamTracker,
    responder: &mut Responder<'a>,
) -> Result<Outcome, AttemptError> {
    let timeout = attempt.config.timeouts.first_byte;
    for _ in 0..MAX_TRIES {
        let response =
            attempt.send_as(request, &request.path_and_query, body, timeout, responder).await?;
        if !response.is_event_stream() {
            let (status, _) = SideRequests { attempt, request, responder }.read(response).await?;
            let why = format!("The next replica answered {status} when asked for the rest.");
            return Err(Declined(why).into());
        }
        tracker.continue_on(attempt.engine());
        let start = StreamStart::Continued(splice.clone());
        match EventRelay::new(attempt, start, request, tracker, responder).run(response).await {
            Err(AttemptError::Diverged) => {}
            ended => return ended,
        }
    }
    Err(AttemptError::Diverged)
}

/// Requests to the attempt's upstream whose responses are for the proxy, and not for the client.
struct SideRequests<'r, 'a> {
    attempt: &'r UpstreamAttempt<'r, 'a>,
    request: &'r ClientRequest<'a>,
    responder: &'r mut Responder<'a>,
}

impl SideRequests<'_, '_> {
    /// The status and body of `response`. An upstream that lacks the route has not failed.
    async fn read(
        &mut self,
        mut response: UpstreamResponse,
    ) -> Result<(u16, Vec<u8>), AttemptError> {
        let (attempt, request) = (self.attempt, self.request);
        let (timeout, exchange) = (attempt.config.timeouts.idle, &mut self.responder.exchange);
        let buffered = whole::buffer(attempt, &mut response, request, timeout, exchange).await?;
        if buffered.is_complete {
            attempt.release(response).await;
        }
        let fields = ResponseFields::read(&buffered.body);
        match verdict::judge(&buffered, &fields, request, attempt.passes_credentials(request)) {
            Err(failure) if failure.fault != Fault::Unsupported => Err(failure.into()),
            _ => Ok((buffered.status, buffered.body)),
        }
    }
}

impl TokenizerRoutes for SideRequests<'_, '_> {
    type Error = AttemptError;

    async fn post(&mut self, path: &str, body: &[u8]) -> Result<(u16, Vec<u8>), AttemptError> {
        let timeout = self.attempt.config.timeouts.idle;
        let response =
            self.attempt.send_as(self.request, path, body, timeout, self.responder).await?;
        self.read(response).await
    }
}
