//! What a stream has told its client so far, read from each event as it passes.

use std::borrow::Cow;
use std::ops::Range;

use plimsoll_protocol::skip::string_end;
use plimsoll_protocol::sse;
use plimsoll_routing::{Failure, Fault, Usage};

use super::engine_error::{self, Cause};
use super::{json, usage};

/// Each open stream keeps one event of up to this size.
const LONGEST_REMEMBERED: usize = 1024;
/// Choices beyond this are taken for one.
const MOST_CHOICES: usize = 1 << 16;

#[derive(Default)]
pub struct Transcript {
    /// The text so far, for as long as the stream could be continued from it.
    pub text: Option<Vec<u8>>,
    /// Every replica that wrote the text is known never to send part of a token.
    pub has_whole_tokens: bool,
    /// The first event that had choices. A continuation takes its id.
    pub first_chunk: Option<Box<[u8]>>,
    /// Grows whenever the model has produced something, which an event that only announces the
    /// stream, or ends it, has not.
    pub outputs: u64,
    pub usage: Option<Usage>,
    /// The cause of the error event that ended it.
    pub error: Option<Cause>,
    /// The id of a stored response, until it is taken.
    pub response_id: Option<String>,
    /// The protocol's last event has passed.
    pub closed: bool,
    /// How many choices must finish, where the engine is known to make as many as were asked for.
    pub expected_choices: usize,
    /// The last finish reason was `length`.
    pub reached_limit: bool,
    /// By index, whether each choice that has appeared has had its finish reason.
    finished: Vec<Option<bool>>,
    /// A `message_delta` has said why the message ended.
    has_stop_reason: bool,
    /// It speaks a protocol whose last event has a `type` of its own.
    typed: bool,
    last: LastEvent,
}

/// The last event that was read in full, if its only output was text. Most events differ from it in
/// that text alone, and everything else that they say has been noted.
#[derive(Default)]
struct LastEvent {
    bytes: Vec<u8>,
    /// Where its text lies, quotes included. Empty if there is no such event.
    text: Range<usize>,
}

impl LastEvent {
    fn other_text<'a>(&self, event: &'a [u8]) -> Option<&'a [u8]> {
        let (before, after) = (&self.bytes[..self.text.start], &self.bytes[self.text.end..]);
        let text = event.strip_prefix(before)?.strip_suffix(after)?;
        let is_string = text.starts_with(b"\"") && string_end(text, 1) == Ok(text.len());
        (is_string && !text.contains(&b'\n')).then_some(text)
    }
}

/// An event that is not an ordinary part of the answer. Nothing of it has been noted.
#[derive(Debug, PartialEq)]
pub enum Interruption {
    /// It would make half an answer look whole, or says that the engine has stopped.
    Break(Failure),
    Error(Cause),
}

impl Transcript {
    pub fn new(continuable: bool) -> Self {
        Self { text: continuable.then(Vec::new), has_whole_tokens: true, ..Self::default() }
    }

    /// How many choices have their finish reason.
    pub fn finished_choices(&self) -> usize {
        self.finished.iter().filter(|&&choice| choice == Some(true)).count()
    }

    /// Whether its own protocol says that more must follow.
    pub fn is_under_way(&self) -> bool {
        !self.closed && (self.typed || self.finished.contains(&Some(false)) || self.lacks_choices())
    }

    /// Whether it has had neither output nor an ending.
    pub fn is_empty(&self) -> bool {
        self.outputs == 0 && !self.closed && self.finished_choices() == 0
    }

    /// vLLM leaves out a choice that it aborts before its first token.
    fn lacks_choices(&self) -> bool {
        (1..self.expected_choices).contains(&self.finished_choices())
    }

    /// The error event has been relayed.
    pub fn close_with(&mut self, cause: Cause) {
        (self.error, self.closed) = (Some(cause), true);
    }

    pub fn note(&mut self, event: &[u8]) -> Result<(), Interruption> {
        if let Some(text) = self.last.other_text(event) {
            self.note_text(text);
            return Ok(());
        }
        let Some(data) = sse::data(event).filter(|_| !self.closed) else { return Ok(()) };
        let outputs = self.outputs;
        let text = self.note_data(&data)?;
        self.last.bytes.clear();
        self.last.text = 0..0;
        let is_plain = self.outputs == outputs + 1 && event.len() <= LONGEST_REMEMBERED;
        if let Some(text) = text.filter(|_| is_plain && matches!(data, Cow::Borrowed(_))) {
            let start = text.as_ptr().addr() - event.as_ptr().addr();
            self.last.bytes.extend_from_slice(event);
            self.last.text = start..start + text.len();
        }
        Ok(())
    }

    /// Returns the value of the last text in it.
    fn note_data<'a>(&mut self, data: &'a [u8]) -> Result<Option<&'a [u8]>, Interruption> {
        if data == sse::DONE_DATA {
            return self.note_done().map(|()| None);
        }
        let [mut choices, mut counts, mut error, mut kind] = [None; 4];
        let scanned = json::members(data, |key, value| match key {
            b"choices" => choices = Some(value),
            b"usage" => counts = Some(value),
            b"error" if json::is_set(value) => error = Some(value),
            b"type" => kind = Some(value),
            _ => {}
        });
        if let Some(error) = error {
            return Err(interruption(error));
        }
        if choices.is_some() && engine_error::is_aborted(data) {
            return Err(Interruption::Break(engine_error::stopped()));
        }
        let is_framing = kind.map(|kind| self.note_type(kind, data)).transpose()? == Some(true);
        let mut text = None;
        for choice in choices.into_iter().flat_map(json::elements) {
            self.first_chunk.get_or_insert_with(|| data.into());
            self.note_choice(choice, &mut text);
        }
        self.note_usage(counts);
        if !(is_framing || choices.is_some()) || scanned.is_err() {
            self.outputs += 1;
            self.text = None;
        }
        Ok(text.filter(|text| json::is_set(text)))
    }

    fn note_done(&mut self) -> Result<(), Interruption> {
        let (fault, detail) = if self.is_empty() {
            (Fault::Error, "it answered 200 with an empty stream")
        } else if self.finished.contains(&Some(false)) {
            (Fault::Invalid, "it ended a stream with no finish reason")
        } else if self.lacks_choices() {
            (Fault::Died, "its stream ended before every choice did")
        } else {
            self.closed = true;
            return Ok(());
        };
        Err(Interruption::Break(Failure::new(fault, detail)))
    }

    fn note_usage(&mut self, counts: Option<&[u8]>) {
        self.usage = counts.map_or(self.usage, |counts| usage::read(counts, self.usage));
    }

    fn note_choice<'a>(&mut self, choice: &'a [u8], text: &mut Option<&'a [u8]>) {
        let (mut index, mut finished) = (0, false);
        let _ = json::members(choice, |key, value| match key {
            b"index" if value != b"0" => {
                index = json::parse(value).unwrap_or(0).min(MOST_CHOICES);
                self.text = None;
            }
            b"finish_reason" if json::is_set(value) => {
                (finished, self.reached_limit) = (true, value == b"\"length\"");
            }
            b"text" => self.note_text(text.insert(value)),
            b"token_ids" if json::is_set(value) => {
                self.outputs += 1;
                self.text = None;
            }
            b"delta" => {
                let _ = json::members(value, |key, value| match key {
                    b"content" => self.note_text(text.insert(value)),
                    // A tool call, reasoning, a refusal or audio: none can be resumed from text.
                    _ if key != b"role" && json::is_set(value) => {
                        self.outputs += 1;
                        self.text = None;
                    }
                    _ => {}
                });
            }
            _ => {}
        });
        self.finished.resize(self.finished.len().max(index + 1), None);
        // Some servers repeat a finished choice, with no reason, beside the usage.
        *self.finished[index].get_or_insert_default() |= finished;
    }

    fn note_text(&mut self, value: &[u8]) {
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

    /// Follows the Responses and Messages protocols, and says whether the event only frames output.
    fn note_type(&mut self, kind: &[u8], data: &[u8]) -> Result<bool, Interruption> {
        let part = |key| json::member(data, key).unwrap_or_default();
        let aborted = || Err(Interruption::Break(engine_error::stopped()));
        match json::text(kind).as_deref().unwrap_or_default() {
            b"response.created" | b"response.in_progress" | b"response.queued" => {
                self.typed = true;
                self.response_id = json::member(part("response"), "id").and_then(json::parse);
            }
            b"response.completed" if engine_error::is_cancelled(part("response")) => {
                return aborted();
            }
            b"response.completed" | b"response.incomplete" => {
                self.closed = true;
                self.note_usage(json::member(part("response"), "usage"));
            }
            b"response.failed" => {
                return Err(interruption(json::member(part("response"), "error").unwrap_or(b"{}")));
            }
            b"message_start" => {
                self.typed = true;
                self.note_usage(json::member(part("message"), "usage"));
            }
            b"message_delta" => {
                self.has_stop_reason |= engine_error::has_stop_reason(part("delta"))
            }
            b"message_stop" if !self.has_stop_reason => return aborted(),
            b"message_stop" => self.closed = true,
            b"error" => return Err(interruption(data)),
            b"ping"
            | b"content_block_start"
            | b"content_block_stop"
            | b"response.output_item.added"
            | b"response.content_part.added" => {}
            _ => return Ok(false),
        }
        Ok(true)
    }
}

fn interruption(error: &[u8]) -> Interruption {
    match engine_error::cause(error) {
        Cause::Stopped => Interruption::Break(engine_error::stopped()),
        cause => Interruption::Error(cause),
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn after(events: &[&str]) -> Transcript {
        let mut transcript = Transcript::new(true);
        events.iter().for_each(|data| transcript.note(&sse::encode(data.as_bytes())).unwrap());
        transcript
    }

    const ROLE: &str = r#"{"choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}"#;

    #[test]
    fn an_announcement_is_not_output() {
        for event in [ROLE, r#"{"type":"response.created","response":{"id":"resp_1"}}"#] {
            let transcript = after(&[event]);
            assert!(transcript.outputs == 0 && transcript.is_under_way(), "{event}");
        }
    }

    #[test]
    fn text_is_kept_until_something_else_is_produced() {
        let text = r#"{"choices":[{"delta":{"content":"a\n\u00e9","tool_calls":[]}}]}"#;
        assert_eq!(after(&[ROLE, text, text]).text.unwrap(), "a\néa\né".as_bytes());
        for other in [r#""tool_calls":[{}]"#, r#""reasoning":"hm""#] {
            let event = format!(r#"{{"choices":[{{"delta":{{{other}}}}}]}}"#);
            assert_eq!(after(&[text, &event, text]).text, None);
        }
    }

    #[test]
    fn an_event_like_the_last_is_read_as_it_would_be_afresh() {
        let shapes = [
            r#"{"choices":[{"delta":{"content":@},"finish_reason":null}]}"#,
            r#"{"choices":[{"delta":{"content":@,"reasoning":"hm"}}]}"#,
            r#"{"choices":[{"text":@},{"index":1,"text":""}]}"#,
            r#"{"choices":[{"text":@,"finish_reason":"stop"}],"usage":{"prompt_tokens":3}}"#,
        ];
        let texts = [
            r#""a""#,
            r#""""#,
            "null",
            r#""\"\\""#,
            r#""a","tool_calls":"b""#,
            "\"a\nb\"",
            r#""a\""#,
        ];
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..2000 {
            let (mut quick, mut afresh) = (Transcript::new(true), Transcript::new(true));
            let usual = shapes.choose(&mut rng).unwrap();
            for _ in 0..5 {
                let shape =
                    if rng.random_bool(0.8) { usual } else { shapes.choose(&mut rng).unwrap() };
                let event =
                    sse::encode(shape.replace('@', texts.choose(&mut rng).unwrap()).as_bytes());
                afresh.last = LastEvent::default();
                let [quick, afresh] = [&mut quick, &mut afresh].map(|seen| {
                    seen.note(&event).unwrap();
                    (seen.text.clone(), seen.outputs, seen.finished.clone(), seen.usage)
                });
                assert_eq!(quick, afresh, "{event:?}");
            }
        }
    }

    #[test]
    fn a_stream_is_under_way_until_every_choice_has_finished() {
        let open = r#"{"choices":[{"index":0,"text":"a"},{"index":1,"text":"b"}]}"#;
        let first = r#"{"choices":[{"index":0,"finish_reason":"stop"}]}"#;
        let second = r#"{"choices":[{"index":1,"finish_reason":"length"}]}"#;
        assert!(after(&[open, first]).is_under_way());
        assert!(!after(&[open, first, second]).is_under_way());
        let repeated = r#"{"choices":[{"index":0,"finish_reason":null}],"usage":{}}"#;
        assert!(!after(&[open, first, second, repeated]).is_under_way());
    }
}
