//! What the router keeps of one attempt's efforts to move, which `router/moves.rs` acts on.

use crate::retry::{MAX_TOTAL_ATTEMPTS, TriedUpstream};
use crate::tracked::OpenAttempt;
use crate::upstream::UpstreamEntry;
use crate::{ContinuationSpec, Fault, Seconds};

/// The wait before an upstream that was busy or failed is offered the same move again. It doubles with each refusal.
const FIRST_BACKOFF: Seconds = 0.5;
const MAX_BACKOFF: Seconds = 30.0;
/// The client's stream pauses during each try, so there is no other once the failed ones took this long.
const MAX_LOST_TIME: Seconds = 10.0;

#[derive(Debug, Default)]
pub(crate) struct MoveState {
    /// The attempt's upstream has said that it is shutting down.
    pub is_handed_back: bool,
    /// The last try failed, so the request is to be told when it has somewhere to go.
    pub awaits_target: bool,
    /// What the last try asked for.
    pub continuation: Option<ContinuationSpec>,
    refused_by: Vec<TriedUpstream>,
    refusals: u32,
    /// The refusals that cost their upstreams work, or that the request may have caused.
    failures: u32,
    lost_time: Seconds,
}

impl MoveState {
    /// Whether a request that is on `upstream` should move.
    pub fn is_wanted(&self, upstream: &UpstreamEntry) -> bool {
        self.is_handed_back || upstream.is_emptying()
    }

    /// Forgets the failed tries, when there is a new reason to move.
    pub fn start_afresh(&mut self) {
        let Self { is_handed_back, continuation, .. } = *self;
        *self = Self { is_handed_back, continuation, ..Self::default() };
    }

    /// Notes that the `attempt` on `target` did not take the request over.
    pub fn record(
        &mut self,
        target: &UpstreamEntry,
        attempt: OpenAttempt,
        fault: Fault,
        now: Seconds,
    ) {
        let incarnation = attempt.incarnation;
        self.lost_time += now - attempt.placed_at;
        let until = match fault {
            Fault::Unfit | Fault::Unsupported | Fault::Invalid => Seconds::INFINITY,
            _ => now + (FIRST_BACKOFF * f64::from(self.refusals).exp2()).min(MAX_BACKOFF),
        };
        self.refused_by.push(TriedUpstream { upstream: target.id, incarnation, until });
        self.refusals += 1;
        self.failures += u32::from(match fault {
            Fault::Disconnected | Fault::Timeout | Fault::Error | Fault::Frozen => true,
            Fault::Unfit => self.continuation.is_some_and(|it| it.is_replay),
            Fault::Connect | Fault::Invalid | Fault::Unsupported | Fault::Busy => false,
        });
    }

    pub fn avoids(&self, upstream: &UpstreamEntry, now: Seconds) -> bool {
        self.refused_by.iter().any(|tried| tried.is_of(upstream) && now < tried.until)
    }

    /// Whether the request has tried often enough, and must finish where it is.
    pub fn is_spent(&self, max_attempts: u32) -> bool {
        self.failures >= max_attempts
            || self.refusals >= MAX_TOTAL_ATTEMPTS
            || self.lost_time >= MAX_LOST_TIME
    }
}
