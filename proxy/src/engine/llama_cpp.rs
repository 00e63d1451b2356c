//! llama.cpp's `llama-server`.

use plimsoll_protocol::LoadReport;
use serde::Deserialize;

use super::error::ErrorCause;
use super::profile::{EngineProfile, LoadRoute, NativeRoute, StreamUsage};

pub const PROFILE: EngineProfile = EngineProfile {
    owner: Some("llamacpp"),
    // Only in router mode, where cards have a `status`, does llama-server read a request's model.
    ignores_model_name: |cards| matches!(cards, [only] if only["status"].is_null()),
    routes: &[
        NativeRoute::inference("/v1/reranking"),
        NativeRoute::inference("/completion").without_model(),
        NativeRoute::inference("/infill").without_model(),
        NativeRoute::inference("/embedding").without_model(),
        NativeRoute::tokenizer("/apply-template").without_model(),
    ],
    // llama-server answers 500 to an input that exceeds its batch size.
    error_cause: |error| {
        ErrorCause::Request.when(error.message.contains("is too large to process"))
    },
    load_route: Some(LoadRoute { path: "/slots", parse: parse_slots, wakes_engine: true }),
    // A scrape wakes llama-server, and resets the rates that it shows to other scrapers.
    may_be_scraped: false,
    // llama-server leaves Nagle's algorithm on, so a delayed acknowledgement would hold a token back.
    sets_no_delay: false,
    // The counts are in `timings`, which `include_usage` would move to another event.
    stream_usage: StreamUsage::Always,
    ..EngineProfile::UNKNOWN
};

fn parse_slots(body: &[u8]) -> Option<LoadReport> {
    #[derive(Deserialize)]
    struct LlamaSlot {
        is_processing: bool,
    }
    let slots: Vec<LlamaSlot> = serde_json::from_slice(body).ok()?;
    let busy = slots.iter().filter(|slot| slot.is_processing).count();
    Some(LoadReport { server_load: busy as i64, running: Some(busy as u64), ..Default::default() })
}
