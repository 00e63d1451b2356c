//! The format that chat and completions share: sampling options in the request, and a list of
//! `choices` in the response and in each event.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use plimsoll_protocol::json;
use plimsoll_protocol::{ApiError, sse};

use super::continuation::ContinuableDialect;
use super::interface::Dialect;
use super::request::{RawRequest, RequestSummary};
use super::response::{BodyRule, ResponseFields};
use super::stream::{EventFields, EventMatch, Interruption, StreamState, engine_stopped};

/// A higher choice index counts as this one, which bounds a stream's memory.
const MAX_CHOICE_INDEX: usize = 1 << 16;

/// Finds the finish reason of an aborted choice. Nearly every response lacks it, and is not parsed.
static ABORT: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"\"abort\""));

/// What differs between the APIs that have this format.
pub trait ChoicesApi: ContinuableDialect + 'static {
    /// How many prompts the request's input holds. Each gets its own choices.
    fn prompt_count(&self, input: &[u8]) -> usize;
}

pub struct ChoicesDialect<A>(pub A);

impl<A: ChoicesApi> Dialect for ChoicesDialect<A> {
    fn read_request(&self, request: &RawRequest) -> Result<RequestSummary, ApiError> {
        let (mut wants_usage, mut has_stateful_option) = (false, false);
        let mut summary = RequestSummary::read(request, |key, value| match key {
            b"stream_options" => {
                wants_usage =
                    json::member(value, "include_usage").and_then(json::parse) == Some(true);
            }
            _ => has_stateful_option |= is_stateful_option(key, value),
        })?;
        if summary.streamed {
            let [.., input] = summary.prompt_parts(request.body);
            summary.choices = summary.choices.saturating_mul(self.0.prompt_count(input));
        }
        summary.wants_usage = wants_usage;
        summary.is_continuable =
            summary.choices == 1 && !has_stateful_option && !summary.is_limit_unreadable;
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
            stream.first_chunk.get_or_insert_with(|| event.data.into());
            last_text = follow_choice(choice, stream).or(last_text);
        }
        Ok(last_text.filter(|text| json::is_set(text)).map_or(EventMatch::Noted, EventMatch::Text))
    }

    /// `[DONE]`, if every choice that the request asked for has had its finish reason.
    fn closing_event(&self, request: &RequestSummary, stream: &StreamState) -> Option<&[u8]> {
        (1..=stream.finished_choices()).contains(&request.choices).then_some(sse::DONE_EVENT)
    }

    fn continuation(&self) -> Option<&dyn ContinuableDialect> {
        Some(&self.0)
    }
}

/// Whether an option depends on state that the text sent so far does not carry.
fn is_stateful_option(key: &[u8], value: &[u8]) -> bool {
    let differs_from = |neutral: f64| json::is_set(value) && json::parse(value) != Some(neutral);
    match key {
        b"best_of" => differs_from(1.0),
        b"presence_penalty" | b"frequency_penalty" | b"top_logprobs" => differs_from(0.0),
        b"response_format" => {
            json::is_set(value) && json::member(value, "type") != Some(b"\"text\"")
        }
        b"tool_choice" | b"function_call" => !matches!(value, b"null" | b"\"auto\"" | b"\"none\""),
        // Without it, the model may have reasoned in tokens that the proxy never saw.
        b"include_reasoning" => json::parse(value) != Some(true),
        b"echo"
        | b"logprobs"
        | b"prompt_logprobs"
        | b"seed"
        | b"suffix"
        | b"use_beam_search"
        | b"structured_outputs"
        | b"structural_tag"
        | b"grammar"
        | b"json_schema"
        | b"regex"
        | b"ebnf"
        | b"bad_words"
        | b"truncate_prompt_tokens"
        | b"return_token_ids"
        | b"prompt_embeds"
        | b"logits_processors"
        | b"kv_transfer_params" => json::is_set(value),
        _ => key.starts_with(b"guided_") && json::is_set(value),
    }
}

/// Whether the engine gave up on a choice of this response or event.
pub fn is_aborted(data: &[u8]) -> bool {
    let aborted = |choice| json::member(choice, "finish_reason") == Some(ABORT.needle());
    ABORT.find(data).is_some()
        && json::member(data, "choices").into_iter().flat_map(json::elements).any(aborted)
}

/// Returns the JSON value of the choice's text: a completion's `text` or a chat's `delta.content`.
fn follow_choice<'e>(choice: &'e [u8], stream: &mut StreamState) -> Option<&'e [u8]> {
    let (mut index, mut is_finished, mut text) = (0, false, None);
    let _ = json::members(choice, |key, value| match key {
        b"index" if value != b"0" => {
            index = json::parse(value).unwrap_or(0).min(MAX_CHOICE_INDEX);
            stream.text = None;
        }
        b"finish_reason" if json::is_set(value) => {
            (is_finished, stream.reached_limit) = (true, value == b"\"length\"");
        }
        b"text" => stream.note_text(text.insert(value)),
        b"token_ids" if json::is_set(value) => stream.note_other_output(),
        b"delta" => {
            let _ = json::members(value, |key, value| match key {
                b"content" => stream.note_text(text.insert(value)),
                // This is a tool call, reasoning, a refusal or audio.
                _ if key != b"role" && json::is_set(value) => stream.note_other_output(),
                _ => {}
            });
        }
        _ => {}
    });
    stream.note_choice(index, is_finished);
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dialect::chat::CHAT;

    fn continuable(fields: &str) -> bool {
        let body = &format!("{{{fields}}}").into();
        let request = RawRequest { method: "POST", path: "", content_type: "", body };
        CHAT.read_request(&request).unwrap().is_continuable
    }

    #[test]
    fn options_at_their_neutral_values_allow_continuation() {
        assert!(continuable(
            r#""n":1,"seed":null,"logprobs":false,"presence_penalty":0.0,"tools":[{}],
               "tool_choice":"auto","response_format":{"type":"text"},"repetition_penalty":1.1"#
        ));
    }

    #[test]
    fn options_that_a_restart_would_break_forbid_it() {
        for field in [
            r#""n":2"#,
            r#""max_tokens":"1_000""#,
            r#""seed":0"#,
            r#""logprobs":0"#,
            r#""echo":true"#,
            r#""include_reasoning":false"#,
            r#""frequency_penalty":0.1"#,
            r#""response_format":{"type":"json_object"}"#,
            r#""tool_choice":"required""#,
            r#""guided_regex":"a+""#,
        ] {
            assert!(!continuable(field), "{field}");
        }
    }

    #[test]
    fn a_model_that_writes_the_same_words_has_not_aborted() {
        for text in ["abort", r#"\"finish_reason\":\"abort\""#] {
            let data = format!(r#"{{"choices":[{{"text":"{text}","finish_reason":"stop"}}]}}"#);
            assert!(!is_aborted(data.as_bytes()), "{text}");
        }
    }
}
