//! The headers that tell a client what its key has left, as OpenAI's and Anthropic's APIs write them.

use std::fmt::{self, Display};
use std::time::{Duration, SystemTime};

use plimsoll_protocol::ErrorShape;

use crate::allowance::BucketLevels;
use crate::transport::HeaderLines;

/// For requests and for tokens, the names of the limit, of what remains and of when all is back.
const OPENAI: [[&str; 3]; 2] = [
    ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
    ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
];
const ANTHROPIC: [[&str; 3]; 2] = [
    [
        "anthropic-ratelimit-requests-limit",
        "anthropic-ratelimit-requests-remaining",
        "anthropic-ratelimit-requests-reset",
    ],
    [
        "anthropic-ratelimit-tokens-limit",
        "anthropic-ratelimit-tokens-remaining",
        "anthropic-ratelimit-tokens-reset",
    ],
];

/// An upstream's own such headers are removed, since they tell of the proxy's account with it.
pub fn replace(headers: &mut HeaderLines, levels: BucketLevels, shape: ErrorShape) {
    headers.remove(|line| {
        line.starts_with(b"x-ratelimit-") || line.starts_with(b"anthropic-ratelimit-")
    });
    for (at, level) in [levels.requests, levels.tokens].into_iter().enumerate() {
        let Some(level) = level else { continue };
        let mut push = |[limit, remaining, reset]: [&str; 3], when: &dyn Display| {
            headers.push_display(limit, level.limit);
            headers.push_display(remaining, level.remaining);
            headers.push_display(reset, when);
        };
        push(OPENAI[at], &GoDuration(level.until_full));
        if shape == ErrorShape::Anthropic {
            let rounded_up = SystemTime::now() + level.until_full + Duration::from_secs(1);
            push(ANTHROPIC[at], &humantime::format_rfc3339_seconds(rounded_up));
        }
    }
}

/// A time as Go writes it, rounded up: `20ms`, `6s` or `1m30s`.
struct GoDuration(Duration);

impl Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let milliseconds = (self.0.as_secs_f64() * 1e3).ceil() as u64;
        match (milliseconds, milliseconds.div_ceil(1000)) {
            (1..1000, _) => write!(f, "{milliseconds}ms"),
            (_, seconds @ ..60) => write!(f, "{seconds}s"),
            (_, seconds) => write!(f, "{}m{}s", seconds / 60, seconds % 60),
        }
    }
}
