//! A modelled replica: the real scheduler, with a formula in place of the model.

mod cost;
mod realtime;
mod replica;
mod response;
mod resume;
mod server;
mod text;

pub use cost::{CostModel, H100_8B_KV_TOKENS, limits};
pub use replica::ModelledReplica;
pub use server::{Args, run};
pub use text::sampled_length;
