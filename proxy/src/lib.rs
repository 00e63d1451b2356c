//! The load-aware reverse proxy.

pub mod admin;
pub mod config;
mod connector;
pub mod fleet;
mod gateway;
pub mod server;
mod telemetry;
