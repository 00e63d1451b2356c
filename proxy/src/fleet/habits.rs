//! What requests have shown of one upstream, and is needed to count their tokens.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

/// The weight of the latest response in a moving average.
const SMOOTHING: f32 = 0.1;
/// A request with no limit of its own is taken to stop at this many times the usual output.
const MAX_OUTPUT_RATIO: f32 = 4.0;

#[derive(Default)]
pub struct UpstreamHabits {
    /// It has answered a request to which the proxy added `include_usage`.
    pub has_accepted_usage_option: AtomicBool,
    /// It has refused such a request, and answered it without.
    pub has_refused_usage_option: AtomicBool,
    /// Moving averages of a choice's tokens and seconds, each as the bits of an `f32`. An update
    /// that is lost to another thread's does no harm.
    output_tokens: AtomicU32,
    output_seconds: AtomicU32,
}

impl UpstreamHabits {
    /// A choice of `tokens` took `time`, from the start of its attempt.
    pub fn note_output(&self, tokens: f32, time: Duration) {
        let samples = [(&self.output_tokens, tokens), (&self.output_seconds, time.as_secs_f32())];
        for (average, sample) in samples {
            let old = f32::from_bits(average.load(Relaxed));
            let new = if old == 0.0 { sample } else { old + SMOOTHING * (sample - old) };
            average.store(new.to_bits(), Relaxed);
        }
    }

    /// How many tokens of one choice the upstream is likely to write in `time`.
    pub fn output_within(&self, time: Duration, max_tokens: Option<u32>) -> u64 {
        let [tokens, seconds] =
            [&self.output_tokens, &self.output_seconds].map(|it| f32::from_bits(it.load(Relaxed)));
        let most = max_tokens.map_or(MAX_OUTPUT_RATIO * tokens, |most| most as f32);
        if seconds > 0.0 { (tokens * time.as_secs_f32() / seconds).min(most) as u64 } else { 0 }
    }
}
