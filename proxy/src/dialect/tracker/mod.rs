//! Follows a stream event by event, to know what its client has been told and whether it ended well.

mod template;

use std::borrow::Cow;

use bytes::Bytes;
use plimsoll_protocol::{ApiError, sse};
use plimsoll_routing::{Failure, Fault, TokenUsage};

use super::EVENT_FORMATS;
use super::interface::Dialect;
use super::request::RequestSummary;
use super::stream::{EventFields, EventMatch, Interruption, StreamState};
use super::usage::StreamCounts;
use crate::engine::{EngineProfile, ErrorCause};
use template::EventTemplate;

const EMPTY_STREAM: &str = "it answered 200 with an empty stream";

/// One client's stream, over all the upstreams that write it.
pub struct StreamTracker {
    dialect: &'static dyn Dialect,
    state: StreamState,
    template: EventTemplate,
    /// The cause of the error event that ended the stream.
    error: Option<ErrorCause>,
}

impl StreamTracker {
    /// `engine` writes the start of the stream.
    pub fn new(
        dialect: &'static dyn Dialect,
        request: &RequestSummary,
        engine: &EngineProfile,
    ) -> Self {
        let expected_choices = if engine.streams_every_choice { request.choices } else { 0 };
        let state =
            StreamState::new(expected_choices, StreamCounts::new(request.choices_per_prompt));
        Self { dialect, state, template: EventTemplate::default(), error: None }
    }

    /// Notes one whole event. After an `Err`, nothing of the event has been noted. If the event is
    /// the last one but for its text and its sequence number, gives that text as a JSON string.
    pub fn follow<'e>(&mut self, event: &'e [u8]) -> Result<Option<&'e [u8]>, Interruption> {
        if let Some(text) = self.template.match_text(event) {
            self.state.outputs += 1;
            self.state.next_sequence_number += 1;
            self.state.note_text(text);
            return Ok(Some(text));
        }
        self.template.clear();
        let Some(data) = sse::data(event).filter(|_| !self.state.is_closed) else {
            return Ok(None);
        };
        let outputs = self.state.outputs;
        if let (EventMatch::Text(text), Cow::Borrowed(data)) = (self.follow_data(&data)?, &data)
            && self.state.outputs == outputs + 1
        {
            self.template.set(event, data, text);
        }
        Ok(None)
    }

    fn follow_data<'e>(&mut self, data: &'e [u8]) -> Result<EventMatch<'e>, Interruption> {
        if data == sse::DONE_DATA {
            return self.follow_done().map(|()| EventMatch::Noted);
        }
        let event = EventFields::read(data);
        if let Some(error) = event.error() {
            return Err(Interruption::of_error(error));
        }
        let timings = event.counts.timings.map(|timings| (timings, self.state.finished_choices()));
        let mut matched = self.dialect.follow_event(&event, &mut self.state)?;
        for dialect in EVENT_FORMATS {
            if matches!(matched, EventMatch::Foreign) {
                matched = dialect.follow_event(&event, &mut self.state)?;
            }
        }
        self.state.counts.note_usage(event.counts.usage);
        // With `timings_per_token` every event has timings, and only a choice's last must count.
        if let Some((timings, finished_before)) = timings
            && (self.state.finished_choices() > finished_before
                || event.choices == Some(b"[]")
                || event.field("stop") == b"true")
        {
            self.state.counts.note_timings(timings);
        }
        if matches!(matched, EventMatch::Foreign) || !event.is_object {
            self.state.outputs += 1;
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

    pub fn has_finished_choice(&self) -> bool {
        self.state.choices.contains(&Some(true))
    }

    /// Whether the stream's API says that more events must follow.
    pub fn expects_more(&self) -> bool {
        self.state.expects_more()
    }

    /// The counts that the stream has reported so far.
    pub fn usage(&self) -> Option<TokenUsage> {
        self.state.counts.reported()
    }

    /// The reported counts, if they cover all of a response that has ended well.
    pub fn final_usage(&self) -> Option<TokenUsage> {
        self.usage().filter(|_| self.error.is_none() && !self.expects_more())
    }

    pub fn estimated_usage(&self) -> TokenUsage {
        self.state.counts.estimate()
    }

    /// The id that the stream gave to its stored response.
    pub fn response_id(&self) -> Option<&str> {
        self.state.response_id.as_deref()
    }

    /// The event that ends the stream well, if the client already has all of its output.
    pub fn closing_event(&self, request: &RequestSummary) -> Option<&'static [u8]> {
        self.dialect.closing_event(request, &self.state)
    }

    /// `error` as the next event of this stream.
    pub fn error_event(&self, error: &ApiError) -> Bytes {
        self.dialect.error_event(error, &self.state)
    }

    /// Whether the client has all that it asked for, but for the closing event.
    pub fn lacks_nothing(&self, request: &RequestSummary) -> bool {
        self.closing_event(request).is_some() && (!request.wants_usage || self.usage().is_some())
    }
}

#[cfg(test)]
mod tests;
