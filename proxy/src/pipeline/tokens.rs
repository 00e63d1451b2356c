//! Gives the record a request's tokens: the upstream's count, or an estimate where that is lacking.
//!
//! Counts are set and never added, so a retry, a continuation or a move is not charged twice.

use plimsoll_protocol::Route;
use plimsoll_routing::TokenUsage;

use super::request::ClientRequest;
use crate::dialect::TokenEstimate;
use crate::telemetry::RequestRecorder;

/// Notes the upstream's count of the whole response.
pub fn note_reported(usage: TokenUsage, request: &ClientRequest, record: &mut RequestRecorder) {
    let is_first = record.usage.replace(usage).is_none();
    let is_one_attempt = record.continuations == 0 && record.moves == 0;
    if is_first
        && is_one_attempt
        && request.route.generates_text()
        && let Some(upstream) = &record.upstream
    {
        let tokens = usage.completion_tokens as f32 / request.summary.choices.max(1) as f32;
        upstream.habits.note_output(tokens, record.attempt_time());
    }
}

/// Notes a good response that is not a stream, and whose `body` so far has no counts.
pub fn note_unreported(body: &[u8], request: &ClientRequest, record: &mut RequestRecorder) {
    let output = request.route.generates_text().then(|| TokenEstimate::of(request.route, body));
    record.estimate = TokenUsage {
        prompt_tokens: estimate_prompt(request),
        cached_tokens: None,
        completion_tokens: output.map_or(0, |output| output.least_prompt),
    };
}

/// Notes that the client has left while an upstream had the request.
pub fn note_abandoned(request: &ClientRequest, record: &mut RequestRecorder) {
    let is_error = record.status.is_some_and(|status| status >= 300);
    if is_error || record.tokens().prompt > 0 {
        return;
    }
    record.estimate.prompt_tokens = estimate_prompt(request);
    if !request.summary.streamed
        && request.route.generates_text()
        && let Some(upstream) = &record.upstream
    {
        let each = upstream.habits.output_within(record.attempt_time(), request.summary.max_tokens);
        record.estimate.completion_tokens =
            each.saturating_mul(request.summary.choices.max(1) as u64);
    }
}

/// It is 0 where a body says nothing of its tokens, and once the body has been dropped.
pub fn estimate_prompt(request: &ClientRequest) -> u64 {
    let has_prompt =
        request.route.counts_as_load() && !matches!(request.route, Route::Audio | Route::Custom);
    if !has_prompt || request.body.is_none() {
        return 0;
    }
    let estimate = TokenEstimate::of(request.route, request.body());
    estimate.prompt.midpoint(estimate.least_prompt)
}
