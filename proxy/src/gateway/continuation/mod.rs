//! Turns a broken stream into a request for the rest of it.
//!
//! The text already sent moves into the prompt, but for an overlap that the next replica writes
//! again and [`Splice`] removes. The caller must show that the new prompt is the old one plus that
//! text, for which this gives the bodies for `/tokenize`.

mod cut;
mod splice;

use std::collections::BTreeMap;

use plimsoll_protocol::Route;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::json::parse;
use super::transcript::Transcript;
use crate::fleet::Engine;
pub use splice::{Diverged, Splice};

/// What a completion gets when it names no limit.
const DEFAULT_COMPLETION_TOKENS: u64 = 16;

pub struct Continuation {
    pub request: Fields,
    /// All that the client has been sent.
    pub text: String,
    first_chunk: Value,
    sends_whole_tokens: bool,
}

/// A chat or completion request. Values keep their bytes.
#[derive(Clone)]
pub struct Fields {
    values: BTreeMap<String, Box<RawValue>>,
    route: Route,
}

impl Continuation {
    /// `None` unless the text sent is all that the replica had produced.
    pub fn plan(route: Route, body: &[u8], transcript: &Transcript) -> Option<Self> {
        Some(Self {
            request: Fields { values: parse(body)?, route },
            text: String::from_utf8(transcript.text.clone()?).ok()?,
            first_chunk: transcript.first_chunk.as_deref().and_then(parse).unwrap_or_default(),
            sends_whole_tokens: transcript.has_whole_tokens,
        })
    }

    /// The lengths of the text that could move into the prompt, best first.
    pub fn cuts(&self) -> Vec<usize> {
        let request = &self.request;
        let stops = request.get("stop").map(|stop| vec![stop]).or(request.get("stop"));
        cut::candidates(&self.text, &stops.unwrap_or_default(), self.sends_whole_tokens)
    }

    /// `carried` is the number of tokens that the text before `cut` adds to the prompt.
    pub fn splice(&self, cut: usize, carried: u64) -> Splice {
        Splice::new(self.first_chunk.clone(), self.text[cut..].to_owned(), carried)
    }

    /// The event that ends the answer at its limit.
    pub fn length_chunk(&self) -> Value {
        let (key, nothing) =
            if self.request.is_chat() { ("delta", json!({})) } else { ("text", json!("")) };
        self.chunk(json!([{"index": 0, key: nothing, "finish_reason": "length"}]))
    }

    pub fn usage_chunk(&self, prompt: u64, completion: u64) -> Value {
        let mut chunk = self.chunk(json!([]));
        chunk["usage"] = json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        });
        chunk
    }

    fn chunk(&self, choices: Value) -> Value {
        let mut chunk = json!({"choices": choices});
        splice::copy_identity(&self.first_chunk, &mut chunk);
        chunk
    }
}

impl Fields {
    pub fn is_chat(&self) -> bool {
        self.route == Route::Chat
    }

    pub fn body(&self) -> Vec<u8> {
        serde_json::to_vec(&self.values).expect("keys are strings")
    }

    /// The most tokens that the answer may have.
    pub fn limit(&self) -> Option<u64> {
        let newer = self.get("max_completion_tokens").filter(|_| self.is_chat());
        newer.or(self.get("max_tokens")).or((!self.is_chat()).then_some(DEFAULT_COMPLETION_TOKENS))
    }

    /// Lowers the limits by the tokens that have moved into the prompt.
    pub fn spend(&mut self, carried: u64) {
        if let Some(limit) = self.limit() {
            self.values.remove("max_completion_tokens");
            self.set("max_tokens", limit.saturating_sub(carried));
        }
        if let Some(least) = self.get::<u64>("min_tokens") {
            self.set("min_tokens", least.saturating_sub(carried));
        }
    }

    pub fn prompt_ids(&self) -> Option<Vec<u32>> {
        self.only_prompt().filter(|_| !self.is_chat())
    }

    pub fn with_prompt_ids(&self, ids: &[u32]) -> Self {
        let mut request = self.clone();
        request.set("prompt", ids);
        request
    }

    /// The request with `text` after its prompt, if it has a place for text.
    pub fn extended(&self, text: &str) -> Option<Self> {
        let mut request = self.clone();
        if self.is_chat() {
            request.extend_messages(text)?;
        } else {
            request.set("prompt", self.only_prompt::<String>()? + text);
        }
        Some(request)
    }

    /// Asks `/tokenize` for the prompt that `engine` makes of this request.
    pub fn tokenize_prompt(&self, engine: Engine) -> Vec<u8> {
        let mut request = self.clone();
        if !self.is_chat() {
            request.set("prompt", self.only_prompt::<String>());
        } else if engine == Engine::Vllm {
            request.set("chat_template_kwargs", self.vllm_template_variables());
        }
        request.body()
    }

    /// Asks `/tokenize` for the tokens of `text` alone.
    pub fn tokenize_text(&self, text: &str) -> Vec<u8> {
        let model = self.get::<Value>("model");
        json!({"model": model, "prompt": text, "add_special_tokens": false}).to_string().into()
    }

    pub fn detokenize(&self, ids: &[u32]) -> Vec<u8> {
        json!({"model": self.get::<Value>("model"), "tokens": ids}).to_string().into()
    }

    /// vLLM's chat gives these fields to the template, and its `/tokenize` does not.
    fn vllm_template_variables(&self) -> Map<String, Value> {
        let mut variables: Map<_, _> = self.get("chat_template_kwargs").unwrap_or_default();
        if let Some(effort) = self.get::<String>("reasoning_effort") {
            variables.entry("enable_thinking").or_insert((effort != "none").into());
            variables.insert("reasoning_effort".into(), effort.into());
        }
        if let Some(documents) = self.get::<Vec<Value>>("documents") {
            variables.insert("documents".into(), documents.into());
        }
        variables
    }

    fn extend_messages(&mut self, text: &str) -> Option<()> {
        let mut messages: Vec<Box<RawValue>> = self.get("messages")?;
        let mut last = json!({"role": "assistant", "content": ""});
        if self.get("continue_final_message") == Some(true) {
            last = serde_json::from_str(messages.pop()?.get()).ok()?;
        }
        last["content"] = format!("{}{text}", last["content"].as_str()?).into();
        messages.push(to_raw_value(&last).ok()?);
        self.set("messages", messages);
        self.set("continue_final_message", true);
        self.set("add_generation_prompt", false);
        Some(())
    }

    /// The prompt, whether bare or the only one in a list.
    fn only_prompt<T: DeserializeOwned>(&self) -> Option<T> {
        self.get("prompt").or_else(|| self.get("prompt").map(|[prompt]: [T; 1]| prompt))
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        parse(self.values.get(key)?.get().as_bytes())
    }

    fn set(&mut self, key: &str, value: impl Serialize) {
        self.values.insert(key.to_owned(), to_raw_value(&value).expect("plain data"));
    }
}
