//! A circuit breaker with slow start. An ejected upstream waits out an exponential backoff, then takes
//! one request at a time until one gets a response, and then warms up.

use crate::Seconds;

const FIRST_EJECTION: Seconds = 1.0;
const MAX_EJECTION: Seconds = 30.0;
/// An ejection that comes this long after the end of the last one starts the backoff afresh.
const BACKOFF_RESETS_AFTER: Seconds = 60.0;
pub(super) const WARM_UP: Seconds = 30.0;
const WARM_UP_DOUBLING: Seconds = 4.0;
const WARM_UP_FLOOR: u32 = 4;

#[derive(Debug, Default)]
pub(super) enum BreakerPhase {
    #[default]
    Normal,
    Ejected {
        since: Seconds,
        cause: String,
    },
    /// The breaker is half open. `since` is when the ejection began.
    OnTrial {
        since: Seconds,
    },
    WarmingUp {
        since: Seconds,
        responses: u32,
    },
}

#[derive(Debug, Default)]
pub(crate) struct CircuitBreaker {
    pub(super) phase: BreakerPhase,
    /// Requests that were placed during an ejection or a trial, and have no response yet.
    pub(super) trials: u32,
    ejections: u32,
    pub(super) ejected_until: Seconds,
}

impl CircuitBreaker {
    /// Ejects the upstream for the next step of the backoff, or for `at_least` if that is longer.
    pub fn eject(&mut self, cause: String, at_least: Seconds, now: Seconds) {
        if matches!(self.phase, BreakerPhase::Ejected { .. }) {
            return;
        }
        if now - self.ejected_until > BACKOFF_RESETS_AFTER {
            self.ejections = 0;
        }
        self.ejected_until = now + ejection_time(self.ejections).max(at_least);
        self.ejections = self.ejections.saturating_add(1);
        self.phase = BreakerPhase::Ejected { since: now, cause };
    }

    pub(super) fn cut_ejection_short(&mut self, now: Seconds) {
        self.ejected_until = self.ejected_until.min(now);
    }

    pub(super) fn reset(&mut self, warms_up: bool, now: Seconds) {
        self.phase = match warms_up {
            true => BreakerPhase::WarmingUp { since: now, responses: 0 },
            false => BreakerPhase::Normal,
        };
    }

    /// Whether a request placed now is a trial. If so, [`Self::end_trial`] must follow.
    pub fn begin_trial(&mut self) -> bool {
        let is_trial =
            matches!(self.phase, BreakerPhase::Ejected { .. } | BreakerPhase::OnTrial { .. });
        self.trials += u32::from(is_trial);
        is_trial
    }

    pub fn end_trial(&mut self) {
        self.trials -= 1;
    }

    /// A response ends an ejection only if its request was placed after the ejection began.
    pub(super) fn responded(&mut self, placed_at: Seconds, now: Seconds) {
        match &mut self.phase {
            BreakerPhase::Ejected { since, .. } | BreakerPhase::OnTrial { since }
                if placed_at > *since =>
            {
                self.reset(true, now);
            }
            BreakerPhase::WarmingUp { responses, .. } => *responses = responses.saturating_add(1),
            _ => {}
        }
    }

    pub(super) fn advance(&mut self, now: Seconds) {
        match self.phase {
            BreakerPhase::Ejected { since, .. } if now >= self.ejected_until => {
                self.phase = BreakerPhase::OnTrial { since };
            }
            BreakerPhase::WarmingUp { since, .. } if now - since >= WARM_UP => {
                self.reset(false, now)
            }
            _ => {}
        }
    }

    /// Whether the upstream is warming up and has its allowance in flight. The allowance grows with
    /// each response, as in TCP's slow start, and with time, for responses that take long.
    pub(super) fn is_at_allowance(&self, in_flight: u32, now: Seconds) -> bool {
        let BreakerPhase::WarmingUp { since, responses } = self.phase else { return false };
        let growth = ((now - since) / WARM_UP_DOUBLING).exp2();
        in_flight >= (f64::from(WARM_UP_FLOOR.saturating_add(responses)) * growth) as u32
    }
}

/// The length of an ejection that follows this many others.
pub(crate) fn ejection_time(earlier: u32) -> Seconds {
    (FIRST_EJECTION * f64::from(earlier).exp2()).min(MAX_EJECTION)
}
