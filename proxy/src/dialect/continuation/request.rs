//! The edits that turn a request into one for the rest of its response.

use std::collections::BTreeMap;

use plimsoll_protocol::json;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::engine::EngineProfile;

/// An API whose stream can be continued by moving the text so far into the prompt.
pub trait ContinuableDialect: Sync {
    /// The most tokens that the response may have.
    fn token_limit(&self, request: &EditableRequest) -> Option<u64>;

    /// The field and value that a choice has in an event with no output.
    fn empty_output(&self) -> (&'static str, Value);

    /// The field that takes the prompt as token ids, if the API has one.
    fn token_ids_field(&self) -> Option<&'static str> {
        None
    }

    /// The prompt, if the client gave it as token ids.
    fn given_token_ids(&self, _request: &EditableRequest) -> Option<Vec<u32>> {
        None
    }

    /// Puts `text` after the prompt. `None` if the request has no place for text.
    fn append_text(&self, request: &mut EditableRequest, text: &str) -> Option<()>;

    /// Edits the request so that `/tokenize` gives the prompt that `engine` would make of it.
    fn adapt_for_tokenize(&self, request: &mut EditableRequest, engine: &EngineProfile);
}

/// The top level of a JSON request. Fields that are not edited keep their bytes.
#[derive(Clone)]
pub struct EditableRequest(BTreeMap<String, Box<RawValue>>);

impl EditableRequest {
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        json::parse(body).map(Self)
    }

    pub(super) fn to_body(&self) -> Vec<u8> {
        serde_json::to_vec(&self.0).expect("keys are strings")
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        json::parse(self.0.get(key)?.get().as_bytes())
    }

    pub fn set(&mut self, key: &str, value: impl Serialize) {
        self.0.insert(key.to_owned(), to_raw_value(&value).expect("plain data"));
    }

    /// Lowers `limit` and `min_tokens` by the `carried` tokens that have moved into the prompt.
    pub(super) fn lower_limits(&mut self, limit: Option<u64>, carried: u64) {
        if let Some(limit) = limit {
            self.0.remove("max_completion_tokens");
            self.set("max_tokens", limit.saturating_sub(carried));
        }
        if let Some(least) = self.get::<u64>("min_tokens") {
            self.set("min_tokens", least.saturating_sub(carried));
        }
    }
}
