//! The questions that the proxy asks about an engine, and the answers that are safe for any.

use std::borrow::Cow;

use plimsoll_protocol::{LoadReport, Route};
use serde_json::Value;

use super::error::{ErrorCause, ErrorFields};
use super::prometheus::GaugeNames;

/// One engine's habits. An engine's file gives only those that differ from [`Self::UNKNOWN`].
pub struct EngineProfile {
    /// The `owned_by` of the engine's model cards. Without one the engine is never recognised, and only its
    /// routes, aliases and error wording are used.
    pub(super) owner: Option<&'static str>,
    /// A name for the model on a card that the engine takes and does not list.
    pub(super) implied_alias: fn(&Value) -> Option<Cow<'_, str>>,
    /// Whether, with these model cards, the engine answers to any model name.
    pub(super) ignores_model_name: fn(&[Value]) -> bool,
    /// The engine's own inference routes. A route that changes its state must not be listed.
    pub(super) routes: &'static [NativeRoute],
    /// Recognises the engine's own wording of an error.
    pub(super) error_cause: fn(&ErrorFields) -> ErrorCause,

    /// Where the engine reports its load, besides `/load`.
    pub(super) load_route: Option<LoadRoute>,
    pub(super) gauges: Option<GaugeNames>,
    /// Reading the engine's `/metrics` has no side effect.
    pub may_be_scraped: bool,

    /// The engine sets `TCP_NODELAY`, so delayed acknowledgements do not hold its events back.
    pub sets_no_delay: bool,
    /// A stream has as many choices as were asked for, so one with fewer was cut short.
    pub streams_every_choice: bool,
    /// The engine may follow its events with [resume points](plimsoll_protocol::resume).
    pub writes_resume_points: bool,
    /// The engine gives a stream's token ids when asked, and takes them as a prompt, as vLLM does.
    pub returns_token_ids: bool,
    /// The engine stores a response under the `request_id` that the request gives.
    pub accepts_response_id: bool,
    pub stream_usage: StreamUsage,
}

/// When an engine's chat and completion streams say how many tokens they took.
#[derive(Clone, Copy, PartialEq)]
pub enum StreamUsage {
    /// It may refuse `include_usage`, or ignore it, or follow it as OpenAI does.
    Unknown,
    /// In an event that `include_usage` adds, which changes no other event.
    OnRequest,
    /// As `OnRequest`, but the added event takes the `system_fingerprint` of the one before it.
    OnRequestWithFingerprint,
    Always,
}

impl EngineProfile {
    /// Assumes nothing beyond OpenAI's API.
    pub(super) const UNKNOWN: Self = Self {
        owner: None,
        implied_alias: |_| None,
        ignores_model_name: |_| false,
        routes: &[],
        error_cause: |_| ErrorCause::Unknown,
        load_route: None,
        gauges: None,
        may_be_scraped: true,
        sets_no_delay: false,
        streams_every_choice: false,
        writes_resume_points: false,
        returns_token_ids: false,
        accepts_response_id: false,
        stream_usage: StreamUsage::Unknown,
    };
}

/// A `POST` route of an engine's own API.
pub struct NativeRoute {
    pub(super) path: &'static str,
    pub route: Route,
    /// Whether the engine's own clients name a model in the body.
    pub names_model: bool,
}

impl NativeRoute {
    pub(super) const fn inference(path: &'static str) -> Self {
        Self { path, route: Route::Native, names_model: true }
    }

    pub(super) const fn tokenizer(path: &'static str) -> Self {
        Self { path, route: Route::Tokenize, names_model: true }
    }

    pub(super) const fn without_model(self) -> Self {
        Self { names_model: false, ..self }
    }
}

/// A route on which an engine reports how many requests it has.
#[derive(Clone, Copy)]
pub struct LoadRoute {
    pub path: &'static str,
    pub parse: fn(&[u8]) -> Option<LoadReport>,
    /// A poll wakes the engine and restarts its idle timer, so poll only while it is in use.
    pub wakes_engine: bool,
}

impl LoadRoute {
    /// vLLM's route, which Plimsoll's replica and proxy have too.
    pub const COMMON: Self = Self {
        path: "/load",
        parse: |body| serde_json::from_slice(body).ok(),
        wakes_engine: false,
    };
}
