//! Whether a failed request gets another attempt: limits for each request, and a retry budget for
//! the fleet.

use crate::upstream::UpstreamEntry;
use crate::{Fault, Refusal, Seconds, UpstreamId};

const MAX_BUSY_RESPONSES: u32 = 8;
pub(crate) const MAX_TOTAL_ATTEMPTS: u32 = 32;
/// After this many upstreams of one engine lack a route, the rest of them are taken to lack it too.
const MAX_UNSUPPORTED_PER_ENGINE: usize = 3;
/// A replay is found unfit only by generating, so few upstreams are asked.
const MAX_UNFIT_REPLAYS: u32 = 4;
/// A replay that breaks well short of the stream's end is probably a bystander, but not this often.
const MAX_EARLY_BREAKS: u32 = 6;
/// The wait before a busy upstream is tried again. It doubles with each busy response.
const FIRST_BACKOFF: Seconds = 0.1;
const MAX_BACKOFF: Seconds = 2.0;
/// Time for a probe to tell whether the upstream that broke a stream is gone.
const PROBED_WITHIN: Seconds = 1.5;

/// A token bucket that keeps retries from multiplying the load when the whole fleet fails.
#[derive(Debug)]
pub(crate) struct RetryBudget {
    retries: f64,
}

impl RetryBudget {
    const PER_REQUEST: f64 = 0.2;
    const PER_SECOND: f64 = 2.0;
    /// Time alone refills the bucket only this far.
    const RESERVE: f64 = 10.0;
    const MAX: f64 = 100.0;

    pub fn new() -> Self {
        Self { retries: Self::RESERVE }
    }

    pub fn admitted(&mut self) {
        self.retries = (self.retries + Self::PER_REQUEST).min(Self::MAX);
    }

    pub fn advance(&mut self, elapsed: Seconds) {
        self.retries =
            self.retries.max((self.retries + elapsed * Self::PER_SECOND).min(Self::RESERVE));
    }

    pub fn spend(&mut self) -> bool {
        let affordable = self.retries >= 1.0;
        self.retries -= f64::from(u8::from(affordable));
        affordable
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct RetryLimits {
    pub max_attempts: u32,
    /// How long a request that has lost an upstream may go on being refused as busy.
    pub max_busy_wait: Seconds,
    pub is_replay: bool,
}

/// How far a failed attempt took its request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AttemptProgress {
    Silent,
    /// A replay that stopped well short of what the client already had.
    Behind,
    /// A replay that stopped about where the client's stream had.
    Repeated,
    Advanced,
}

#[derive(Debug, Clone)]
pub(crate) struct TriedUpstream {
    pub upstream: UpstreamId,
    /// An upstream that has restarted since may be tried again.
    pub incarnation: u32,
    /// When the upstream may be tried again without a restart.
    pub until: Seconds,
}

impl TriedUpstream {
    pub fn is_of(&self, upstream: &UpstreamEntry) -> bool {
        (self.upstream, self.incarnation) == (upstream.id, upstream.health.liveness.incarnation)
    }
}

/// One request's failed attempts.
#[derive(Debug, Clone, Default)]
pub(crate) struct FailedAttempts {
    tried: Vec<TriedUpstream>,
    /// The engine of each upstream that lacked the route.
    unsupported_by: Vec<u8>,
    total: u32,
    /// The part of `total` that came before the client's latest output, and counts against no limit.
    forgiven: u32,
    /// The attempts that count against `max_attempts`.
    started: u32,
    unfit_replays: u32,
    early_breaks: u32,
    busy: u32,
    busy_since: Option<Seconds>,
    /// An upstream disconnected or froze under the request.
    was_interrupted: bool,
    /// An upstream has responded to the request with an error.
    pub got_error: bool,
    /// The request's last upstream went away, so it waits for one to come back.
    pub awaits_return: bool,
}

impl FailedAttempts {
    pub fn failed(&self) -> u32 {
        self.total
    }

    /// The history after an attempt has added to the client's stream, which may outlive any number of
    /// upstreams.
    pub fn afresh(&self) -> Self {
        Self { total: self.total, forgiven: self.total, ..Self::default() }
    }

    /// Whether the request must keep off `upstream` for now.
    pub fn avoids(&self, upstream: &UpstreamEntry) -> bool {
        self.tries_of(upstream).next().is_some()
    }

    /// Whether the request must keep off `upstream` until that restarts.
    pub fn rules_out(&self, upstream: &UpstreamEntry) -> bool {
        self.tries_of(upstream).any(|tried| tried.until.is_infinite())
    }

    pub fn rules_out_engine(&self, upstream: &UpstreamEntry) -> bool {
        let same = self.unsupported_by.iter().filter(|&&engine| upstream.engine == Some(engine));
        same.count() >= MAX_UNSUPPORTED_PER_ENGINE
    }

    fn tries_of(&self, upstream: &UpstreamEntry) -> impl Iterator<Item = &TriedUpstream> {
        self.tried.iter().filter(|tried| tried.is_of(upstream))
    }

    pub fn advance(&mut self, now: Seconds) {
        self.tried.retain(|tried| now < tried.until);
    }

    pub fn record(
        &mut self,
        upstream: &UpstreamEntry,
        incarnation: u32,
        fault: Fault,
        progress: AttemptProgress,
        limits: RetryLimits,
        now: Seconds,
    ) -> Result<(), Refusal> {
        let mut until = Seconds::INFINITY;
        if progress == AttemptProgress::Advanced
            && matches!(fault, Fault::Disconnected | Fault::Frozen)
        {
            *self = self.afresh();
        }
        if progress != AttemptProgress::Silent && fault == Fault::Disconnected {
            until = now + PROBED_WITHIN;
        }
        // The client of an interrupted request has waited already, so the request is not refused
        // for want of room.
        let waits_for_room = fault == Fault::Busy && self.was_interrupted;
        if waits_for_room {
            until = now + (FIRST_BACKOFF * f64::from(self.busy).exp2()).min(MAX_BACKOFF);
        }
        self.tried.push(TriedUpstream { upstream: upstream.id, incarnation, until });
        self.total += u32::from(!waits_for_room);
        let keeps_waiting = self.awaits_return
            && (waits_for_room || matches!(fault, Fault::Unsupported | Fault::Unfit));
        self.awaits_return = keeps_waiting || upstream.health.liveness.is_absent();
        self.got_error |= matches!(fault, Fault::Error | Fault::Invalid);
        match fault {
            Fault::Connect | Fault::Invalid => {}
            Fault::Unfit => self.unfit_replays += u32::from(limits.is_replay),
            Fault::Unsupported => self.unsupported_by.extend(upstream.engine),
            Fault::Busy => self.busy += 1,
            Fault::Timeout | Fault::Error => self.started += 1,
            // A stream that crashed its upstream would crash each one that replays it, at the same token.
            _ if progress == AttemptProgress::Behind => self.early_breaks += 1,
            _ if progress == AttemptProgress::Repeated => self.started += 1,
            // Upstreams that go down one after another cost a request only one attempt.
            Fault::Disconnected | Fault::Frozen => {
                self.started += u32::from(!std::mem::replace(&mut self.was_interrupted, true));
            }
        }
        let is_spent = if waits_for_room {
            now - *self.busy_since.get_or_insert(now) >= limits.max_busy_wait
        } else {
            self.started >= limits.max_attempts
                || (fault == Fault::Busy && self.busy >= MAX_BUSY_RESPONSES)
                || self.unfit_replays >= MAX_UNFIT_REPLAYS
                || self.early_breaks >= MAX_EARLY_BREAKS
                || self.total - self.forgiven >= MAX_TOTAL_ATTEMPTS
        };
        if is_spent { Err(Refusal::RetriesExhausted) } else { Ok(()) }
    }
}
