//! Compares each parser in this crate with a reference, on mutated input.
//!
//! `FUZZ_SECONDS=180 cargo test --test fuzz` runs each comparison for three minutes.

mod json;
mod sse;
