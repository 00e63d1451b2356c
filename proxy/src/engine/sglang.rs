//! SGLang.

use plimsoll_protocol::LoadReport;
use serde::Deserialize;

use super::profile::{EngineProfile, LoadRoute, NativeRoute, StreamUsage};
use super::prometheus::GaugeNames;

pub const PROFILE: EngineProfile = EngineProfile {
    owner: Some("sglang"),
    // An adapter also answers to `BASE:ADAPTER`.
    implied_alias: |card| {
        Some(format!("{}:{}", card["parent"].as_str()?, card["id"].as_str()?).into())
    },
    routes: &[
        NativeRoute::inference("/v1/classify"),
        NativeRoute::inference("/generate").without_model(),
        NativeRoute::inference("/encode").without_model(),
        NativeRoute::tokenizer("/v1/tokenize"),
        NativeRoute::tokenizer("/v1/detokenize"),
    ],
    load_route: Some(LoadRoute {
        path: "/v1/loads?include=core",
        parse: parse_loads,
        wakes_engine: false,
    }),
    gauges: Some(GaugeNames {
        prefix: "sglang:",
        // SGLang repeats a value on each tensor-, pipeline- or expert-parallel rank, and splits it
        // again by priority.
        redundant_labels: &["tp_rank", "pp_rank", "moe_ep_rank", "priority"],
        running: "num_running_reqs",
        waiting: "num_queue_reqs",
        // SGLang's other token counters move only when a request ends.
        progress: &["realtime_tokens_total"],
        kv_usage: |page| page.mean("token_usage"),
        kv_tokens_total: |page| page.sum("max_total_num_tokens"),
    }),
    accepts_response_id: true,
    stream_usage: StreamUsage::OnRequest,
    ..EngineProfile::UNKNOWN
};

/// Adds up the report's entries, of which each data-parallel rank has one.
fn parse_loads(body: &[u8]) -> Option<LoadReport> {
    #[derive(Deserialize)]
    struct RankLoads {
        loads: Vec<RankLoad>,
    }
    #[derive(Deserialize)]
    struct RankLoad {
        num_running_reqs: u32,
        num_waiting_reqs: u32,
        num_unreceived_reqs: Option<u32>,
        num_used_tokens: Option<u32>,
        max_total_num_tokens: Option<u32>,
        num_waiting_uncached_tokens: Option<u32>,
    }
    let ranks = serde_json::from_slice::<RankLoads>(body).ok()?.loads;
    let sum = |field: fn(&RankLoad) -> Option<u32>| -> Option<u64> {
        let values = ranks.iter().filter_map(field).map(u64::from);
        values.reduce(|a, b| a + b)
    };
    let unreceived = sum(|rank| rank.num_unreceived_reqs).unwrap_or(0);
    let waiting = sum(|rank| Some(rank.num_waiting_reqs))? + unreceived;
    let running = sum(|rank| Some(rank.num_running_reqs))?;
    Some(LoadReport {
        server_load: (running + waiting) as i64,
        running: Some(running),
        waiting: Some(waiting),
        kv_tokens_used: sum(|rank| rank.num_used_tokens),
        kv_tokens_total: sum(|rank| rank.max_total_num_tokens).filter(|total| *total > 0),
        prefill_tokens_waiting: sum(|rank| rank.num_waiting_uncached_tokens),
        ..LoadReport::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::prometheus::gauges;

    #[test]
    fn sglang_ranks_are_added_up() {
        let body = br#"{"version":"1.0.1","loads":[
            {"dp_rank":0,"num_running_reqs":3,"num_waiting_reqs":1,"num_unreceived_reqs":1,
             "num_used_tokens":10,"max_total_num_tokens":100},
            {"dp_rank":1,"num_running_reqs":2,"num_waiting_reqs":0,"num_unreceived_reqs":0,
             "num_used_tokens":5,"max_total_num_tokens":100}]}"#;
        let expected = LoadReport {
            kv_tokens_used: Some(15),
            kv_tokens_total: Some(200),
            server_load: 7,
            running: Some(5),
            waiting: Some(2),
            ..LoadReport::default()
        };
        assert_eq!(parse_loads(body), Some(expected));
        assert_eq!(parse_loads(br#"{"loads":[]}"#), None);
    }

    #[test]
    fn sglang_ranks_and_priorities_count_once() {
        let page = r#"sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 4.0
sglang:num_running_reqs{dp_rank="0",priority="7",tp_rank="0"} 3.0
sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="1"} 4.0
sglang:num_running_reqs{dp_rank="1",priority="",tp_rank="2"} 1.0
sglang:realtime_tokens_total{mode="decode",tp_rank="0"} 10.0
sglang:realtime_tokens_total{mode="prefill_compute",tp_rank="0"} 20.0
"#;
        let read = gauges(page.as_bytes(), &PROFILE.gauges).unwrap();
        assert_eq!((read.running, read.waiting), (Some(5), None));
        assert_eq!(read.tokens_processed, Some(30.0));
    }
}
