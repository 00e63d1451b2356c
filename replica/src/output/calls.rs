//! Finds tool calls in an answer, and passes their arguments on as they are written.
//!
//! It is a state machine over characters. Text that may belong to a call is held back, and is
//! released as text if it proves not to. serde reads each object at most twice, so time is linear.

use std::sync::Arc;

use plimsoll_protocol::json::Scanner;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::OutputPart;
use crate::text::{CALL_CLOSE, CALL_OPEN, CallFormat};

#[derive(Clone)]
pub struct CallParser {
    format: CallFormat,
    tools: Arc<[String]>,
    /// Whether several calls are allowed. If not, those after the first are read and dropped.
    parallel: bool,
    state: CallState,
    /// Text that may yet belong to a call: whitespace, a marker, the start of an object.
    held: String,
    /// How many bytes of `held` are the whitespace before a marker.
    whitespace: usize,
    json: Scanner,
    calls: usize,
    /// No text has been released since the latest call.
    after_call: bool,
    /// The marker was followed by a list of calls, as SmolLM2 writes them.
    in_list: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum CallState {
    /// Where a call may start.
    Between,
    /// After Hermes's opening marker.
    Opened,
    /// In an object that began at `held[start]`. It is tried as a call when its first inner object
    /// opens, and again when it closes.
    Head {
        start: usize,
        tried: bool,
    },
    Arguments,
    /// Where the call's object should close or go on, right after its arguments.
    AfterArguments,
    /// In the rest of a call's object, which is dropped.
    Tail,
    /// No call can follow.
    Text,
}

#[derive(Deserialize)]
struct CallObject<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

impl CallParser {
    pub fn new(format: CallFormat, tools: Arc<[String]>, parallel: bool) -> Self {
        Self {
            format,
            tools,
            parallel,
            state: CallState::Between,
            held: String::new(),
            whitespace: 0,
            json: Scanner::default(),
            calls: 0,
            after_call: false,
            in_list: false,
        }
    }

    pub fn has_calls(&self) -> bool {
        self.calls > 0
    }

    /// Appends to `out` what `text` makes certain. With `last`, nothing is held back.
    pub fn push(&mut self, text: &str, last: bool, out: &mut Vec<OutputPart>) {
        for character in text.chars() {
            self.step(character, out);
        }
        // Whitespace or a cut-off marker after the last call is not worth a text of its own.
        if last && !(self.after_call && self.state == CallState::Between) {
            self.release(out);
        }
    }

    fn step(&mut self, character: char, out: &mut Vec<OutputPart>) {
        match self.state {
            CallState::Text => emit_text(character.encode_utf8(&mut [0; 4]), out),
            CallState::Between if self.format == CallFormat::Hermes => {
                self.seek_marker(character, out);
            }
            CallState::Between | CallState::Opened => self.seek_object(character, out),
            CallState::Head { start, tried } => {
                self.held.push(character);
                let opens_object = self.json.push(character).is_some() && character == '{';
                if self.json.depth() == 0 {
                    self.close_object(start, out);
                } else if opens_object && !tried {
                    self.state = CallState::Head { start, tried: true };
                    self.open_arguments(start, out);
                }
            }
            CallState::Arguments => {
                self.json.push(character);
                self.emit_arguments(character.encode_utf8(&mut [0; 4]), out);
                if self.json.depth() == 1 {
                    self.state = CallState::AfterArguments;
                }
            }
            CallState::AfterArguments if character.is_whitespace() => {}
            CallState::AfterArguments => {
                // A marker or separator here means that the model left out the closing brace.
                // Waiting for that brace would drop the rest of the answer.
                if matches!(character, '<' | ';') {
                    (self.state, self.json) = (CallState::Between, Scanner::default());
                } else {
                    self.state = CallState::Tail;
                }
                self.step(character, out);
            }
            CallState::Tail => {
                self.json.push(character);
                if self.json.depth() == 0 {
                    self.state = CallState::Between;
                }
            }
        }
    }

    fn seek_marker(&mut self, character: char, out: &mut Vec<OutputPart>) {
        if self.held.len() == self.whitespace && character.is_whitespace() {
            self.held.push(character);
            self.whitespace = self.held.len();
            return;
        }
        self.held.push(character);
        let marker = &self.held[self.whitespace..];
        if marker == CALL_OPEN || self.in_list && marker == "," {
            (self.state, self.in_list) = (CallState::Opened, marker == ",");
        } else if self.after_call && marker == CALL_CLOSE || self.in_list && marker == "]" {
            self.in_list = false;
            self.discard();
        } else if !(CALL_OPEN.starts_with(marker)
            || self.after_call && CALL_CLOSE.starts_with(marker))
        {
            // The character that ruled out one marker may begin the next.
            let retry = marker.len() > character.len_utf8();
            if retry {
                self.held.pop();
            }
            self.release(out);
            if retry {
                self.seek_marker(character, out);
            }
        }
    }

    fn seek_object(&mut self, character: char, out: &mut Vec<OutputPart>) {
        if character == '{' {
            self.state = CallState::Head { start: self.held.len(), tried: false };
            self.held.push(character);
            self.json.push(character);
        } else if character.is_whitespace() || self.after_call && character == ';' {
            self.held.push(character);
        } else if character == '[' && self.state == CallState::Opened && !self.in_list {
            self.held.push(character);
            self.in_list = true;
        } else {
            // The character that rules out this call may begin the next one's marker.
            self.reject(out);
            self.step(character, out);
        }
    }

    /// If the name came first, as it usually does, starts the call so that its arguments can stream.
    fn open_arguments(&mut self, start: usize, out: &mut Vec<OutputPart>) {
        let completed = [&self.held[start..], "}}"].concat();
        if let Some(CallObject { name, arguments: Some(arguments) }) = self.parse(&completed)
            && arguments.get() == "{}"
        {
            self.start_call(name, "{", out);
            self.state = CallState::Arguments;
        }
    }

    fn close_object(&mut self, start: usize, out: &mut Vec<OutputPart>) {
        let object = self.held[start..].to_owned();
        let Some(call) = self.parse(&object) else { return self.reject(out) };
        let arguments = call.arguments.map_or("{}", RawValue::get);
        // Some models write the arguments as a string of JSON.
        let unquoted = serde_json::from_str::<String>(arguments).ok();
        self.start_call(call.name, unquoted.as_deref().unwrap_or(arguments), out);
        self.state = CallState::Between;
    }

    /// Llama's format has no marker, so only a tool's name tells a call from an answer in JSON.
    fn parse<'a>(&self, object: &'a str) -> Option<CallObject<'a>> {
        let call: CallObject = serde_json::from_str(object).ok()?;
        (self.format == CallFormat::Hermes || self.tools.contains(&call.name)).then_some(call)
    }

    fn start_call(&mut self, name: String, arguments: &str, out: &mut Vec<OutputPart>) {
        self.discard();
        self.after_call = true;
        self.calls += 1;
        out.extend(self.shown_call().map(|index| OutputPart::CallStart { index, name }));
        self.emit_arguments(arguments, out);
    }

    /// The index of the latest call, unless that call is dropped.
    fn shown_call(&self) -> Option<usize> {
        (self.parallel || self.calls == 1).then(|| self.calls - 1)
    }

    fn emit_arguments(&self, more: &str, out: &mut Vec<OutputPart>) {
        let Some(index) = self.shown_call() else { return };
        match out.last_mut() {
            Some(OutputPart::CallArguments { json, .. }) => json.push_str(more),
            _ => out.push(OutputPart::CallArguments { index, json: more.to_owned() }),
        }
    }

    /// What is held is not a call. In Llama's format, nothing after it is one either.
    fn reject(&mut self, out: &mut Vec<OutputPart>) {
        self.release(out);
        self.state = match self.format {
            CallFormat::Hermes => CallState::Between,
            CallFormat::Llama => CallState::Text,
        };
    }

    fn release(&mut self, out: &mut Vec<OutputPart>) {
        emit_text(&self.held, out);
        self.discard();
        (self.after_call, self.in_list) = (false, false);
    }

    fn discard(&mut self) {
        self.held.clear();
        self.whitespace = 0;
    }
}

fn emit_text(more: &str, out: &mut Vec<OutputPart>) {
    match out.last_mut() {
        Some(OutputPart::Text(text)) => text.push_str(more),
        _ if more.is_empty() => {}
        _ => out.push(OutputPart::Text(more.to_owned())),
    }
}
