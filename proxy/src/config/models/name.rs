//! A model's name, in each form that requests need.

use std::sync::Arc;

use bytes::Bytes;
use plimsoll_routing::ModelKey;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

#[derive(Debug)]
pub struct ModelName {
    pub text: Arc<str>,
    /// As a JSON string.
    pub json: Bytes,
    pub key: ModelKey,
    /// It stands for the `[[model]]` of this name, if there is one, and not for the upstreams' model.
    pub(super) is_reference: bool,
}

impl ModelName {
    pub fn new(text: &str) -> Arc<Self> {
        Self::build(text, false)
    }

    pub(super) fn build(text: &str, is_reference: bool) -> Arc<Self> {
        let json = serde_json::Value::from(text).to_string().into();
        Arc::new(Self { text: text.into(), json, key: ModelKey::of(text), is_reference })
    }

    /// The name as it is written within a JSON string.
    pub fn escaped(&self) -> &[u8] {
        &self.json[1..self.json.len() - 1]
    }

    /// The same in every proxy and every build.
    pub(super) fn hash_with(&self, seed: u64) -> u64 {
        xxh3_64_with_seed(self.text.as_bytes(), seed)
    }
}

/// A digest of the name that a client asked for and the model that answered, which is kept with a
/// stored response. The default is for a request that asked for no `[[model]]`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamingTag(pub u32);

impl NamingTag {
    pub fn of(asked: &ModelName, served: &str) -> Self {
        Self(xxh3_64_with_seed(served.as_bytes(), asked.hash_with(0)) as u32)
    }
}
