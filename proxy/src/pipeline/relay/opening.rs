//! The head of a stream and the events that only open it, which wait for the model's first output.

use std::time::{Duration, Instant};

use plimsoll_protocol::sse;

use crate::dialect::Dialect;
use crate::engine::ErrorCause;
use crate::fleet::Upstream;
use crate::pipeline::buffered::BufferedResponse;
use crate::pipeline::headers::{self, ACCEL_BUFFERING};
use crate::pipeline::keep_alive::KeepAlive;
use crate::pipeline::responder::Responder;
use crate::transport::{BodyMemory, ContentKind, HeaderLines, UpstreamResponse};

const MAX_HELD_BYTES: usize = 1 << 20;
/// What comes this long after the head is not held back.
const MAX_HELD_TIME: Duration = Duration::from_secs(10);

pub struct HeldOpening {
    headers: HeaderLines,
    pub events: Vec<u8>,
    since: Instant,
}

impl HeldOpening {
    pub fn new(response: &UpstreamResponse, upstream: &Upstream) -> Self {
        let headers = headers::relayed(response.headers(), upstream);
        Self { headers, events: Vec::new(), since: Instant::now() }
    }

    /// Whether `events` can be held back too.
    pub fn can_hold(&self, events: &[u8]) -> bool {
        self.events.len() + events.len() <= MAX_HELD_BYTES && self.since.elapsed() <= MAX_HELD_TIME
    }

    /// An upstream's first keep-alive may come with its head, long after the client asked.
    pub fn is_client_owed_keep_alives(responder: &Responder) -> bool {
        responder.record.arrived.elapsed() >= MAX_HELD_TIME
    }

    /// Queues the head, unless a keep-alive has already needed one.
    pub fn queue_head(&mut self, dialect: &dyn Dialect, responder: &mut Responder) {
        if !responder.exchange.has_responded() {
            let mut headers = std::mem::take(&mut self.headers);
            headers.push(ACCEL_BUFFERING, b"no");
            responder.queue_head(200, headers, None);
            responder.keep_alive = dialect.keep_alive_event().map(KeepAlive::new);
        }
    }

    /// The response that this opening and an error `event` make, in case no other upstream does better.
    pub fn with_error<'m>(
        &self,
        event: &[u8],
        cause: ErrorCause,
        memory: &'m BodyMemory,
    ) -> BufferedResponse<'m> {
        let (status, content_kind, headers, body) = if cause == ErrorCause::Busy {
            // Clients try again after a 503, and not after an error event.
            let mut headers = HeaderLines::of("content-type", "application/json");
            headers.push("retry-after", b"1");
            (503, ContentKind::Json, headers, sse::data(event).unwrap_or_default().into())
        } else {
            (200, ContentKind::EventStream, self.headers.clone(), [&self.events, event].concat())
        };
        let reservation = memory.reserve(0);
        BufferedResponse { status, content_kind, headers, body, is_complete: true, reservation }
    }
}
