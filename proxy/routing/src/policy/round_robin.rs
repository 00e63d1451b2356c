//! The `round_robin` policy: weighted round robin, by stride scheduling.

use super::{PlacementReason, Policy, PolicyKind, UpstreamChoice};
use crate::Seconds;
use crate::candidates::Candidates;

#[derive(Debug, Default)]
pub(super) struct RoundRobin;

impl Policy for RoundRobin {
    fn choose(&mut self, candidates: &Candidates, _: Seconds) -> Option<UpstreamChoice> {
        // With equal costs, the upstream whose turn is next wins.
        let slot = candidates.cheapest(|_| 0.0)?;
        Some(UpstreamChoice { slot, reason: PlacementReason::Policy(PolicyKind::RoundRobin) })
    }

    fn always_strides(&self) -> bool {
        true
    }
}
