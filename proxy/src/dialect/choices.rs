//! The format that chat and completions share: sampling options in the request, and a list of
//! `choices` in the response and in each event.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use plimsoll_protocol::json;
use plimsoll_protocol::{ApiError, sse};

use super::interface::Dialect;
use super::request::{RawRequest, RequestSummary};
use super::response::{BodyRule, ResponseFields};
use super::stream::{EventFields, EventMatch, Interruption, StreamState, engine_stopped};
use super::usage::{STREAM_OPTIONS, asking_for_usage};

/// A higher choice index counts as this one, which bounds a stream's memory.
const MAX_CHOICE_INDEX: usize = 1 << 16;

/// Finds the finish reason of an aborted choice. Nearly every response lacks it, and is not parsed.
static ABORT: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"\"abort\""));

pub struct ChoicesDialect {
    /// How many prompts the request's input holds. Each gets its own choices.
    pub prompt_count: fn(&[u8]) -> usize,
}

impl Dialect for ChoicesDialect {
    fn read_request(&self, request: &RawRequest) -> Result<RequestSummary, ApiError> {
        let mut options: &[u8] = b"null";
        let mut summary = RequestSummary::read(request, |key, value| {
            if key == STREAM_OPTIONS.as_bytes() {
                options = &request.body[json::place(request.body, value)];
            }
        })?;
        summary.choices_per_prompt = summary.choices;
        if summary.streamed {
            let [.., input] = summary.prompt_parts(request.body);
            summary.choices = summary.choices.saturating_mul((self.prompt_count)(input));
            summary.wants_usage =
                json::member(options, "include_usage").and_then(json::parse) == Some(true);
            summary.options_with_usage = asking_for_usage(options);
        }
        Ok(summary)
    }

    fn body_rule(&self) -> BodyRule {
        BodyRule::Json
    }

    fn is_aborted(&self, response: &ResponseFields) -> bool {
        is_aborted(response.body)
    }

    fn follow_event<'e>(
        &self,
        event: &EventFields<'e>,
        stream: &mut StreamState,
    ) -> Result<EventMatch<'e>, Interruption> {
        let Some(choices) = event.choices else { return Ok(EventMatch::Foreign) };
        if is_aborted(event.data) {
            return Err(Interruption::Broken(engine_stopped()));
        }
        let mut last_text = None;
        for choice in json::elements(choices) {
            last_text = follow_choice(choice, stream).or(last_text);
        }
        Ok(last_text.map_or(EventMatch::Noted, EventMatch::Text))
    }

    /// `[DONE]`, if every choice that the request asked for has had its finish reason.
    fn closing_event(&self, request: &RequestSummary, stream: &StreamState) -> Option<&[u8]> {
        (1..=stream.finished_choices()).contains(&request.choices).then_some(sse::DONE_EVENT)
    }
}

/// Whether the engine gave up on a choice of this response or event.
pub fn is_aborted(data: &[u8]) -> bool {
    let aborted = |choice| json::member(choice, "finish_reason") == Some(ABORT.needle());
    ABORT.find(data).is_some()
        && json::member(data, "choices").into_iter().flat_map(json::elements).any(aborted)
}

/// Whether any of an event's `choices` has output, and whether any has a finish reason.
pub fn summarise_choices(choices: &[u8]) -> (bool, bool) {
    let mut stream = StreamState::default();
    for choice in json::elements(choices) {
        follow_choice(choice, &mut stream);
    }
    (stream.outputs > 0, stream.finished_choices() > 0)
}

/// Returns the JSON string that holds the choice's output, if one does: a completion's text, or a
/// chat's content, reasoning or refusal.
fn follow_choice<'e>(choice: &'e [u8], stream: &mut StreamState) -> Option<&'e [u8]> {
    let (mut index, mut is_finished, mut text) = (0, false, None);
    let mut note_output = |value: &'e [u8]| {
        stream.note_output(value);
        text = Some(value).filter(|value| matches!(value, [b'"', _, _, ..])).or(text);
    };
    let _ = json::members(choice, |key, value| match key {
        b"index" if value != b"0" => index = json::parse(value).unwrap_or(0).min(MAX_CHOICE_INDEX),
        b"finish_reason" if json::is_set(value) => is_finished = true,
        b"text" | b"token_ids" => note_output(value),
        b"delta" => {
            let _ = json::members(value, |key, value| match key {
                b"role" => {}
                b"tool_calls" => note_output(only_arguments(value).unwrap_or(value)),
                _ => note_output(value),
            });
        }
        _ => {}
    });
    stream.note_choice(index, is_finished);
    text
}

/// The piece of arguments in a list of `calls` that has one call, if that is not empty.
fn only_arguments(calls: &[u8]) -> Option<&[u8]> {
    let mut calls = json::elements(calls);
    let call = calls.next().filter(|_| calls.next().is_none())?;
    json::member(json::member(call, "function")?, "arguments").filter(|text| json::is_set(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_that_writes_the_same_words_has_not_aborted() {
        for text in ["abort", r#"\"finish_reason\":\"abort\""#] {
            let data = format!(r#"{{"choices":[{{"text":"{text}","finish_reason":"stop"}}]}}"#);
            assert!(!is_aborted(data.as_bytes()), "{text}");
        }
    }
}
