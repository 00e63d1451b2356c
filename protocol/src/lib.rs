//! What proxy and replica both speak: routes, keys, the load report, the error body and event framing.

mod error;
pub mod header;
mod keys;
pub mod lax;
mod load;
mod route;
pub mod skip;
pub mod sse;

pub use error::ApiError;
pub use keys::{ApiKeys, bearer_token, stable_hash};
pub use load::LoadReport;
pub use route::Route;
