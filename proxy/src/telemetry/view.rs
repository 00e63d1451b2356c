//! A request's record in the JSON of `GET /activity`.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio::time::Instant;

use super::{
    format::{milliseconds, unix_seconds},
    record::{EarlierAttempt, RequestRecord},
};

/// Text that the record lacks is empty.
#[derive(Serialize)]
pub struct RequestView {
    id: String,
    route: &'static str,
    key_name: String,
    model: String,
    served_model: String,
    streamed: bool,
    upstream: String,
    earlier: Vec<EarlierAttempt>,
    /// Null while the request is active.
    status: Option<u16>,
    outcome: &'static str,
    error: String,
    troubled: bool,
    attempts: u32,
    moves: u32,
    upload_ms: f64,
    prompt_tokens: Option<u64>,
    output_tokens: u64,
    /// With `id`, which clients may repeat, this identifies the request before and after its end.
    key: String,
    began_at: f64,
    ended_at: Option<f64>,
    why: Option<String>,
    queue_ms: f64,
    first_token_ms: Option<f64>,
    total_ms: f64,
}

impl RequestView {
    /// `now` and `wall` are the same moment, and `origin` is before every request's arrival.
    pub fn new(record: RequestRecord, now: Instant, wall: SystemTime, origin: Instant) -> Self {
        let began = wall - (now - record.arrived);
        let still_queued = record.queued_since.map_or(Duration::ZERO, |since| now - since);
        Self {
            route: record.route_name(),
            key_name: record.key.as_deref().unwrap_or_default().to_owned(),
            served_model: record.served_model.as_deref().unwrap_or_default().to_owned(),
            streamed: record.streamed,
            upstream: record.upstream_name.as_deref().unwrap_or_default().to_owned(),
            status: record.total.map(|_| record.final_status()),
            outcome: record.outcome(),
            troubled: record.is_troubled(),
            attempts: record.attempts,
            moves: record.moves,
            upload_ms: milliseconds(record.upload),
            prompt_tokens: record.prompt_tokens(),
            output_tokens: record.total.map_or(0, |_| record.output_tokens()),
            key: format!("{:x}", (record.arrived - origin).as_nanos()),
            began_at: unix_seconds(began),
            ended_at: record.total.map(|total| unix_seconds(began + total)),
            why: record.placement.map(|placement| placement.to_string()),
            queue_ms: milliseconds(record.queued + still_queued),
            first_token_ms: record.first_token.map(milliseconds),
            total_ms: milliseconds(record.duration(now)),
            id: record.id,
            model: record.model.unwrap_or_default(),
            earlier: record.earlier,
            error: record.error.unwrap_or_default(),
        }
    }
}
