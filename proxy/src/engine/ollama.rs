//! Ollama. It cannot be recognised, because its `owned_by` is each model's namespace.

use std::borrow::Cow;

use super::profile::{EngineProfile, NativeRoute};

pub const PROFILE: EngineProfile = EngineProfile {
    implied_alias: |card| card["id"].as_str()?.strip_suffix(":latest").map(Cow::from),
    routes: &[
        NativeRoute::inference("/api/chat"),
        NativeRoute::inference("/api/generate"),
        NativeRoute::inference("/api/embed"),
        NativeRoute::inference("/api/embeddings"),
    ],
    ..EngineProfile::UNKNOWN
};
