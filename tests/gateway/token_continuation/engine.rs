//! A mock of vLLM 0.32's token ids, with its detokenizer's lag and a reasoning parser.
//!
//! Its model writes a script, but only after the right prompt and the script's own earlier tokens.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::Mock;

/// Ids below this are single bytes. The script's tokens follow.
const FIRST_WORD: usize = 256;
const END: &[u8] = b"</s>";
const SPECIAL: [&[u8]; 2] = [END, b"<|note|>"];
const PROMPT: &str = "user: Hi\n";

#[derive(Clone, Default)]
pub struct Engine {
    pub script: &'static [&'static [u8]],
    /// Output is reasoning until `</think>`, and a tool call after `<tool_call>`.
    pub has_parser: bool,
    /// The parser starts with reasoning, whatever the prompt holds.
    pub parser_ignores_prompt: bool,
    /// As older versions, the chat route takes no ids in `kv_transfer_params`.
    pub ignores_ids: bool,
    pub system_prompt: &'static str,
    pub default_limit: Option<usize>,
    /// The `presence_penalty` of the model's generation config.
    pub default_penalty: f64,
    /// After how many events each of the next streams is cut. Those of one token never are.
    pub cuts: Arc<Mutex<VecDeque<usize>>>,
    /// What answers in this one's place once no cut is left.
    pub after_cut: Option<Box<Engine>>,
}

fn ids_in(list: &Value) -> Option<Vec<usize>> {
    serde_json::from_value(list.clone()).ok()
}

impl Engine {
    pub fn serve(&self, mock: &Mock) {
        let engine = self.clone();
        mock.on_post(move |request, mut reply| {
            let next = engine.after_cut.as_deref().filter(|_| engine.cuts.lock().unwrap().is_empty());
            let (engine, body) = (next.unwrap_or(&engine).clone(), request.json());
            async move {
                let limit = body["max_tokens"].as_u64().map(|it| it as usize);
                let limit = limit.or(engine.default_limit).unwrap_or(1000);
                let least = body["min_tokens"].as_u64().unwrap_or(0) as usize;
                let (status, answer) = match &*request.path {
                    "/tokenize" => (200, json!({"tokens": engine.tokenize(&body)})),
                    "/v1/responses" => (200, json!({"presence_penalty": engine.default_penalty})),
                    "/detokenize" => {
                        let text = engine.decode(&ids_in(&body["tokens"])?, false);
                        (200, json!({"prompt": text}))
                    }
                    _ if least > limit => {
                        let message = format!(
                            "min_tokens must be less than or equal to max_tokens={limit}, got {least}."
                        );
                        (400, json!({"error": {"message": message, "code": 400}}))
                    }
                    _ => {
                        let cut = (limit > 1).then(|| engine.cuts.lock().unwrap().pop_front());
                        reply.start_events().await;
                        for (sent, event) in engine.events(&body, least, limit).iter().enumerate() {
                            (cut != Some(Some(sent))).then_some(())?;
                            reply.event(event).await;
                        }
                        return reply.end_chunks().await;
                    }
                };
                reply.json(status, answer).await
            }
        });
    }

    fn tokenize(&self, body: &Value) -> Vec<usize> {
        let chat = format!("{}{PROMPT}", self.system_prompt);
        body["prompt"].as_str().unwrap_or(&chat).bytes().map(usize::from).collect()
    }

    fn bytes(&self, id: usize) -> Vec<u8> {
        id.checked_sub(FIRST_WORD).map_or(vec![id as u8], |at| self.script[at].to_vec())
    }

    fn decode(&self, ids: &[usize], skips_special: bool) -> String {
        let tokens = ids.iter().map(|&id| self.bytes(id));
        let shown = tokens.filter(|token| !skips_special || !SPECIAL.contains(&&token[..]));
        String::from_utf8_lossy(&shown.flatten().collect::<Vec<_>>()).into()
    }

    fn next_token(&self, context: &[usize]) -> usize {
        let prompt = self.tokenize(&Value::Null);
        let whole: Vec<_> =
            prompt.iter().copied().chain(FIRST_WORD..).take(context.len() + 1).collect();
        let is_right = context.len() >= prompt.len() && whole.starts_with(context);
        if is_right { whole[context.len()] } else { b'?'.into() }
    }

    /// Each token, the text that is let out with it, and any finish reason and stop reason.
    fn generate(&self, body: &Value, prompt: &[usize], least: usize, limit: usize) -> Vec<Output> {
        let stop = body["stop"].as_str();
        let keeps_stop = body["include_stop_str_in_output"] == true;
        let held = stop.filter(|_| !keeps_stop).map_or(0, |stop| stop.chars().count() - 1);
        let (mut ids, mut outputs, mut sent, mut checked) =
            (prompt.to_vec(), Vec::new(), 0, 0_usize);
        let mut decoded = String::new();
        loop {
            let forced = ids_in(&body["allowed_token_ids"]);
            let id = forced.map_or_else(|| self.next_token(&ids), |allowed| allowed[0]);
            ids.push(id);
            let count = ids.len() - prompt.len();
            let longer = self.decode(&ids[prompt.len()..], true);
            if !longer.ends_with(char::REPLACEMENT_CHARACTER) {
                decoded = longer;
            }
            let mut text = decoded.as_str();
            let from = checked.saturating_sub(stop.map_or(0, |stop| stop.len() - 1));
            checked = text.len();
            let found = stop.filter(|_| count > least).and_then(|stop| {
                let (at, _) = text.match_indices(stop).find(|&(at, _)| at >= from)?;
                Some(at + if keeps_stop { stop.len() } else { 0 })
            });
            let finish = match found {
                Some(end) => {
                    text = &text[..end];
                    Some(("stop", stop.into()))
                }
                None if self.bytes(id) == END => Some(("stop", Value::Null)),
                None => (count == limit).then_some(("length", Value::Null)),
            };
            let lag = text.chars().rev().take(if finish.is_some() { 0 } else { held });
            let end = sent.max(text.len() - lag.map(char::len_utf8).sum::<usize>());
            let is_finished = finish.is_some();
            outputs.push((id, text[std::mem::replace(&mut sent, end)..end].to_owned(), finish));
            if is_finished {
                return outputs;
            }
        }
    }

    fn events(&self, body: &Value, least: usize, limit: usize) -> Vec<String> {
        static STREAMS: AtomicUsize = AtomicUsize::new(0);
        let number = STREAMS.fetch_add(1, Ordering::Relaxed);
        let chunk =
            |choices| json!({"id": format!("s{number}"), "created": number, "choices": choices});
        let is_chat = body["messages"].is_array();
        let handed = &body["kv_transfer_params"]["prompt_token_ids"];
        let given = ids_in(if is_chat && !self.ignores_ids { handed } else { &body["prompt"] });
        let prompt = given.unwrap_or_else(|| self.tokenize(body));
        let returns_ids = body["return_token_ids"] == true;
        let shown = |ids: &[usize]| json!(returns_ids.then_some(ids));
        let has_logprobs = !body["logprobs"].is_null();
        let has_parser = self.has_parser && is_chat;
        let has_reasoned = self.decode(&prompt, false).contains("</think>");
        let is_reasoning = has_parser && (self.parser_ignores_prompt || !has_reasoned);
        let mut parser = Parser { is_reasoning, ..Parser::default() };

        let mut events = Vec::new();
        if is_chat {
            events
                .push(chunk(json!([{"index": 0, "delta": {"role": "assistant", "content": ""}}])));
            events[0]["prompt_token_ids"] = shown(&prompt);
        }
        let outputs = self.generate(body, &prompt, least, limit);
        let (mut offset, mut reasoning, mut counts) = (0, 0, true);
        for (at, (id, text, finish)) in outputs.iter().enumerate() {
            let token = self.decode(&[*id], false);
            // A parser that starts after the reasoning counts all of its output.
            counts &= token != "</think>";
            reasoning += usize::from(counts && token != "<think>");
            let mut choice = json!({"index": 0});
            if is_chat {
                let plain = || json!({"content": text});
                choice["delta"] =
                    if has_parser { parser.parse(text, finish.is_some()) } else { plain() };
                choice["logprobs"] =
                    json!(has_logprobs.then(|| json!({"content": [{"token": token}]})));
                if choice["delta"] == json!({}) && finish.is_none() && !has_logprobs && !returns_ids
                {
                    continue;
                }
            } else {
                choice["text"] = json!(text);
                let logprobs = json!({"text_offset": [offset], "tokens": [token]});
                choice["logprobs"] = json!(has_logprobs.then_some(logprobs));
                choice["prompt_token_ids"] = if at == 0 { shown(&prompt) } else { Value::Null };
                offset += token.chars().count();
            }
            choice["finish_reason"] = json!(finish.as_ref().map(|finish| finish.0));
            choice["stop_reason"] = json!(finish.as_ref().map(|finish| &finish.1));
            choice["token_ids"] = shown(&[*id]);
            events.push(chunk(json!([choice])));
        }
        if body["stream_options"]["include_usage"] == true {
            let mut last = chunk(json!([]));
            let (prompt, output) = (prompt.len(), outputs.len());
            last["usage"] = json!({"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output});
            if has_parser {
                last["usage"]["completion_tokens_details"] = json!({"reasoning_tokens": reasoning});
            }
            events.push(last);
        }
        events.iter().map(Value::to_string).chain(["[DONE]".into()]).collect()
    }
}

type Output = (usize, String, Option<(&'static str, Value)>);

#[derive(Default)]
struct Parser {
    is_reasoning: bool,
    is_in_call: bool,
    /// Text that may be the start of a marker.
    held: String,
}

impl Parser {
    fn parse(&mut self, text: &str, is_last: bool) -> Value {
        const MARKERS: [&str; 3] = ["<think>", "</think>", "<tool_call>"];
        let mut delta = json!({});
        for character in text.chars().map(Some).chain(is_last.then_some(None)) {
            self.held.extend(character);
            if MARKERS.contains(&&*self.held) {
                self.is_reasoning &= self.held != "</think>";
                self.is_in_call |= self.held == "<tool_call>";
                self.held.clear();
            }
            let is_open = MARKERS.iter().any(|marker| marker.starts_with(&self.held));
            if self.held.is_empty() || (is_open && character.is_some()) {
                continue;
            }
            let field = match (self.is_in_call, self.is_reasoning) {
                (true, _) => {
                    if delta["tool_calls"].is_null() {
                        delta["tool_calls"] = json!([{"index": 0}]);
                    }
                    &mut delta["tool_calls"][0]["function"]["arguments"]
                }
                (_, true) => &mut delta["reasoning"],
                _ => &mut delta["content"],
            };
            *field =
                (field.as_str().unwrap_or("").to_owned() + &std::mem::take(&mut self.held)).into();
        }
        delta
    }
}
