//! Whether a failed request gets another attempt.

use crate::upstream::Upstream;
use crate::{Fault, Refusal, RouterSettings, Seconds, UpstreamId};

const MOST_BUSY_ANSWERS: u32 = 8;
const MOST_ATTEMPTS_OF_ANY_KIND: u32 = 32;
/// After this many replicas of one engine lack a route, the rest of them are taken to lack it too.
const MOST_UNSERVED_BY_AN_ENGINE: usize = 3;
/// Doubles with each busy answer, up to the longest.
const FIRST_BACKOFF: Seconds = 0.1;
const LONGEST_BACKOFF: Seconds = 2.0;
/// Time for a probe to tell whether the replica that broke a stream is gone.
const PROBED_WITHIN: Seconds = 1.5;

/// Keeps retries from multiplying the load when the whole fleet fails: one for every five requests.
#[derive(Debug)]
pub(crate) struct Budget {
    retries: f64,
}

impl Budget {
    const PER_REQUEST: f64 = 0.2;
    const PER_SECOND: f64 = 2.0;
    /// Time alone refills it only this far.
    const RESERVE: f64 = 10.0;
    const MOST: f64 = 100.0;

    pub fn new() -> Self {
        Self { retries: Self::RESERVE }
    }

    pub fn admitted(&mut self) {
        self.retries = (self.retries + Self::PER_REQUEST).min(Self::MOST);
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

#[derive(Debug)]
struct Tried {
    upstream: UpstreamId,
    /// A replica that has restarted since may be tried again.
    life: u32,
    /// When it may be tried again without a restart.
    until: Seconds,
}

/// One request's failed attempts.
#[derive(Debug, Default)]
pub(crate) struct Attempts {
    tried: Vec<Tried>,
    /// The engine of each replica that lacked the route.
    unserved_by: Vec<u8>,
    total: u32,
    /// Those that count against `max_attempts`.
    started: u32,
    busy: u32,
    busy_since: Option<Seconds>,
    /// A replica died or froze under it.
    was_interrupted: bool,
    /// A replica has answered it with an error.
    pub drew_error: bool,
    /// Its last replica went away, so it waits for one to come back.
    pub awaits_return: bool,
}

impl Attempts {
    pub fn failed(&self) -> u32 {
        self.total
    }

    /// Whether it must keep off `upstream` for now.
    pub fn avoids(&self, upstream: &Upstream) -> bool {
        self.tries_of(upstream).next().is_some()
    }

    /// Whether it must keep off `upstream` until that restarts.
    pub fn rules_out(&self, upstream: &Upstream) -> bool {
        self.tries_of(upstream).any(|tried| tried.until.is_infinite())
    }

    pub fn rules_out_engine(&self, upstream: &Upstream) -> bool {
        let same = self.unserved_by.iter().filter(|&&engine| upstream.engine == Some(engine));
        same.count() >= MOST_UNSERVED_BY_AN_ENGINE
    }

    fn tries_of(&self, upstream: &Upstream) -> impl Iterator<Item = &Tried> {
        let key = (upstream.id, upstream.health.life);
        self.tried.iter().filter(move |tried| (tried.upstream, tried.life) == key)
    }

    pub fn advance(&mut self, now: Seconds) {
        self.tried.retain(|tried| now < tried.until);
    }

    pub fn record(
        &mut self,
        upstream: &Upstream,
        life: u32,
        fault: Fault,
        had_answered: bool,
        settings: &RouterSettings,
        now: Seconds,
    ) -> Result<(), Refusal> {
        let mut until = Seconds::INFINITY;
        if had_answered && matches!(fault, Fault::Disconnected | Fault::Frozen) {
            // A long stream may outlive any number of replicas.
            *self = Self { total: self.total, ..Self::default() };
            if fault == Fault::Disconnected {
                until = now + PROBED_WITHIN;
            }
        }
        // Its client has waited already, so it is not turned away for want of room.
        let waits_for_room = fault == Fault::Busy && self.was_interrupted;
        if waits_for_room {
            until = now + (FIRST_BACKOFF * f64::from(self.busy).exp2()).min(LONGEST_BACKOFF);
        }
        self.tried.push(Tried { upstream: upstream.id, life, until });
        self.total += u32::from(!waits_for_room);
        let keeps_waiting = self.awaits_return && (waits_for_room || fault == Fault::Unsupported);
        self.awaits_return = keeps_waiting || upstream.health.is_absent();
        self.drew_error |= matches!(fault, Fault::Error | Fault::Invalid);
        match fault {
            Fault::Connect | Fault::Invalid => {}
            Fault::Unsupported => self.unserved_by.extend(upstream.engine),
            Fault::Busy => self.busy += 1,
            Fault::Timeout | Fault::Error => self.started += 1,
            // Replicas that go one after another cost a request only one attempt.
            Fault::Disconnected | Fault::Frozen => {
                self.started += u32::from(!std::mem::replace(&mut self.was_interrupted, true));
            }
        }
        let is_spent = if waits_for_room {
            now - *self.busy_since.get_or_insert(now) >= settings.queue_timeout.as_secs_f64()
        } else {
            self.started >= settings.max_attempts
                || (fault == Fault::Busy && self.busy >= MOST_BUSY_ANSWERS)
                || self.total >= MOST_ATTEMPTS_OF_ANY_KIND
        };
        if is_spent { Err(Refusal::RetriesExhausted) } else { Ok(()) }
    }
}
