//! The interface between the pipeline and an API.

use bytes::Bytes;
use plimsoll_protocol::ApiError;

use super::request::{RawRequest, RequestSummary};
use super::response::{BodyRule, ResponseFields};
use super::stream::{EventFields, EventMatch, Interruption, StreamState};

/// One API. The defaults suit one with no request fields of its own and no streams.
pub trait Dialect: Sync {
    /// Reads what the proxy needs of a request, in one pass over its body.
    fn read_request(&self, request: &RawRequest) -> Result<RequestSummary, ApiError> {
        RequestSummary::read(request, |_, _| {})
    }

    /// What the body of a good response must be, if it is not an event stream.
    fn body_rule(&self) -> BodyRule;

    /// Whether a response with status 200 and an `error` has failed, and so may be retried.
    fn error_field_means_failure(&self) -> bool {
        true
    }

    /// Whether the body of a response with status 200 says that the engine gave up on it. With its
    /// default settings, vLLM ends each open request in that way on SIGTERM.
    fn is_aborted(&self, response: &ResponseFields) -> bool;

    /// Notes an event in `stream`, if the event is of this API.
    fn follow_event<'e>(
        &self,
        _event: &EventFields<'e>,
        _stream: &mut StreamState,
    ) -> Result<EventMatch<'e>, Interruption> {
        Ok(EventMatch::Foreign)
    }

    /// The event that ends a broken stream well, if the client already has all of its output.
    fn closing_event(&self, _request: &RequestSummary, _stream: &StreamState) -> Option<&[u8]> {
        None
    }

    /// An error as an event that this API's clients raise.
    fn error_event(&self, error: &ApiError, _stream: &StreamState) -> Bytes {
        error.event()
    }

    /// The event that this API's clients need during silence, if they need one.
    fn keep_alive_event(&self) -> Option<&'static [u8]> {
        None
    }
}
