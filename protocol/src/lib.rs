//! What the proxy and the replica both speak: routes, keys, errors, the load report, server-sent
//! events and JSON.

mod billing;
mod error;
#[doc(hidden)]
pub mod fuzz;
pub mod header;
pub mod json;
mod keys;
pub mod lax;
mod load;
mod priority;
pub mod resume;
mod route;
pub mod sse;
pub mod stored;

pub use billing::is_billing_header;
pub use error::{ApiError, ErrorShape};
pub use keys::{ApiKeys, bearer_token, stable_hash};
pub use load::LoadReport;
pub use priority::Priority;
pub use route::Route;

/// `bytes` without a leading UTF-8 byte order mark, which Python's JSON parser also ignores.
pub fn strip_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}
