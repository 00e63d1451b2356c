//! The record stage, which every request reaches once, however it ended.

use super::error::RequestError;
use super::responder::Responder;

/// Writes the last of the response, and then gives the request to the log, the metrics and the
/// dashboard.
pub async fn finish(result: Result<(), RequestError>, responder: &mut Responder<'_>) {
    match result {
        Ok(()) => {}
        Err(RequestError::Refused(error)) => responder.queue_error(&error, None),
        Err(RequestError::ClientGone) => responder.cancel(),
    }
    responder.settle();
    let _ = responder.flush().await;
    responder.record.end();
}
