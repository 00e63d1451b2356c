//! How text and times appear in the log and in the admin API.

use std::time::{Duration, SystemTime};

const MAX_TEXT_BYTES: usize = 200;

/// Bounds text from a client or an upstream, before it is kept or logged.
pub fn truncate(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// Rounded down to the microsecond.
pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

pub fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
