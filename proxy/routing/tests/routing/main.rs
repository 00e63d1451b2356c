//! The router on a virtual clock, and the balancer under real threads.

mod balancer;
mod blame;
mod choosing;
mod delay;
mod frozen;
mod harness;
mod health;
mod holding;
mod models;
mod prefix;
mod properties;
mod quarantine;
mod queue;
mod reports;
mod retries;
mod taught;
