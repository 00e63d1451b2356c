//! The rules of other routers, with their default settings.
//!
//! Peers are given what Plimsoll has to learn: exact token counts, each cache's real size, and engine
//! gauges with no delay.

use plimsoll_routing::Fingerprint;
use plimsoll_routing::prefix::{PrefixIndex, PrefixMatch};
use plimsoll_scheduler::Stats;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum PeerRule {
    /// HAProxy and nginx: fewest in flight
    Leastconn,
    /// SGLang's cache_aware: the longest match, unless the fleet is out of balance
    Sglang,
    /// llm-d: a weighted sum of match, engine queue and KV use
    LlmdWeighted,
    /// llm-d: least prefill, among replicas that match 80%
    LlmdSticky,
    /// Dynamo: least prefill plus KV cache in use
    Dynamo,
    /// LMetric, and vllm-router's kv_aware: least prefill times requests
    Lmetric,
}

impl PeerRule {
    /// Roughly the best first, which spares the search for the peak some runs.
    pub const BEST_FIRST: [Self; 6] = [
        Self::Lmetric,
        Self::LlmdSticky,
        Self::Dynamo,
        Self::LlmdWeighted,
        Self::Sglang,
        Self::Leastconn,
    ];
}

const SGLANG_IMBALANCE: f64 = 64.0;
const SGLANG_IMBALANCE_RATIO: f64 = 1.5;
const SGLANG_MATCH: f64 = 0.3;
const STICKY_MATCH: f64 = 0.8;
const STICKY_SECONDS_BEHIND: f64 = 18.0;

/// One replica, as a rule sees it for one request.
#[derive(Debug, Clone, Copy, Default)]
struct ReplicaView {
    /// Requests in flight.
    requests: f64,
    /// Uncached prompt tokens that await a first token, with those of this request.
    prefill: f64,
    matched_share: f64,
    /// Tokens in use once this request is added.
    kv_tokens: f64,
    engine_queue: f64,
    kv_usage: f64,
}

/// Each replica's cost under `rule`; the least wins.
fn costs(rule: PeerRule, views: &[ReplicaView], prefill_tokens_per_second: f64) -> Vec<f64> {
    let least =
        |field: &dyn Fn(&ReplicaView) -> f64| views.iter().map(field).fold(f64::INFINITY, f64::min);
    let most = |field: &dyn Fn(&ReplicaView) -> f64| {
        views.iter().map(field).fold(f64::NEG_INFINITY, f64::max)
    };
    let each = |cost: &dyn Fn(&ReplicaView) -> f64| views.iter().map(cost).collect();
    match rule {
        PeerRule::Sglang => {
            let (min, max) = (least(&|view| view.requests), most(&|view| view.requests));
            let is_unbalanced = max - min > SGLANG_IMBALANCE && max > SGLANG_IMBALANCE_RATIO * min;
            let follows_cache = !is_unbalanced && most(&|view| view.matched_share) > SGLANG_MATCH;
            each(&|view| if follows_cache { -view.matched_share } else { view.requests })
        }
        PeerRule::LlmdWeighted => {
            let (min, max) = (least(&|view| view.engine_queue), most(&|view| view.engine_queue));
            let queue = |view: &ReplicaView| {
                if max > min { (max - view.engine_queue) / (max - min) } else { 1.0 }
            };
            each(&|view| {
                -(3.0 * view.matched_share + 2.0 * queue(view) + 2.0 * (1.0 - view.kv_usage))
            })
        }
        PeerRule::LlmdSticky => {
            let sticky = |view: &ReplicaView| {
                if view.matched_share >= STICKY_MATCH { view.prefill } else { f64::INFINITY }
            };
            let behind = (least(&sticky) - least(&|view| view.prefill)) / prefill_tokens_per_second;
            each(&|view| if behind <= STICKY_SECONDS_BEHIND { sticky(view) } else { view.prefill })
        }
        PeerRule::Dynamo => each(&|view| view.prefill + view.kv_tokens),
        PeerRule::Lmetric => each(&|view| view.prefill * (view.requests + 1.0)),
        PeerRule::Leastconn => each(&|view| view.requests),
    }
}

/// A request that a peer's router has placed.
#[derive(Debug)]
pub(super) struct PeerPlacement {
    pub replica: usize,
    prompt: Fingerprint,
    uncached: u32,
}

/// A router that picks a replica the moment a request arrives.
pub(super) struct PeerRouter {
    rule: PeerRule,
    index: PrefixIndex,
    kv_tokens: u64,
    prefill_tokens_per_second: f64,
    requests: Vec<u32>,
    prefill: Vec<u64>,
    random: Xoshiro256PlusPlus,
}

impl PeerRouter {
    pub fn new(
        rule: PeerRule,
        replicas: usize,
        kv_tokens: u64,
        prefill_tokens_per_second: f64,
        seed: u64,
    ) -> Self {
        let (index, random) = (PrefixIndex::default(), Xoshiro256PlusPlus::seed_from_u64(seed));
        Self {
            rule,
            index,
            kv_tokens,
            prefill_tokens_per_second,
            requests: vec![0; replicas],
            prefill: vec![0; replicas],
            random,
        }
    }

    /// `prompt` is measured in tokens.
    pub fn place(
        &mut self,
        prompt: Fingerprint,
        mut engine: impl FnMut(usize) -> Stats,
    ) -> PeerPlacement {
        let mut matches = vec![PrefixMatch::default(); self.requests.len()];
        self.index.look_up(&prompt, &mut matches);
        let length = f64::from(prompt.length());
        let view = |(replica, found): (usize, &PrefixMatch)| {
            let stats = (self.rule == PeerRule::LlmdWeighted).then(|| engine(replica));
            ReplicaView {
                requests: self.requests[replica].into(),
                prefill: self.prefill[replica] as f64 + length - f64::from(found.cached),
                matched_share: f64::from(found.cached) / length,
                kv_tokens: self.index.in_use(replica) as f64 + length - f64::from(found.in_use),
                engine_queue: stats.map_or(0.0, |stats| stats.waiting as f64),
                kv_usage: stats.map_or(0.0, |stats| {
                    stats.kv_tokens_used as f64 / stats.kv_tokens_total as f64
                }),
            }
        };
        let views: Vec<_> = matches.iter().enumerate().map(view).collect();
        let costs = costs(self.rule, &views, self.prefill_tokens_per_second);
        let least = costs.iter().copied().fold(f64::INFINITY, f64::min);
        let tied: Vec<_> = (0..costs.len()).filter(|&replica| costs[replica] == least).collect();
        let replica = tied[self.random.random_range(..tied.len())];

        let uncached = prompt.length() - self.index.acquire(replica, &prompt).0.cached;
        self.index.trim(replica, self.kv_tokens, usize::MAX);
        self.requests[replica] += 1;
        self.prefill[replica] += u64::from(uncached);
        PeerPlacement { replica, prompt, uncached }
    }

    pub fn first_token(&mut self, placed: &PeerPlacement) {
        self.prefill[placed.replica] -= u64::from(placed.uncached);
    }

    pub fn finish(&mut self, placed: &PeerPlacement, answer_tokens: u32) {
        self.requests[placed.replica] -= 1;
        self.index.release(placed.replica, &placed.prompt, answer_tokens, 0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winner(rule: PeerRule, views: [ReplicaView; 2]) -> usize {
        let costs = costs(rule, &views, 1000.0);
        assert_ne!(costs[0], costs[1]);
        usize::from(costs[1] < costs[0])
    }

    fn view(requests: f64, prefill: f64, matched_share: f64) -> ReplicaView {
        ReplicaView { requests, prefill, matched_share, ..ReplicaView::default() }
    }

    #[test]
    fn sglang_follows_a_match_over_30_percent_until_the_fleet_is_out_of_balance() {
        let against_idle = |requests, matched| {
            winner(PeerRule::Sglang, [view(0.0, 0.0, 0.0), view(requests, 0.0, matched)])
        };
        assert_eq!(
            [against_idle(64.0, 0.31), against_idle(65.0, 0.9), against_idle(1.0, 0.3)],
            [1, 0, 0]
        );
        assert_eq!(winner(PeerRule::Sglang, [view(200.0, 0.0, 0.0), view(300.0, 0.0, 0.9)]), 1);
    }

    #[test]
    fn llm_d_sticks_to_a_match_of_80_percent_until_it_is_18_seconds_behind() {
        let against_idle = |prefill, matched| {
            winner(PeerRule::LlmdSticky, [view(0.0, 1000.0, 0.0), view(0.0, prefill, matched)])
        };
        assert_eq!(
            [against_idle(19_000.0, 0.8), against_idle(19_001.0, 0.8), against_idle(1001.0, 0.79)],
            [1, 0, 0]
        );
    }

    #[test]
    fn llm_d_weighs_match_queue_and_kv_use_as_three_two_and_two() {
        let busy = |matched, kv_usage| ReplicaView {
            engine_queue: 9.0,
            kv_usage,
            ..view(0.0, 0.0, matched)
        };
        let against_idle = |view| winner(PeerRule::LlmdWeighted, [ReplicaView::default(), view]);
        assert_eq!(
            [busy(0.7, 0.0), busy(0.6, 0.0), busy(1.0, 0.4), busy(1.0, 0.6)].map(against_idle),
            [1, 0, 1, 0]
        );
    }

    #[test]
    fn dynamo_adds_and_lmetric_multiplies() {
        let views = [
            ReplicaView { kv_tokens: 500.0, ..view(1.0, 100.0, 0.0) },
            ReplicaView { kv_tokens: 100.0, ..view(0.0, 201.0, 0.0) },
        ];
        assert_eq!([winner(PeerRule::Dynamo, views), winner(PeerRule::Lmetric, views)], [1, 0]);
    }
}
