//! vLLM.

use super::error::{ErrorCause, ErrorFields};
use super::profile::{EngineProfile, NativeRoute, StreamUsage};
use super::prometheus::{GaugeNames, MetricsPage, label};

pub const PROFILE: EngineProfile = EngineProfile {
    owner: Some("vllm"),
    routes: &[
        NativeRoute::inference("/v1/chat/completions/batch"),
        NativeRoute::inference("/v2/embed"),
        NativeRoute::inference("/cohere/v2/chat"),
        NativeRoute::inference("/generative_scoring"),
        NativeRoute::inference("/inference/v1/generate"),
    ],
    error_cause,
    gauges: Some(GaugeNames {
        prefix: "vllm:",
        redundant_labels: &[],
        running: "num_requests_running",
        waiting: "num_requests_waiting",
        progress: &["prompt_tokens_total", "generation_tokens_total"],
        kv_usage: |page| {
            page.mean("kv_cache_usage_perc").or_else(|| page.mean("gpu_cache_usage_perc"))
        },
        kv_tokens_total,
    }),
    sets_no_delay: true,
    streams_every_choice: true,
    returns_token_ids: true,
    accepts_response_id: true,
    stream_usage: StreamUsage::OnRequestWithFingerprint,
    ..EngineProfile::UNKNOWN
};

/// The two ways in which the message for a dead engine starts.
const ENGINE_DEAD: [&str; 2] =
    ["EngineCore encountered", "The server had an error while processing your request."];
/// vLLM's Messages API fails to parse an error from its chat API. It reports that failure instead,
/// and after these words quotes the two ends of the real error.
const WRAPPED_ERROR: &str = "validation errors for ChatCompletionStreamResponse";
const WRAPPED_ENGINE_DEAD: &str = "{'message': 'En";
const WRAPPED_CODE: &str = "'code': ";

fn error_cause(error: &ErrorFields) -> ErrorCause {
    let quoted = error.message.split_once(WRAPPED_ERROR).map_or("", |(_, quoted)| quoted);
    let status = error.status.or_else(|| quoted.split_once(WRAPPED_CODE)?.1.get(..3)?.parse().ok());
    let is_dead = ENGINE_DEAD.iter().any(|start| error.message.starts_with(start))
        || (quoted.contains(WRAPPED_ENGINE_DEAD) && status == Some(500));
    if is_dead { ErrorCause::EngineStopped } else { ErrorCause::of_status(status) }
}

/// The cache's size is in the labels of `cache_config_info`. `kv_cache_size_tokens` is each
/// data-parallel engine's own. Older versions have only `num_gpu_blocks`, which is already the sum.
fn kv_tokens_total(page: &MetricsPage) -> Option<f64> {
    let number = |labels, name| label(labels, name)?.parse::<f64>().ok();
    let engines = page.samples("cache_config_info");
    let sizes = engines.iter().map(|(labels, _)| number(labels, "kv_cache_size_tokens"));
    let (labels, _) = engines.first()?;
    let in_blocks = || Some(number(labels, "num_gpu_blocks")? * number(labels, "block_size")?);
    sizes.sum::<Option<f64>>().or_else(in_blocks)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::prometheus::gauges;

    #[test]
    fn vllm_engines_are_added_up_and_longer_names_ignored() {
        let page = r#"vllm:num_requests_running{engine="0",model_name="a b}"} 3.0
vllm:num_requests_running{engine="1",model_name="a b}"} 2.0
# HELP vllm:num_requests_waiting 99
vllm:num_requests_waiting{engine="0"} 1.0 1700000000000
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
vllm:prompt_tokens_total{engine="0"} 1e+06
vllm:generation_tokens_total{engine="0"} 5.0
vllm:cache_config_info{block_size="16",engine="0",kv_cache_size_tokens="700",num_gpu_blocks="100"} 1.0
vllm:cache_config_info{block_size="16",engine="1",kv_cache_size_tokens="700",num_gpu_blocks="100"} 1.0
process_start_time_seconds 1.7e+09
"#;
        let read = gauges(page.as_bytes(), &PROFILE.gauges).unwrap();
        assert_eq!((read.running, read.waiting), (Some(5), Some(1)));
        assert_eq!(read.tokens_processed, Some(1_000_005.0));
        assert_eq!(read.kv_usage, Some(0.5));
        assert_eq!(read.kv_tokens_total, Some(1400));
        assert_eq!(read.started_at, Some(1.7e9));

        let older = page.replace("\"700\"", "\"None\"");
        assert_eq!(gauges(older.as_bytes(), &PROFILE.gauges).unwrap().kv_tokens_total, Some(1600));
    }
}
