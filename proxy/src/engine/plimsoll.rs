//! Plimsoll's own replica.

use super::error::ErrorCause;
use super::profile::{EngineProfile, StreamUsage};
use super::prometheus::GaugeNames;

pub const PROFILE: EngineProfile = EngineProfile {
    owner: Some("plimsoll"),
    error_cause: |error| ErrorCause::EngineStopped.when(error.code == b"\"engine_failed\""),
    gauges: Some(GaugeNames {
        prefix: "plimsoll_replica_",
        redundant_labels: &[],
        running: "running",
        waiting: "waiting",
        progress: &["prompt_tokens_total", "generation_tokens_total"],
        kv_usage: |page| Some(page.sum("kv_tokens_used")? / page.sum("kv_tokens_capacity")?),
        kv_tokens_total: |page| page.sum("kv_tokens_capacity"),
    }),
    sets_no_delay: true,
    streams_every_choice: true,
    writes_resume_points: true,
    accepts_response_id: true,
    stream_usage: StreamUsage::OnRequest,
    ..EngineProfile::UNKNOWN
};
