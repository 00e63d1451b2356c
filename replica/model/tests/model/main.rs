//! The CPU back end and the checkpoint loader, against `transformers` and against bad input.

mod checkpoints;
mod hub;
mod hub_server;
mod reference;
mod steps;
mod support;
