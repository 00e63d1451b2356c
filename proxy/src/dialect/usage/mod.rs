//! The token counts in a response: reading them, asking a stream for them, and hiding them again from
//! a client that did not ask.

mod fields;
mod filter;
mod option;
mod scanner;
mod stream;
#[cfg(test)]
mod tests;

pub use fields::UsageFields;
pub use filter::UsageFilter;
pub use option::{STREAM_OPTIONS, asking_for_usage};
pub use scanner::UsageScanner;
pub use stream::StreamCounts;
