//! Which requests token ids can continue, and the edits that are made to a request's body.

use std::collections::BTreeMap;

use plimsoll_protocol::{Route, json};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};

use super::{Obstacle, StreamRequest};

/// What a stream's events depend on in its request.
#[derive(Clone, Copy)]
pub struct Options {
    pub is_chat: bool,
    /// The client asked for the ids itself.
    pub returns_ids: bool,
    has_logprobs: bool,
}

impl Options {
    pub fn read(request: StreamRequest) -> Result<Self, Obstacle> {
        let is_chat = request.route == Route::Chat;
        if !is_chat && request.route != Route::Completions {
            return Err(
                "vLLM gives no token ids on this route, so it can continue only a greedy or seeded stream.",
            );
        }
        if request.summary.choices != 1 {
            return Err("vLLM cannot continue a sampled stream that has several choices.");
        }
        if request.summary.determinism.follows_seed() {
            return Err("vLLM cannot continue from the middle of a seed's random numbers.");
        }
        let mut options = Self { is_chat, returns_ids: false, has_logprobs: false };
        let mut obstacle = None;
        json::members(request.body, |key, value| match key {
            b"return_token_ids" => options.returns_ids = json::parse(value) == Some(true),
            b"logprobs" => options.has_logprobs = json::is_set(value),
            _ => obstacle = obstacle.or_else(|| obstacle_in(key, value)),
        })
        .map_err(|_| "Its request is not a JSON object.")?;
        obstacle.map_or(Ok(options), Err)
    }

    /// Whether the client learns of each token, even of one whose text is held back.
    pub fn shows_tokens(self) -> bool {
        self.returns_ids || self.has_logprobs
    }
}

/// vLLM keeps the state of these options for the output alone, and so would start it afresh.
fn obstacle_in(key: &[u8], value: &[u8]) -> Option<Obstacle> {
    const GRAMMAR: Obstacle = "vLLM cannot continue a sampled stream under a schema, a grammar or a forced `tool_choice`.";
    macro_rules! under {
        ($($name:literal)|+) => {
            match str::from_utf8(key).ok()? {
                $($name => concat!("vLLM cannot continue a sampled stream under `", $name, "`."),)+
                _ => return None,
            }
        };
    }
    let is_neutral = match key {
        b"presence_penalty" | b"frequency_penalty" => json::parse(value) == Some(0.0),
        b"response_format" => json::member(value, "type") == Some(b"\"text\""),
        b"tool_choice" => matches!(value, b"\"auto\"" | b"\"none\""),
        b"include_reasoning" if json::parse(value) == Some(false) => {
            return Some("vLLM hides the token ids of a stream with `include_reasoning: false`.");
        }
        _ => false,
    };
    if is_neutral || !json::is_set(value) {
        return None;
    }
    Some(match key {
        b"response_format" | b"tool_choice" | b"structured_outputs" | b"structural_tag" => GRAMMAR,
        _ if key.starts_with(b"guided_") => GRAMMAR,
        _ => under!(
            "presence_penalty"
                | "frequency_penalty"
                | "bad_words"
                | "thinking_token_budget"
                | "repetition_detection"
                | "logits_processors"
                | "use_beam_search"
                | "echo"
                | "suffix"
                | "prompt_embeds"
                | "truncate_prompt_tokens"
                | "kv_transfer_params"
        ),
    })
}

/// `body` is an object with at least one field. Of two fields with one name, vLLM takes the last.
pub fn asking_for_ids(body: &[u8]) -> Vec<u8> {
    let end = memchr::memrchr(b'}', body).unwrap_or(body.len());
    [&body[..end], br#","return_token_ids":true"#, &body[end..]].concat()
}

/// The top level of a request. Fields that are not edited keep their bytes.
#[derive(Clone)]
pub struct EditableBody(BTreeMap<String, Box<RawValue>>);

impl EditableBody {
    pub fn parse(body: &[u8]) -> Option<Self> {
        json::parse(plimsoll_protocol::strip_bom(body)).map(Self)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(&self.0).expect("keys are strings")
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        json::parse(self.0.get(key)?.get().as_bytes())
    }

    /// A value that may be given bare, or as the only one in a list.
    pub fn get_only<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        self.get(key).or_else(|| self.get(key).map(|[only]: [T; 1]| only))
    }

    pub fn with(mut self, key: &str, value: impl Serialize) -> Self {
        self.0.insert(key.to_owned(), to_raw_value(&value).expect("plain data"));
        self
    }

    pub fn without(mut self, key: &str) -> Self {
        self.0.remove(key);
        self
    }
}
