//! The relay stage: passes an upstream's response to the client, and says how the attempt ended.
//!
//! A response is held back for as long as that is harmless, because until the client has its head
//! a failure can be retried unseen.

mod events;
mod resume;
mod verdict;
mod whole;

use plimsoll_routing::Outcome;

use super::attempt::UpstreamAttempt;
use super::error::AttemptError;
use super::request::ClientRequest;
use super::responder::Responder;
use super::stored::StoredResponses;
use crate::dialect::StreamTracker;
use crate::transport::UpstreamResponse;
use events::{EventRelay, StreamStart};
pub use resume::resume;

/// Relays the response to the client's own request. If it is an event stream, `stream` follows it.
pub async fn respond<'a>(
    attempt: &UpstreamAttempt<'_, 'a>,
    response: UpstreamResponse,
    stored: &StoredResponses,
    request: &mut ClientRequest<'a>,
    stream: &mut Option<StreamTracker>,
    responder: &mut Responder<'a>,
) -> Result<Outcome, AttemptError> {
    let outcome = if response.is_event_stream() {
        let (engine, may_continue) = (attempt.engine(), attempt.config.continue_streams);
        let tracker = stream.insert(StreamTracker::new(
            request.dialect,
            &request.summary,
            engine,
            may_continue,
        ));
        let start = StreamStart::New(&response, stored);
        let mut relay = EventRelay::new(attempt, start, request, tracker, responder);
        relay.run(response).await?
    } else {
        *stream = None;
        whole::relay(attempt, response, stored, request, responder).await?
    };
    // The request counts as load until its last byte is written.
    let _ = attempt.flush(responder).await;
    Ok(outcome)
}
