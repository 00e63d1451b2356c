//! The `least_loaded` policy: weighted least connections, counting the load that others sent too.

use super::{PlacementReason, Policy, PolicyKind, UpstreamChoice};
use crate::Seconds;
use crate::candidates::Candidates;

#[derive(Debug, Default)]
pub(super) struct LeastLoaded;

impl Policy for LeastLoaded {
    fn choose(&mut self, candidates: &Candidates, _: Seconds) -> Option<UpstreamChoice> {
        let loads = candidates.loads();
        let least_with = |added| candidates.cheapest(|slot| loads.expected_per_weight(slot, added));
        let mut slot = least_with(0.0)?;
        if loads.weights_differ {
            // An idle upstream is the least loaded whatever its weight, but one of greater weight may
            // be the least loaded once this request is counted. Turns decide between the two.
            let after = least_with(1.0)?;
            if loads.turn(after) < loads.turn(slot) {
                slot = after;
            }
        }
        Some(UpstreamChoice { slot, reason: PlacementReason::Policy(PolicyKind::LeastLoaded) })
    }
}
