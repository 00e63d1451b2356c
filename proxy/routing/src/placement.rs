//! Where a request went and why, as the dashboard explains it.

use std::fmt;

use crate::{PlacementReason, Seconds};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Placement {
    pub reason: PlacementReason,
    /// The upstream's load before this request, ours and others'.
    pub load: f32,
    /// Time spent in the proxy's queue before this attempt.
    pub waited: Seconds,
    /// The attempt's number, counting from 1.
    pub attempt: u32,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason {
            PlacementReason::Policy(kind) => f.write_str(kind.reason())?,
            PlacementReason::LeastDelay { cached_share, first_token_in } => {
                write!(
                    f,
                    "least delay: {:.0}% cached, first token expected in {first_token_in:.2} s",
                    cached_share * 100.0
                )?;
            }
            PlacementReason::Pinned => f.write_str("holds the previous response")?,
            PlacementReason::LastResort => f.write_str("no healthy replica was left")?,
        }
        write!(f, " (load {:.0})", self.load)?;
        if self.waited >= 0.005 {
            write!(f, ", after {:.2} s in the queue", self.waited)?;
        }
        if self.attempt > 1 {
            write!(f, ", attempt {}", self.attempt)?;
        }
        Ok(())
    }
}
