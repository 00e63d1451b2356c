//! Writes an answer as engines stream it. The shapes were captured from vLLM 0.32 and llama-server,
//! or read in their source, less fields that repeat the request.
//!
//! Each id ends in `-` and the number of the attempt that chose it.

use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use crate::engine_samples::typed_events;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// With two choices, as are `Completions`.
    Chat,
    Completions,
    Messages,
    Responses,
    /// Has no indexes or sequence numbers, and closes every item at the end.
    LlamaResponses,
}

pub const FORMATS: [Format; 5] = [
    Format::Chat,
    Format::Completions,
    Format::Messages,
    Format::Responses,
    Format::LlamaResponses,
];

#[derive(Clone, Copy, PartialEq)]
pub enum Section {
    Reasoning,
    Text,
    /// The arguments of a call to this function.
    Call(&'static str),
}

pub type Token = (Section, &'static str);

pub const ANSWER: [Token; 10] = [
    (Section::Reasoning, "Let"),
    (Section::Reasoning, " me\n"),
    (Section::Text, "Voilà"),
    (Section::Text, " \"it\""),
    (Section::Text, " \"it\""),
    (Section::Call("find"), "{\"id\""),
    (Section::Call("find"), ": 1"),
    (Section::Call("find"), "}"),
    (Section::Call("stop"), "{"),
    (Section::Call("stop"), "}"),
];

impl Format {
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Messages => "/v1/messages",
            Self::Responses | Self::LlamaResponses => "/v1/responses",
        }
    }

    /// With `random`, tokens are merged and choices take turns as they do under load.
    pub fn write(self, answer: &[Token], attempt: u32, random: Option<&mut StdRng>) -> Vec<String> {
        let mut writer = StreamWriter { format: self, attempt, random, events: Vec::new() };
        match self {
            Self::Chat | Self::Completions => writer.choices(answer),
            Self::Messages => writer.message(answer),
            Self::Responses | Self::LlamaResponses => writer.response(answer),
        }
        writer.events
    }
}

struct StreamWriter<'r> {
    format: Format,
    attempt: u32,
    random: Option<&'r mut StdRng>,
    events: Vec<String>,
}

fn text(tokens: &[Token]) -> String {
    tokens.iter().map(|token| token.1).collect()
}

fn sections(tokens: &[Token]) -> impl Iterator<Item = &[Token]> {
    tokens.chunk_by(|a, b| a.0 == b.0)
}

impl StreamWriter<'_> {
    fn id(&self, name: impl std::fmt::Display) -> String {
        format!("{name}-{}", self.attempt)
    }

    /// The tokens of the next event.
    fn take<'t>(&mut self, rest: &mut &'t [Token]) -> Option<&'t [Token]> {
        let count = self.random.as_mut().map_or(1, |random| random.random_range(1..5));
        rest.split_off(..count.min(rest.len())).filter(|tokens| !tokens.is_empty())
    }

    fn logprobs(&self, tokens: &[Token]) -> Vec<Value> {
        let logprob = -0.5 - f64::from(self.attempt) * 1e-7;
        let entry =
            |token: &Token| json!({"token": token.1, "logprob": logprob, "top_logprobs": []});
        tokens.iter().map(entry).collect()
    }

    fn push(&mut self, mut event: Value) {
        let fields = event.as_object_mut().unwrap();
        match self.format {
            Format::Chat | Format::Completions => {
                fields.shift_insert(0, "id".into(), self.id("chatcmpl").into());
                fields.shift_insert(1, "created".into(), self.attempt.into());
            }
            Format::Responses => event["sequence_number"] = self.events.len().into(),
            Format::LlamaResponses => {
                fields.retain(|name, _| !name.ends_with("_index") && name != "logprobs");
            }
            Format::Messages => {}
        }
        self.events.push(typed_events(&[&event.to_string()]));
    }

    fn choices(&mut self, answer: &[Token]) {
        for index in (0..2).filter(|_| self.format == Format::Chat).collect::<Vec<_>>() {
            let delta = json!({"role": "assistant", "content": ""});
            self.push(
                json!({"choices": [{"index": index, "delta": delta, "finish_reason": null}]}),
            );
        }
        let (mut rests, mut index) = ([answer, answer], 1);
        while rests.iter().any(|rest| !rest.is_empty()) {
            index = self.random.as_mut().map_or(1 - index, |random| random.random_range(0..2));
            let before = &answer[..answer.len() - rests[index].len()];
            let Some(tokens) = self.take(&mut rests[index]) else { continue };
            let logprobs = self.logprobs(tokens);
            let mut choice = if self.format == Format::Chat {
                json!({"index": index, "delta": self.delta(index, before, tokens), "logprobs": {"content": logprobs}})
            } else {
                let column = |name| logprobs.iter().map(|entry| &entry[name]).collect::<Vec<_>>();
                let logprobs =
                    json!({"token_logprobs": column("logprob"), "tokens": column("token")});
                json!({"index": index, "text": text(tokens), "logprobs": logprobs})
            };
            choice["finish_reason"] = rests[index].is_empty().then_some("stop").into();
            self.push(json!({"choices": [choice]}));
        }
        let usage = json!({"prompt_tokens": 3, "completion_tokens": 2 * answer.len()});
        self.push(json!({"choices": [], "usage": usage}));
        self.events.push("data: [DONE]\n\n".into());
    }

    fn delta(&self, choice: usize, before: &[Token], tokens: &[Token]) -> Value {
        let (mut delta, mut calls) = (json!({}), Vec::new());
        for section in sections(tokens) {
            match section[0].0 {
                Section::Reasoning => delta["reasoning"] = text(section).into(),
                Section::Text => delta["content"] = text(section).into(),
                Section::Call(name) => {
                    let (index, arguments) = (usize::from(name == "stop"), text(section));
                    calls.push(if before.iter().any(|token| token.0 == section[0].0) {
                        json!({"index": index, "function": {"arguments": arguments}})
                    } else {
                        let function = json!({"name": name, "arguments": arguments});
                        json!({"id": self.id(format!("{name}{choice}")), "type": "function", "index": index, "function": function})
                    });
                    delta["tool_calls"] = json!(calls);
                }
            }
        }
        delta
    }

    fn message(&mut self, answer: &[Token]) {
        let usage = |output: usize| json!({"input_tokens": 3, "output_tokens": output});
        let message =
            json!({"id": self.id("chatcmpl"), "type": "message", "content": [], "usage": usage(0)});
        self.push(json!({"type": "message_start", "message": message}));
        for (index, mut section) in sections(answer).enumerate() {
            let (block, kind, field) = match section[0].0 {
                Section::Reasoning => {
                    (json!({"type": "thinking", "thinking": ""}), "thinking_delta", "thinking")
                }
                Section::Text => (json!({"type": "text", "text": ""}), "text_delta", "text"),
                Section::Call(name) => {
                    let block =
                        json!({"type": "tool_use", "id": self.id(name), "name": name, "input": {}});
                    (block, "input_json_delta", "partial_json")
                }
            };
            self.push(
                json!({"type": "content_block_start", "content_block": block, "index": index}),
            );
            let event =
                |delta| json!({"type": "content_block_delta", "delta": delta, "index": index});
            while let Some(tokens) = self.take(&mut section) {
                self.push(event(json!({"type": kind, field: text(tokens)})));
            }
            if field == "thinking" {
                self.push(event(
                    json!({"type": "signature_delta", "signature": self.id("signature")}),
                ));
            }
            self.push(json!({"type": "content_block_stop", "index": index}));
        }
        let delta = json!({"stop_reason": "tool_use", "stop_sequence": null});
        self.push(json!({"type": "message_delta", "delta": delta, "usage": usage(answer.len())}));
        self.push(json!({"type": "message_stop"}));
    }

    fn response(&mut self, answer: &[Token]) {
        let mut response = json!({"id": self.id("resp"), "created_at": self.attempt, "output": [], "status": "in_progress"});
        for kind in ["response.created", "response.in_progress"] {
            self.push(json!({"response": response, "type": kind}));
        }
        let (mut output, mut closing) = (Vec::new(), Vec::new());
        for (index, section) in sections(answer).enumerate() {
            let id = self.id(format!("item{index}"));
            let (mut item, kind, field) = match section[0].0 {
                Section::Reasoning => {
                    (json!({"id": id, "type": "reasoning"}), "reasoning_text", "text")
                }
                Section::Text => (json!({"id": id, "type": "message"}), "output_text", "text"),
                Section::Call(name) => {
                    let item = json!({"id": id, "call_id": self.id(name), "name": name, "type": "function_call"});
                    (item, "function_call_arguments", "arguments")
                }
            };
            let event = |step: &str, field: &str, tokens: &[Token]| json!({field: text(tokens), "item_id": id, "output_index": index, "type": format!("response.{kind}.{step}")});
            self.push(
                json!({"item": item, "output_index": index, "type": "response.output_item.added"}),
            );
            let mut rest = section;
            while let Some(tokens) = self.take(&mut rest) {
                let mut delta = event("delta", "delta", tokens);
                if kind == "output_text" {
                    delta["logprobs"] = self.logprobs(tokens).into();
                }
                self.push(delta);
            }
            match field {
                "text" => {
                    item["content"] = json!([{"text": text(section), "type": kind, "logprobs": self.logprobs(section)}])
                }
                _ => item[field] = text(section).into(),
            }
            closing.push(event("done", field, section));
            closing.push(
                json!({"item": item, "output_index": index, "type": "response.output_item.done"}),
            );
            if self.format == Format::Responses {
                closing.drain(..).for_each(|event| self.push(event));
            }
            output.push(item);
        }
        closing.into_iter().for_each(|event| self.push(event));
        (response["output"], response["status"]) = (output.into(), "completed".into());
        response["usage"] = json!({"input_tokens": 3, "output_tokens": answer.len()});
        self.push(json!({"response": response, "type": "response.completed"}));
    }
}
