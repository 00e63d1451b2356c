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
pub use health::Probe;
pub use pools::ANY_MODEL;
pub use prefix::Fingerprint;
pub use reports::{Gauges, Poll};
pub use request::{Basis, Failure, Fault, Outcome, Placement, Refusal, Request, RequestId, Usage};
pub use router::{Decision, Router};
pub use settings::{Policy, Settings, UpstreamSpec};
pub use status::{Learned, Snapshot, State, UpstreamStatus};
pub use upstream::UpstreamId;

/// A span of time, or a moment counted from any fixed start.
pub type Seconds = f64;
