//! Follows a stream event by event, to know what its client has been told and whether it ended well.

use std::borrow::Cow;
use std::ops::Range;

use plimsoll_protocol::json::string_end;
use plimsoll_protocol::sse;
use plimsoll_routing::{Failure, Fault, TokenUsage};

use super::chat::CHAT;
use super::continuation::{Continuation, Declined};
use super::interface::Dialect;
use super::messages::MessagesDialect;
use super::request::RequestSummary;
use super::responses::ResponsesDialect;
use super::stream::{EventFields, EventMatch, Interruption, StreamState};
use crate::engine::{EngineProfile, ErrorCause};

/// One dialect for each format of event. An event that the route's own dialect does not recognise
/// is offered to these, because engines' own routes and custom ones stream in any of the formats.
const EVENT_FORMATS: [&dyn Dialect; 3] = [&CHAT, &ResponsesDialect, &MessagesDialect];

/// Each open stream keeps one event of up to this size.
const MAX_TEMPLATE_BYTES: usize = 1024;
const EMPTY_STREAM: &str = "it answered 200 with an empty stream";

/// One client's stream, over all the upstreams that write it.
pub struct StreamTracker {
    dialect: &'static dyn Dialect,
    state: StreamState,
    template: EventTemplate,
    /// The cause of the error event that ended the stream.
    error: Option<ErrorCause>,
}

/// The last event that was parsed, if its only output was text. Most events differ from it in that
/// text alone, and need no parsing, since everything else that they say has been noted.
#[derive(Default)]
struct EventTemplate {
    bytes: Vec<u8>,
    /// Where the text lies in `bytes`, quotes included. Empty if there is no template.
    text: Range<usize>,
}

impl EventTemplate {
    /// The text of `event`, if that is all in which it differs from the template.
    fn match_text<'a>(&self, event: &'a [u8]) -> Option<&'a [u8]> {
        let (before, after) = (&self.bytes[..self.text.start], &self.bytes[self.text.end..]);
        let text = event.strip_prefix(before)?.strip_suffix(after)?;
        let is_string = text.starts_with(b"\"") && string_end(text, 1) == Ok(text.len());
        (is_string && memchr::memchr2(b'\n', b'\r', text).is_none()).then_some(text)
    }
}

impl StreamTracker {
    /// `engine` writes the start of the stream. The text is kept only if `may_continue`.
    pub fn new(
        dialect: &'static dyn Dialect,
        request: &RequestSummary,
        engine: &EngineProfile,
        may_continue: bool,
    ) -> Self {
        let state = StreamState::new(
            may_continue && request.is_continuable,
            if engine.streams_every_choice { request.choices } else { 0 },
            engine.streams_whole_tokens,
        );
        Self { dialect, state, template: EventTemplate::default(), error: None }
    }

    /// Notes that `engine` writes the next part of the stream.
    pub fn continue_on(&mut self, engine: &EngineProfile) {
        self.state.has_whole_tokens &= engine.streams_whole_tokens;
    }

    /// Notes one whole event. After an `Err`, nothing of the event has been noted.
    pub fn follow(&mut self, event: &[u8]) -> Result<(), Interruption> {
        if let Some(text) = self.template.match_text(event) {
            self.state.note_text(text);
            return Ok(());
        }
        let Some(data) = sse::data(event).filter(|_| !self.state.is_closed) else { return Ok(()) };
        let outputs = self.state.outputs;
        let matched = self.follow_data(&data)?;
        self.template.bytes.clear();
        self.template.text = 0..0;
        if let (EventMatch::Text(text), Cow::Borrowed(_)) = (matched, &data)
            && self.state.outputs == outputs + 1
            && event.len() <= MAX_TEMPLATE_BYTES
        {
            let start = text.as_ptr().addr() - event.as_ptr().addr();
            self.template.bytes.extend_from_slice(event);
            self.template.text = start..start + text.len();
        }
        Ok(())
    }

    fn follow_data<'e>(&mut self, data: &'e [u8]) -> Result<EventMatch<'e>, Interruption> {
        if data == sse::DONE_DATA {
            return self.follow_done().map(|()| EventMatch::Noted);
        }
        let event = EventFields::read(data);
        if let Some(error) = event.error() {
            return Err(Interruption::of_error(error));
        }
        let mut matched = self.dialect.follow_event(&event, &mut self.state)?;
        for dialect in EVENT_FORMATS {
            if matches!(matched, EventMatch::Foreign) {
                matched = dialect.follow_event(&event, &mut self.state)?;
            }
        }
        self.state.note_usage(event.usage);
        if matches!(matched, EventMatch::Foreign) || !event.is_object {
            self.state.note_other_output();
        }
        Ok(matched)
    }

    fn follow_done(&mut self) -> Result<(), Interruption> {
        let (fault, detail) = if self.is_empty() {
            (Fault::Error, EMPTY_STREAM)
        } else if self.state.has_open_choice() {
            (Fault::Invalid, "it ended a stream with no finish reason")
        } else if self.state.lacks_choices() {
            (Fault::Disconnected, "its stream ended before every choice did")
        } else {
            self.state.is_closed = true;
            return Ok(());
        };
        Err(Interruption::Broken(Failure::new(fault, detail)))
    }

    /// Judges a stream whose body ended before a closing event. `partial` follows its last whole event.
    pub fn check_early_end(&self, partial: &[u8]) -> Result<(), Failure> {
        let partial = partial.trim_ascii();
        let is_cut_short = !partial.is_empty() && !partial.ends_with(sse::DONE_DATA);
        if self.state.expects_more() || (is_cut_short && self.state.finished_choices() > 0) {
            Err(Failure::new(Fault::Disconnected, "its stream ended before the answer did"))
        } else if self.is_empty() {
            Err(Failure::new(Fault::Error, EMPTY_STREAM))
        } else {
            Ok(())
        }
    }

    /// Notes that an error event has been relayed, which ends the stream.
    pub fn close_with_error(&mut self, cause: ErrorCause) {
        (self.error, self.state.is_closed) = (Some(cause), true);
    }

    pub fn error(&self) -> Option<ErrorCause> {
        self.error
    }

    /// Whether the stream's last event has passed.
    pub fn is_closed(&self) -> bool {
        self.state.is_closed
    }

    /// Whether the stream has had neither output nor an ending.
    pub fn is_empty(&self) -> bool {
        self.state.outputs == 0 && !self.state.is_closed && self.state.finished_choices() == 0
    }

    /// A count that grows with each event that holds output of the model.
    pub fn outputs(&self) -> u64 {
        self.state.outputs
    }

    pub fn usage(&self) -> Option<TokenUsage> {
        self.state.usage
    }

    /// The id that the stream gave to its stored response, once.
    pub fn take_response_id(&mut self) -> Option<String> {
        self.state.response_id.take()
    }

    /// Whether another upstream could still take over, for which the request's body is needed.
    pub fn is_continuable(&self) -> bool {
        self.state.text.is_some()
    }

    /// The event that ends the stream well, if the client already has all of its output.
    pub fn closing_event(&self, request: &RequestSummary) -> Option<&'static [u8]> {
        self.dialect.closing_event(request, &self.state)
    }

    /// Plans how another upstream is to finish the stream, after a break.
    pub fn plan_continuation(
        &self,
        request: &RequestSummary,
        body: &[u8],
    ) -> Result<Continuation, Declined> {
        let has_all_output = self.closing_event(request).is_some();
        Continuation::plan(self.dialect.continuation(), request, body, &self.state, has_all_output)
    }
}

#[cfg(test)]
mod tests;
