//! The sums that are kept of requests. They only grow, and those of several proxies can be added.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::telemetry::{RefusalReason, RequestRecord};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct UsageCounts {
    /// Requests that have ended in any way, the refused ones included.
    pub requests: u64,
    /// Those whose tokens the proxy had to estimate.
    pub estimated_requests: u64,
    pub refusals: BTreeMap<RefusalReason, u64>,
    /// Cached tokens are part of these.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

impl UsageCounts {
    /// `None` for a request that is no use of the fleet, or that has no valid key to count under.
    pub(super) fn of(record: &RequestRecord) -> Option<Self> {
        let is_keyless = record.attempts == 0 && record.status == Some(401);
        let runs_model = record.route.is_some_and(|route| route.counts_as_load()) && !is_keyless;
        let tokens = record.tokens();
        (runs_model || record.refusal.is_some()).then(|| Self {
            requests: 1,
            estimated_requests: tokens.is_estimate().into(),
            refusals: record.refusal.map_or_else(BTreeMap::new, |reason| [(reason, 1)].into()),
            prompt_tokens: tokens.prompt,
            cached_tokens: tokens.cached,
            output_tokens: tokens.output,
        })
    }

    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.estimated_requests += other.estimated_requests;
        for (reason, count) in &other.refusals {
            *self.refusals.entry(*reason).or_default() += count;
        }
        // An upstream may report any number.
        self.prompt_tokens = self.prompt_tokens.saturating_add(other.prompt_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(other.cached_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
    }

    pub fn refused(&self) -> u64 {
        self.refusals.values().sum()
    }

    pub fn total_tokens(&self) -> u64 {
        self.prompt_tokens.saturating_add(self.output_tokens)
    }
}
