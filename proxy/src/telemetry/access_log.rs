//! The log line of a request that has ended. Its target and fields are documented for users.

use super::{
    format::{milliseconds, truncate},
    record::RequestRecord,
};

pub fn write(record: &RequestRecord) {
    let names = || record.earlier.iter().map(|earlier| &*earlier.upstream).collect::<Vec<_>>();
    let tried_before = (!record.earlier.is_empty()).then(|| names().join(" "));
    // `tracing` needs the level as a constant.
    macro_rules! log_at {
        ($level:ident) => {
            tracing::$level!(
                target: "plimsoll::request",
                request_id = truncate(&record.id),
                trace_id = record.trace_id.map(tracing::field::display),
                route = record.route_name(),
                model = record.model.as_deref().map(truncate),
                upstream = record.upstream_name.as_deref(),
                status = record.final_status(),
                attempts = record.attempts,
                moves = (record.moves > 0).then_some(record.moves),
                tried_before = tried_before.as_deref(),
                queue_ms = milliseconds(record.queued),
                first_token_ms = record.first_token.map(milliseconds),
                total_ms = record.total.map(milliseconds),
                prompt_tokens = record.prompt_tokens(),
                output_tokens = record.output_tokens(),
                error = record.error.as_deref().map(truncate),
                "request {}",
                record.outcome()
            )
        };
    }
    if record.is_troubled() { log_at!(warn) } else { log_at!(info) }
}
