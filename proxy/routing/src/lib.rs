//! Routing decisions, without I/O.
//!
//! [`Router`] is a synchronous state machine: events and the time go in, decisions come out. The
//! simulator and the property tests drive it on a virtual clock. [`Balancer`] puts it behind a lock
//! and a real clock for the server, where a request's count is owned by its [`Lease`].

mod balancer;
mod delay;
mod exclusions;
mod fanout;
mod health;
mod herding;
mod pools;
pub mod prefix;
mod queue;
mod reports;
mod request;
mod retry;
mod router;
mod settings;
mod silence;
mod standings;
mod status;
mod streak;
mod upstream;

pub use balancer::{Balancer, Lease, Ticket};
pub use health::ProbeResult;
pub use pools::ANY_MODEL;
pub use prefix::Fingerprint;
pub use reports::{EngineGauges, PollStart};
pub use request::{
    Failure, Fault, Outcome, Placement, PlacementReason, Refusal, RequestId, RoutingRequest,
    TokenUsage,
};
pub use router::{Decision, Router};
pub use settings::{PolicyKind, RouterSettings, UpstreamSpec};
pub use status::{FleetSnapshot, UpstreamEstimates, UpstreamState, UpstreamStatus};
pub use upstream::UpstreamId;

/// A span of time, or a moment counted from any fixed start.
pub type Seconds = f64;

pub use {EngineGauges as Gauges, TokenUsage as Usage, UpstreamState as State};
pub use {FleetSnapshot as Snapshot, RoutingRequest as Request}; // RENAME // RENAME
#[allow(non_upper_case_globals)]
impl Fault {
    pub const Died: Self = Self::Disconnected; // RENAME
    pub const Unserved: Self = Self::Unsupported; // RENAME
}
#[allow(non_upper_case_globals)]
impl Refusal {
    pub const GaveUp: Self = Self::RetriesExhausted; // RENAME
    pub const Lethal: Self = Self::PoisonRequest; // RENAME
}
