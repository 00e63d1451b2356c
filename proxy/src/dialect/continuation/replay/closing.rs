//! Holds back the events that close a block or an item, until the next event shows why they came.
//!
//! When vLLM aborts a request, as it does on SIGTERM, it first closes what is open as if that were
//! whole. A client that had those events could not be given the rest.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use plimsoll_protocol::{Route, json, sse};
use plimsoll_routing::Failure;

use crate::dialect::messages::has_stop_reason;
use crate::dialect::stream::{Interruption, engine_stopped};

/// Past this, events are released. vLLM closes an item with three copies of its text.
const MAX_HELD_BYTES: usize = 64 << 20;

static SIGNATURE: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"\"signature_delta\""));

pub struct ClosingEvents {
    route: Route,
    held: Vec<u8>,
    /// An event has said why the message ended, which one that was aborted never does.
    has_stop_reason: bool,
}

impl ClosingEvents {
    pub fn new(route: Route) -> Self {
        Self { route, held: Vec::new(), has_stop_reason: false }
    }

    /// `None` if `event` is held, and otherwise the events that come before it.
    #[inline]
    pub fn push(&mut self, event: &[u8]) -> Result<Option<Vec<u8>>, Failure> {
        let name = event_name(event);
        let closes = match (self.route, name) {
            (Route::Responses, _) => name.ends_with(b".done"),
            (Route::Messages, b"content_block_stop") => true,
            (Route::Messages, b"content_block_delta") => SIGNATURE.find(event).is_some(),
            (Route::Messages, b"message_delta") => {
                let data = sse::data(event).unwrap_or_default();
                self.has_stop_reason |= json::member(&data, "delta").is_some_and(has_stop_reason);
                !self.has_stop_reason
            }
            (Route::Messages, b"message_stop") if !self.has_stop_reason => {
                return Err(engine_stopped());
            }
            _ => false,
        };
        if closes && self.held.len() + event.len() <= MAX_HELD_BYTES {
            self.held.extend_from_slice(event);
            return Ok(None);
        }
        if !self.held.is_empty()
            && let Some(Interruption::Broken(failure)) = Interruption::of_event(event)
        {
            return Err(failure);
        }
        Ok(Some(std::mem::take(&mut self.held)))
    }
}

/// Empty unless the event's first line gives it, as it does in every engine that has these APIs.
fn event_name(event: &[u8]) -> &[u8] {
    let Some(rest) = event.strip_prefix(b"event:") else { return b"" };
    rest[..memchr::memchr2(b'\n', b'\r', rest).unwrap_or(0)].trim_ascii_start()
}
