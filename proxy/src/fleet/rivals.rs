//! Whether it matters which replica gets a request whose model is unknown.

use std::collections::BTreeSet;

use plimsoll_routing::ANY_MODEL;

use super::{Engine, Fleet};

const MOST_NAMED: usize = 20;

impl Fleet {
    /// Some of the models that upstreams of these engines list, unless one is on all their lists.
    pub fn rival_models(&self, is_candidate: impl Fn(Engine) -> bool) -> Option<Vec<String>> {
        let roster = self.roster.lock();
        let upstreams = roster.probers().map(|prober| &prober.upstream);
        let candidates = upstreams.filter(|upstream| is_candidate(upstream.engine()));
        let mut lists: Vec<_> = candidates.filter_map(|upstream| upstream.models()).collect();
        lists.retain_mut(|list| {
            list.retain(|name| name != ANY_MODEL);
            !list.is_empty()
        });
        let is_common = |model| lists.iter().all(|list| list.contains(model));
        if lists.first()?.iter().any(is_common) {
            return None;
        }
        let names: BTreeSet<_> = lists.into_iter().flatten().collect();
        Some(names.into_iter().take(MOST_NAMED).collect())
    }
}
