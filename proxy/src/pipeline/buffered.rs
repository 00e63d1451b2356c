//! An upstream's response, or the start of one, in memory.

use super::headers;
use crate::transport::{ContentKind, HeaderLines, Reservation, UpstreamResponse};

pub struct BufferedResponse<'m> {
    pub status: u16,
    pub content_kind: ContentKind,
    /// The headers that go on to the client.
    pub headers: HeaderLines,
    pub body: Vec<u8>,
    pub is_complete: bool,
    pub reservation: Reservation<'m>,
}

impl<'m> BufferedResponse<'m> {
    /// The head of `response`, with none of its body yet.
    pub fn of_head(response: &mut UpstreamResponse, reservation: Reservation<'m>) -> Self {
        Self {
            status: response.status(),
            content_kind: response.content_kind(),
            headers: headers::relayed(response.headers()),
            body: Vec::new(),
            is_complete: response.is_done(),
            reservation,
        }
    }

    /// Whether the status says that the upstream has no such route or model.
    pub fn lacks_route(&self) -> bool {
        matches!(self.status, 300..=399 | 404 | 405 | 501)
    }
}
