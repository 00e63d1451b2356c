//! What is known of a stream so far, and the view of an event from which a dialect adds to that.

use std::borrow::Cow;

use plimsoll_protocol::{json, sse};
use plimsoll_routing::{Failure, Fault};

use super::usage::{StreamCounts, UsageFields};
use super::{Dialect, EVENT_FORMATS};
use crate::engine::{self, ErrorCause};

/// The top level of an event's data, read in one pass.
#[derive(Default)]
pub struct EventFields<'e> {
    pub data: &'e [u8],
    /// The event's `type`. Empty if it has none.
    pub kind: Cow<'e, [u8]>,
    pub choices: Option<&'e [u8]>,
    pub counts: UsageFields<'e>,
    pub is_object: bool,
    error: Option<&'e [u8]>,
}

impl<'e> EventFields<'e> {
    pub fn read(data: &'e [u8]) -> Self {
        let mut event = Self { data, ..Self::default() };
        let scanned = json::members(data, |key, value| match key {
            b"choices" => event.choices = Some(value),
            b"error" if json::is_set(value) => event.error = Some(value),
            b"type" => event.kind = json::text(value).unwrap_or_default(),
            _ => event.counts.note(key, value),
        });
        event.is_object = scanned.is_ok();
        event
    }

    /// The error in an event that has an `error`, or whose `type` is `error`.
    pub fn error(&self) -> Option<&'e [u8]> {
        self.error.or((*self.kind == *b"error").then_some(self.data))
    }

    /// The JSON value under `key`. Empty if there is none.
    pub fn field(&self, key: &str) -> &'e [u8] {
        json::member(self.data, key).unwrap_or_default()
    }
}

/// What a dialect made of an event.
#[derive(Clone, Copy)]
pub enum EventMatch<'e> {
    /// The event is not of this API.
    Foreign,
    Noted,
    /// Noted, and this JSON string in it is the model's output.
    Text(&'e [u8]),
}

/// An event that is not an ordinary part of the response.
#[derive(Debug, PartialEq)]
pub enum Interruption {
    /// The event must not be relayed: it would make half a response look whole, or says that the
    /// engine has stopped.
    Broken(Failure),
    /// An error event, which is relayed unless the request can still be retried.
    Error(ErrorCause),
}

impl Interruption {
    /// The error or the abort that `event` holds, for events that no tracker follows.
    pub fn of_event(event: &[u8]) -> Option<Self> {
        let data = sse::data(event)?;
        let event = EventFields::read(&data);
        // Whether `message_stop` is an abort depends on the events before it.
        let mut stream = StreamState { has_stop_reason: true, ..StreamState::default() };
        let follow = |dialect: &&dyn Dialect| dialect.follow_event(&event, &mut stream).err();
        event.error().map(Self::of_error).or_else(|| EVENT_FORMATS.iter().find_map(follow))
    }

    pub(super) fn of_error(error: &[u8]) -> Self {
        match engine::error_cause(error) {
            ErrorCause::EngineStopped => Self::Broken(engine_stopped()),
            cause => Self::Error(cause),
        }
    }
}

/// Whether an event only keeps the connection open: a comment, or the Messages API's `ping`.
pub fn is_keep_alive(event: &[u8]) -> bool {
    let name = event.strip_prefix(b"event:").map(<[u8]>::trim_ascii_start);
    match name {
        Some(name) => matches!(name, [b'p', b'i', b'n', b'g', b'\n' | b'\r', ..]),
        None => !event.starts_with(b"data:") && sse::data(event).is_none(),
    }
}

/// An engine that has stopped counts as a broken connection, whatever its HTTP server still says.
pub fn engine_stopped() -> Failure {
    Failure::new(Fault::Disconnected, "its engine stopped")
}

#[derive(Default)]
pub struct StreamState {
    /// Grows whenever the model has produced something. An event that only opens or ends the
    /// stream leaves it as it is.
    pub outputs: u64,
    pub counts: StreamCounts,
    /// The stream has opened in an API that requires a closing event.
    pub needs_closing_event: bool,
    pub is_closed: bool,

    /// By index, whether each choice that has appeared has had its finish reason.
    pub choices: Vec<Option<bool>>,
    /// How many choices must finish, or 0 if that is not known.
    expected_choices: usize,

    /// The id of the stored response, in the Responses API.
    pub response_id: Option<String>,
    /// The `sequence_number` that the next event must have, in the Responses API.
    pub next_sequence_number: u64,
    /// An event has said why the message ended, in the Messages API.
    pub has_stop_reason: bool,
}

impl StreamState {
    pub fn new(expected_choices: usize, counts: StreamCounts) -> Self {
        Self { expected_choices, counts, ..Self::default() }
    }

    /// `value` is JSON, and holds no output if it is null or empty.
    pub fn note_output(&mut self, value: &[u8]) {
        self.outputs += u64::from(json::is_set(value));
        self.note_text(value);
    }

    /// Notes an event whose one purpose is to add `value`, which is JSON, to the output.
    pub fn note_delta<'e>(&mut self, value: &'e [u8]) -> EventMatch<'e> {
        self.outputs += 1;
        self.note_text(value);
        if value.starts_with(b"\"") { EventMatch::Text(value) } else { EventMatch::Noted }
    }

    #[inline]
    pub fn note_text(&mut self, value: &[u8]) {
        if let [b'"', text @ .., b'"'] = value {
            self.counts.text_bytes += text.len() as u64;
        }
    }

    pub fn note_choice(&mut self, index: usize, is_finished: bool) {
        self.choices.resize(self.choices.len().max(index + 1), None);
        // Some servers repeat a finished choice, with no reason, beside the usage.
        *self.choices[index].get_or_insert_default() |= is_finished;
    }

    pub fn finished_choices(&self) -> usize {
        self.choices.iter().filter(|&&choice| choice == Some(true)).count()
    }

    pub fn has_open_choice(&self) -> bool {
        self.choices.contains(&Some(false))
    }

    /// Whether some choices have finished and others have not, perhaps without ever appearing.
    /// vLLM leaves out a choice that it aborts before its first token.
    pub fn lacks_choices(&self) -> bool {
        (1..self.expected_choices).contains(&self.finished_choices())
    }

    /// Whether the stream's API says that more events must follow.
    pub fn expects_more(&self) -> bool {
        !self.is_closed
            && (self.needs_closing_event || self.has_open_choice() || self.lacks_choices())
    }
}
