//! The router's tables of upstreams, all indexed by slot.

use slab::Slab;

use crate::health::Tier;
use crate::load::LoadTable;
use crate::pools::ModelPools;
use crate::upstream::UpstreamEntry;
use crate::{Seconds, UpstreamId};

#[derive(Debug)]
pub(crate) struct FleetState {
    pub upstreams: Slab<UpstreamEntry>,
    /// A compact copy of what a choice reads of `upstreams`, kept current by [`Self::update_load`].
    pub loads: LoadTable,
    pub pools: ModelPools,
    pub mean_weight: f32,
}

impl FleetState {
    pub fn new() -> Self {
        let (loads, pools) = Default::default();
        Self { upstreams: Slab::new(), loads, pools, mean_weight: 1.0 }
    }

    /// `None` once the upstream has been forgotten.
    pub fn slot_of(&self, id: UpstreamId) -> Option<usize> {
        self.upstreams.get(id.slot).filter(|upstream| upstream.id == id).map(|_| id.slot)
    }

    pub fn tier(&self, slot: usize) -> Tier {
        self.loads.tier(slot)
    }

    pub fn update_load(&mut self, slot: usize, now: Seconds) {
        self.loads.update(slot, self.upstreams[slot].load(now));
    }

    /// The upstream's weight as a multiple of the fleet's mean.
    pub fn relative_weight(&self, slot: usize) -> f32 {
        self.upstreams[slot].spec.weight as f32 / self.mean_weight
    }
}
