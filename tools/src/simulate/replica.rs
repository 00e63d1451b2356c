//! A modelled replica on the virtual clock, with the counts that its load reports need.

use plimsoll_scheduler::SchedulerConfig;

use super::scenario::Scenario;
use crate::modelled::{ModelledReplica, limits};

pub(super) const BLOCK_TOKENS: usize = 64;

pub(super) struct SimulatedReplica {
    /// Each sequence carries its request's number.
    pub engine: ModelledReplica<usize>,
    pub is_stepping: bool,
    pub push_is_due: bool,
    pub load: usize,
    pub load_by_proxy: Vec<u32>,
}

impl SimulatedReplica {
    pub fn new(scenario: &Scenario, index: usize) -> Self {
        let config = SchedulerConfig {
            max_running: scenario.max_running,
            ..limits(scenario.kv_tokens, BLOCK_TOKENS)
        };
        let slowness = if index % 2 == 1 { scenario.slow_half } else { 1.0 };
        Self {
            engine: ModelledReplica::new(config, scenario.cost.slowed(slowness)),
            is_stepping: false,
            push_is_due: false,
            load: 0,
            load_by_proxy: vec![0; scenario.proxies],
        }
    }
}
