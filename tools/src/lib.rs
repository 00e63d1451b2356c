//! The load generator, trace replay and the fleet simulator.

pub mod bench;
mod flags;
pub mod modelled;
pub mod plot;
pub mod simulate;
pub mod stats;
pub mod workload;
