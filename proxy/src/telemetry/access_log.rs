//! The log line of a request that has ended. Its target and fields are documented for users.

use super::{
    format::{milliseconds, truncate},
    record::RequestRecord,
    refusal::RefusalReason,
};

pub fn write(record: &RequestRecord) {
    let names = || record.earlier.iter().map(|earlier| &*earlier.upstream).collect::<Vec<_>>();
    let tried_before = (!record.earlier.is_empty()).then(|| names().join(" "));
    let tokens = record.tokens();
    // `tracing` needs the level as a constant.
    macro_rules! log_at {
        ($level:ident) => {
            tracing::$level!(
                target: "plimsoll::request",
                request_id = truncate(&record.id),
                trace_id = record.trace_id.map(tracing::field::display),
                route = record.route_name(),
                key = record.key.as_deref(),
                model = record.model.as_deref().map(truncate),
                served_model = record.served_model.as_deref(),
                fallback = record.is_fallback.then_some(true),
                upstream = record.upstream_name.as_deref(),
                status = record.final_status(),
                attempts = record.attempts,
                moves = (record.moves > 0).then_some(record.moves),
                tried_before = tried_before.as_deref(),
                queue_ms = milliseconds(record.queued),
                first_token_ms = record.first_token.map(milliseconds),
                total_ms = record.total.map(milliseconds),
                prompt_tokens = record.prompt_tokens(),
                cached_tokens = (tokens.cached > 0).then_some(tokens.cached),
                output_tokens = tokens.output,
                estimated = tokens.is_estimate().then_some(true),
                refusal = record.refusal.map(RefusalReason::name),
                error = record.error.as_deref().map(truncate),
                "request {}",
                record.outcome()
            )
        };
    }
    if record.is_troubled() { log_at!(warn) } else { log_at!(info) }
}
