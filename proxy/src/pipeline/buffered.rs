//! An upstream's response, or the start of one, in memory.

use std::ops::Range;

use super::headers;
use crate::dialect::{BodyRenamer, ModelNaming};
use crate::fleet::Upstream;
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
    pub fn of_head(
        response: &mut UpstreamResponse,
        upstream: &Upstream,
        reservation: Reservation<'m>,
    ) -> Self {
        Self {
            status: response.status(),
            content_kind: response.content_kind(),
            headers: headers::relayed(response.headers(), upstream),
            body: Vec::new(),
            is_complete: response.is_done(),
            reservation,
        }
    }

    /// Gives a complete response the name that the client asked for. `model` is the place of the first
    /// name in it.
    pub fn rename(&mut self, naming: &ModelNaming, model: Option<Range<usize>>, is_error: bool) {
        match (self.content_kind, model) {
            (ContentKind::Encoded, _) => return,
            (ContentKind::JsonLines, _) => {
                let mut renamer = BodyRenamer::new(naming);
                self.body = [renamer.push(&self.body), renamer.finish()].concat();
            }
            (_, Some(place)) => drop(self.body.splice(place, naming.asked.json.iter().copied())),
            (_, None) => {}
        }
        if is_error {
            self.body = naming.in_error(&self.body);
        }
    }

    /// Whether the status says that the upstream has no such route or model.
    pub fn lacks_route(&self) -> bool {
        matches!(self.status, 300..=399 | 404 | 405 | 501)
    }
}
