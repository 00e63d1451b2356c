//! Each upstream's load: this proxy's exact count, plus an estimate of what others sent it.

mod correlation;
mod fanout;
mod readings;
mod reports;
mod table;

pub use readings::{EngineGauges, PollStart};
pub(crate) use readings::{OwnLoad, RequestCounts};
pub(crate) use reports::LoadReports;
pub(crate) use table::{LoadTable, UpstreamLoad};
