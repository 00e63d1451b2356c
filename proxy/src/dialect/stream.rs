//! What is known of a stream so far, and the view of an event from which a dialect adds to that.

use std::borrow::Cow;

use plimsoll_protocol::json;
use plimsoll_routing::{Failure, Fault, TokenUsage};

use super::usage;
use crate::engine::{self, ErrorCause};

/// The top level of an event's data, read in one pass.
#[derive(Default)]
pub struct EventFields<'e> {
    pub data: &'e [u8],
    /// The event's `type`. Empty if it has none.
    pub kind: Cow<'e, [u8]>,
    pub choices: Option<&'e [u8]>,
    pub usage: Option<&'e [u8]>,
    pub is_object: bool,
    error: Option<&'e [u8]>,
}

impl<'e> EventFields<'e> {
    pub fn read(data: &'e [u8]) -> Self {
        let mut event = Self { data, ..Self::default() };
        let scanned = json::members(data, |key, value| match key {
            b"choices" => event.choices = Some(value),
            b"usage" => event.usage = Some(value),
            b"error" if json::is_set(value) => event.error = Some(value),
            b"type" => event.kind = json::text(value).unwrap_or_default(),
            _ => {}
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
    /// Noted, and this JSON string in it is the model's text.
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
    pub(super) fn of_error(error: &[u8]) -> Self {
        match engine::error_cause(error) {
            ErrorCause::EngineStopped => Self::Broken(engine_stopped()),
            cause => Self::Error(cause),
        }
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
    pub usage: Option<TokenUsage>,
    /// The stream has opened in an API that requires a closing event.
    pub needs_closing_event: bool,
    pub is_closed: bool,

    /// The text so far, for as long as it is all that the model has produced.
    pub text: Option<Vec<u8>>,
    /// Every upstream that wrote `text` is known never to send part of a token.
    pub has_whole_tokens: bool,
    /// The first event that had choices. A continuation copies its id.
    pub first_chunk: Option<Box<[u8]>>,
    /// By index, whether each choice that has appeared has had its finish reason.
    pub choices: Vec<Option<bool>>,
    /// How many choices must finish, or 0 if that is not known.
    expected_choices: usize,
    /// The last finish reason was `length`.
    pub reached_limit: bool,

    /// The id of the stored response, in the Responses API.
    pub response_id: Option<String>,
    /// An event has said why the message ended, in the Messages API.
    pub has_stop_reason: bool,
}

impl StreamState {
    pub fn new(keeps_text: bool, expected_choices: usize, has_whole_tokens: bool) -> Self {
        Self {
            text: keeps_text.then(Vec::new),
            expected_choices,
            has_whole_tokens,
            ..Self::default()
        }
    }

    /// `value` is JSON, and holds no output if it is null or empty.
    pub fn note_text(&mut self, value: &[u8]) {
        if !json::is_set(value) {
            return;
        }
        self.outputs += 1;
        let Some(text) = &mut self.text else { return };
        match json::text(value) {
            Some(piece) => text.extend_from_slice(&piece),
            None => self.text = None,
        }
    }

    /// Notes output that is not plain text, after which the stream cannot be continued.
    pub fn note_other_output(&mut self) {
        self.outputs += 1;
        self.text = None;
    }

    pub fn note_usage(&mut self, counts: Option<&[u8]>) {
        self.usage = counts.map_or(self.usage, |counts| usage::read(counts, self.usage));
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
