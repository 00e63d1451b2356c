//! What an engine's `/metrics` say of its queue, its cache and its progress.

use std::{collections::BTreeMap, time::Duration};

use memchr::memmem;
use plimsoll_routing::EngineGauges;

use super::Prober;
use crate::fleet::upstream::Engine;

/// Rendering them takes a Python engine milliseconds of its request loop.
const SCRAPE_EVERY: Duration = Duration::from_secs(2);
const SEARCH_EVERY: Duration = Duration::from_secs(10);

/// One engine's names, after its prefix.
struct Names {
    prefix: &'static str,
    running: &'static str,
    waiting: &'static str,
    /// Counters whose sum moves while the engine works.
    progress: &'static [&'static str],
    cache: fn(&Page) -> (Option<f64>, Option<f64>),
}

const ENGINES: [Names; 3] = [
    Names {
        prefix: "\nvllm:",
        running: "num_requests_running",
        waiting: "num_requests_waiting",
        progress: &["prompt_tokens_total", "generation_tokens_total"],
        cache: |page| {
            let usage = page.mean("kv_cache_usage_perc");
            let usage = usage.or_else(|| page.mean("gpu_cache_usage_perc"));
            (usage, vllm_cache_tokens(page))
        },
    },
    Names {
        prefix: "\nplimsoll_replica_",
        running: "running",
        waiting: "waiting",
        progress: &["prompt_tokens_total", "generation_tokens_total"],
        cache: |page| {
            let (used, total) = (page.sum("kv_tokens_used"), page.sum("kv_tokens_capacity"));
            (used.zip(total).map(|(used, total)| used / total), total)
        },
    },
    Names {
        prefix: "\nsglang:",
        running: "num_running_reqs",
        waiting: "num_queue_reqs",
        // Its other token counters move only when a request ends.
        progress: &["realtime_tokens_total"],
        cache: |page| (page.mean("token_usage"), page.sum("max_total_num_tokens")),
    },
];

impl Prober {
    pub(super) async fn poll_gauges(&self) {
        loop {
            self.until_up().await;
            // A scrape wakes llama-server, and resets the rates that it shows to other scrapers.
            if self.upstream.engine() == Engine::LlamaCpp {
                self.context.pause(SEARCH_EVERY).await;
                continue;
            }
            let poll = self.context.balancer.begin_poll(self.id);
            let response = self.client.get("/metrics").await;
            let is_absent = response.as_ref().is_ok_and(|response| response.lacks_route());
            if let Some(gauges) = response.ok().and_then(|response| parse(&response.body)) {
                self.context.balancer.gauges_polled(poll, gauges);
            }
            self.context.pause(if is_absent { SEARCH_EVERY } else { SCRAPE_EVERY }).await;
        }
    }
}

/// Reads Prometheus text. `None` if it is no known engine's.
fn parse(body: &[u8]) -> Option<EngineGauges> {
    let text = format!("\n{}", str::from_utf8(body).ok()?);
    let page_of = |prefix| Page { text: &text, prefix };
    ENGINES.iter().find_map(|names| {
        let page = page_of(names.prefix);
        let running = page.requests(names.running)?;
        let (kv_usage, kv_tokens_total) = (names.cache)(&page);
        let progress = names.progress.iter().filter_map(|name| page.sum(name));
        Some(EngineGauges {
            running: Some(running),
            waiting: page.requests(names.waiting),
            tokens_processed: progress.reduce(|a, b| a + b),
            kv_usage: kv_usage.filter(|usage| (0.0..=1.0).contains(usage)),
            kv_tokens_total: kv_tokens_total.map(|n| n as u64).filter(|n| *n > 0),
            started_at: page_of("\n").sum("process_start_time_seconds"),
        })
    })
}

/// The size is in the labels. `kv_cache_size_tokens` is each engine's own, while `num_gpu_blocks`,
/// all that older versions have, is already the sum over the engines.
fn vllm_cache_tokens(page: &Page) -> Option<f64> {
    let number = |labels, name| label(labels, name)?.parse::<f64>().ok();
    let engines = page.samples("cache_config_info");
    let sizes = engines.iter().map(|(labels, _)| number(labels, "kv_cache_size_tokens"));
    let (labels, _) = engines.first()?;
    let in_blocks = || Some(number(labels, "num_gpu_blocks")? * number(labels, "block_size")?);
    sizes.sum::<Option<f64>>().or_else(in_blocks)
}

/// Searches for the few series wanted, since parsing a page of histograms would cost far more.
struct Page<'a> {
    text: &'a str,
    /// Starts with the line break.
    prefix: &'static str,
}

impl<'a> Page<'a> {
    /// The labels and value of each series called `name`.
    fn samples(&self, name: &str) -> Vec<(&'a str, f64)> {
        let start = format!("{}{name}", self.prefix);
        let sample = |at: usize| {
            let rest = self.text[at + start.len()..].lines().next()?;
            let (labels, value) = match rest.strip_prefix('{') {
                Some(labelled) => labelled.rsplit_once('}')?,
                None => ("", rest.strip_prefix(' ')?),
            };
            let value: f64 = value.split_whitespace().next()?.parse().ok()?;
            (value.is_finite() && value >= 0.0).then_some((labels, value))
        };
        let found = memmem::find_iter(self.text.as_bytes(), &start);
        found.filter_map(sample).collect()
    }

    /// Adds up the engines behind one server, without counting any twice: SGLang repeats a value
    /// on each tensor- or pipeline-parallel rank, and splits it again by priority.
    fn sum(&self, name: &str) -> Option<f64> {
        let mut engines = BTreeMap::new();
        for (labels, value) in self.samples(name) {
            let is_distinct = |pair: &&str| {
                let repeats = ["tp_rank=", "pp_rank=", "moe_ep_rank=", "priority="];
                !repeats.iter().any(|name| pair.starts_with(name))
            };
            let engine: Vec<_> = labels.split(',').filter(is_distinct).collect();
            let most = engines.entry(engine).or_insert(value);
            *most = value.max(*most);
        }
        engines.into_values().reduce(|a, b| a + b)
    }

    fn mean(&self, name: &str) -> Option<f64> {
        let samples = self.samples(name);
        let total = samples.iter().map(|(_, v)| *v).reduce(|a, b| a + b)?;
        Some(total / samples.len() as f64)
    }

    fn requests(&self, name: &str) -> Option<u32> {
        self.sum(name).map(|count| count as u32)
    }
}

fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    let value = |pair: &'a str| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"');
    labels.split(',').find_map(value)
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let gauges = parse(page.as_bytes()).unwrap();
        assert_eq!((gauges.running, gauges.waiting), (Some(5), Some(1)));
        assert_eq!(gauges.tokens_processed, Some(1_000_005.0));
        assert_eq!(gauges.kv_usage, Some(0.5));
        assert_eq!(gauges.kv_tokens_total, Some(1400));
        assert_eq!(gauges.started_at, Some(1.7e9));

        let older = page.replace("\"700\"", "\"None\"");
        assert_eq!(parse(older.as_bytes()).unwrap().kv_tokens_total, Some(1600));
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
        let gauges = parse(page.as_bytes()).unwrap();
        assert_eq!((gauges.running, gauges.waiting), (Some(5), None));
        assert_eq!(gauges.tokens_processed, Some(30.0));
    }

    #[test]
    fn other_pages_give_nothing() {
        for page in ["", "<html>", "vllm:num_requests_running NaN", "up 1"] {
            assert!(parse(page.as_bytes()).is_none(), "{page}");
        }
    }
}
