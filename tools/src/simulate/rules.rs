//! The rules that can be compared: Plimsoll's policies, and its peers' with their defaults.
//!
//! n is a replica's requests in flight, P its uncached prompt tokens still waiting for a first
//! token, and u this request's uncached tokens there. Peers are given what Plimsoll has to learn:
//! exact token counts, each cache's real size, and engine gauges with no delay.

use plimsoll_routing::prefix::{PrefixIndex, PrefixMatch};
use plimsoll_routing::{Fingerprint, PolicyKind};
use plimsoll_scheduler::Stats;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Rule {
    /// Plimsoll's, which prices delay and holds requests
    LeastDelay,
    /// Plimsoll's default
    LeastLoaded,
    /// Plimsoll's
    RoundRobin,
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

impl Rule {
    pub const PEERS: [Self; 6] = [
        Self::Lmetric,
        Self::LlmdSticky,
        Self::Dynamo,
        Self::LlmdWeighted,
        Self::Sglang,
        Self::Leastconn,
    ];

    /// `None` for a peer's rule.
    pub fn policy(self) -> Option<PolicyKind> {
        match self {
            Self::LeastDelay => Some(PolicyKind::LeastDelay),
            Self::LeastLoaded => Some(PolicyKind::LeastLoaded),
            Self::RoundRobin => Some(PolicyKind::RoundRobin),
            _ => None,
        }
    }

    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self)
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default()
    }
}

const SGLANG_IMBALANCE: f64 = 64.0;
const SGLANG_IMBALANCE_RATIO: f64 = 1.5;
const SGLANG_MATCH: f64 = 0.3;
const STICKY_MATCH: f64 = 0.8;
const STICKY_SECONDS_BEHIND: f64 = 18.0;

/// One replica, as a rule sees it for one request.
#[derive(Debug, Clone, Copy, Default)]
struct View {
    /// n
    requests: f64,
    /// P + u
    prefill: f64,
    matched_share: f64,
    /// Tokens in use once this request is added.
    kv_tokens: f64,
    engine_queue: f64,
    kv_usage: f64,
}

/// Each replica's cost under `rule`; the least wins.
fn costs(rule: Rule, views: &[View], prefill_tokens_per_second: f64) -> Vec<f64> {
    let least =
        |field: &dyn Fn(&View) -> f64| views.iter().map(field).fold(f64::INFINITY, f64::min);
    let most =
        |field: &dyn Fn(&View) -> f64| views.iter().map(field).fold(f64::NEG_INFINITY, f64::max);
    let each = |cost: &dyn Fn(&View) -> f64| views.iter().map(cost).collect();
    match rule {
        Rule::Sglang => {
            let (min, max) = (least(&|view| view.requests), most(&|view| view.requests));
            let is_unbalanced = max - min > SGLANG_IMBALANCE && max > SGLANG_IMBALANCE_RATIO * min;
            let follows_cache = !is_unbalanced && most(&|view| view.matched_share) > SGLANG_MATCH;
            each(&|view| if follows_cache { -view.matched_share } else { view.requests })
        }
        Rule::LlmdWeighted => {
            let (min, max) = (least(&|view| view.engine_queue), most(&|view| view.engine_queue));
            let queue =
                |view: &View| if max > min { (max - view.engine_queue) / (max - min) } else { 1.0 };
            each(&|view| {
                -(3.0 * view.matched_share + 2.0 * queue(view) + 2.0 * (1.0 - view.kv_usage))
            })
        }
        Rule::LlmdSticky => {
            let sticky = |view: &View| {
                if view.matched_share >= STICKY_MATCH { view.prefill } else { f64::INFINITY }
            };
            let behind = (least(&sticky) - least(&|view| view.prefill)) / prefill_tokens_per_second;
            each(&|view| if behind <= STICKY_SECONDS_BEHIND { sticky(view) } else { view.prefill })
        }
        Rule::Dynamo => each(&|view| view.prefill + view.kv_tokens),
        Rule::Lmetric => each(&|view| view.prefill * (view.requests + 1.0)),
        _ => each(&|view| view.requests),
    }
}

/// A request that a peer's router has placed.
#[derive(Debug)]
pub(super) struct Placed {
    pub replica: usize,
    prompt: Fingerprint,
    uncached: u32,
}

/// A router that picks a replica the moment a request arrives.
pub(super) struct Peer {
    rule: Rule,
    index: PrefixIndex,
    kv_tokens: u64,
    prefill_tokens_per_second: f64,
    requests: Vec<u32>,
    prefill: Vec<u64>,
    random: Xoshiro256PlusPlus,
}

impl Peer {
    pub fn new(
        rule: Rule,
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
    pub fn place(&mut self, prompt: Fingerprint, mut engine: impl FnMut(usize) -> Stats) -> Placed {
        let mut matches = vec![PrefixMatch::default(); self.requests.len()];
        self.index.look_up(&prompt, &mut matches);
        let length = f64::from(prompt.length());
        let view = |(replica, found): (usize, &PrefixMatch)| {
            let stats = (self.rule == Rule::LlmdWeighted).then(|| engine(replica));
            View {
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
        Placed { replica, prompt, uncached }
    }

    pub fn first_token(&mut self, placed: &Placed) {
        self.prefill[placed.replica] -= u64::from(placed.uncached);
    }

    pub fn finish(&mut self, placed: &Placed, answer_tokens: u32) {
        self.requests[placed.replica] -= 1;
        self.index.release(placed.replica, &placed.prompt, answer_tokens, 0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winner(rule: Rule, views: [View; 2]) -> usize {
        let costs = costs(rule, &views, 1000.0);
        assert_ne!(costs[0], costs[1]);
        usize::from(costs[1] < costs[0])
    }

    fn view(requests: f64, prefill: f64, matched_share: f64) -> View {
        View { requests, prefill, matched_share, ..View::default() }
    }

    #[test]
    fn sglang_follows_a_match_over_30_percent_until_the_fleet_is_out_of_balance() {
        let against_idle = |requests, matched| {
            winner(Rule::Sglang, [view(0.0, 0.0, 0.0), view(requests, 0.0, matched)])
        };
        assert_eq!(
            [against_idle(64.0, 0.31), against_idle(65.0, 0.9), against_idle(1.0, 0.3)],
            [1, 0, 0]
        );
        assert_eq!(winner(Rule::Sglang, [view(200.0, 0.0, 0.0), view(300.0, 0.0, 0.9)]), 1);
    }

    #[test]
    fn llm_d_sticks_to_a_match_of_80_percent_until_it_is_18_seconds_behind() {
        let against_idle = |prefill, matched| {
            winner(Rule::LlmdSticky, [view(0.0, 1000.0, 0.0), view(0.0, prefill, matched)])
        };
        assert_eq!(
            [against_idle(19_000.0, 0.8), against_idle(19_001.0, 0.8), against_idle(1001.0, 0.79)],
            [1, 0, 0]
        );
    }

    #[test]
    fn llm_d_weighs_match_queue_and_kv_use_as_three_two_and_two() {
        let busy =
            |matched, kv_usage| View { engine_queue: 9.0, kv_usage, ..view(0.0, 0.0, matched) };
        let against_idle = |view| winner(Rule::LlmdWeighted, [View::default(), view]);
        assert_eq!(
            [busy(0.7, 0.0), busy(0.6, 0.0), busy(1.0, 0.4), busy(1.0, 0.6)].map(against_idle),
            [1, 0, 1, 0]
        );
    }

    #[test]
    fn dynamo_adds_and_lmetric_multiplies() {
        let views = [
            View { kv_tokens: 500.0, ..view(1.0, 100.0, 0.0) },
            View { kv_tokens: 100.0, ..view(0.0, 201.0, 0.0) },
        ];
        assert_eq!([winner(Rule::Dynamo, views), winner(Rule::Lmetric, views)], [1, 0]);
    }
}
