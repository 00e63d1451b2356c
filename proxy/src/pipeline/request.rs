//! A client's request once it has been read, kept so that it can be sent more than once.

use http::Method;
use plimsoll_protocol::Route;

use super::authorise::ClientIdentity;
use super::headers::ForwardedHeaders;
use crate::dialect::{Dialect, FieldEdits, RequestSummary, StreamRequest};
use crate::transport::RequestBody;

pub struct ClientRequest<'m> {
    pub route: Route,
    pub dialect: &'static dyn Dialect,
    pub summary: RequestSummary,
    pub identity: ClientIdentity<'m>,
    pub method: Method,
    pub path_and_query: String,
    pub headers: ForwardedHeaders,
    /// `None` once the request cannot be sent again, so that a long response does not hold it.
    pub body: Option<RequestBody<'m>>,
    /// Changes for every upstream, which stages gather so that the body is copied once for all.
    pub edits: FieldEdits,
}

impl ClientRequest<'_> {
    pub fn body(&self) -> &[u8] {
        self.body.as_ref().map_or(&[], |body| &body.bytes)
    }

    /// Replaces the body with the edited one, which each attempt, continuation and move starts from.
    pub fn apply_edits(&mut self) {
        if let Some(body) = self.body.as_mut().filter(|_| !self.edits.is_empty())
            && let Some(edited) = self.summary.apply(&std::mem::take(&mut self.edits), &body.bytes)
        {
            body.bytes = edited.into();
        }
    }

    /// The request as a way of continuation reads it, with the `body` that an upstream gets.
    pub fn with_body<'r>(&'r self, body: &'r [u8]) -> StreamRequest<'r> {
        let Self { route, path_and_query, summary, .. } = self;
        StreamRequest { route: *route, path_and_query, body, summary }
    }

    pub fn path(&self) -> &str {
        self.path_and_query.split_once('?').map_or(&self.path_and_query, |(path, _)| path)
    }
}
