//! Streams that outlive their connection to one of our own replicas, or the replica itself.

#[path = "../../replica/resume/checkpoint.rs"]
mod checkpoint;
mod cut;
mod cutter;
mod killed;
#[path = "../../replica/resume/kinds.rs"]
mod kinds;
mod usage;
