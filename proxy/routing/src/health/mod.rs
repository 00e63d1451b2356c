//! Whether an upstream should get requests. [`Health`] joins active checks (`liveness`) with passive
//! outlier detection (`streak` and `breaker`) into one [`Tier`].

mod breaker;
mod exclusions;
mod liveness;
mod silence;
mod streak;
mod tier;

pub(crate) use breaker::ejection_time;
pub(crate) use exclusions::{Exclusions, RouteKey};
pub use liveness::ProbeResult;
pub(crate) use silence::{FreezeEvidence, SilenceDetector};
pub(crate) use streak::{AffectedKeys, StreakId};
pub(crate) use tier::Tier;

use crate::{Failure, Fault, Seconds, UpstreamState};
use breaker::{BreakerPhase, CircuitBreaker, WARM_UP};
use liveness::{Liveness, Reachability};
use streak::FailureStreak;

const FALSE_PASSES_TO_EJECT: u32 = 3;
/// How long an upstream counts as full after a 429 or a 503.
const BUSY_PAUSE: Seconds = 0.1;

#[derive(Debug, Default)]
pub(crate) struct Health {
    pub liveness: Liveness,
    pub breaker: CircuitBreaker,
    pub streak: FailureStreak,
    /// The upstream's last request got a response.
    pub is_proven: bool,
    busy_until: Option<Seconds>,
}

impl Health {
    /// An upstream that comes up while the fleet is at work warms up. Those that start together need not.
    pub fn probed(&mut self, probe: ProbeResult, fleet_at_work: bool, now: Seconds) {
        let passes = probe == ProbeResult::Ready;
        if passes && self.liveness.is_restarting() {
            self.streak.end();
            self.breaker.reset(fleet_at_work, now);
            if self.liveness.false_passes >= FALSE_PASSES_TO_EJECT {
                self.breaker.eject("its probes pass, but requests cannot connect".into(), 0.0, now);
            }
        } else if passes && self.liveness.probes_stall() {
            self.breaker.cut_ejection_short(now);
        }
        self.liveness.probed(probe, now);
    }

    /// A request placed at `placed_at` has got its first token, or its whole response.
    pub fn responded(&mut self, placed_at: Seconds, now: Seconds) {
        self.is_proven = true;
        self.liveness.responded();
        self.breaker.responded(placed_at, now);
    }

    pub fn succeeded(&mut self) {
        self.streak.end();
        self.liveness.false_passes = 0;
        self.busy_until = None;
    }

    /// Notes what a failure shows, whether the upstream or the request caused it.
    pub fn failed(&mut self, failure: &Failure, now: Seconds) {
        match failure.fault {
            Fault::Unsupported | Fault::Unfit => return,
            Fault::Busy => self.busy_until = Some(now + BUSY_PAUSE),
            _ => self.is_proven = false,
        }
        self.liveness.failed(failure, now);
    }

    /// Counts a failure that is known to be the upstream's fault.
    pub fn confirmed_failure(&mut self, failure: &Failure, now: Seconds) {
        if self.streak.add_confirmed() || matches!(self.breaker.phase, BreakerPhase::OnTrial { .. })
        {
            self.eject_for(failure, now);
        }
    }

    pub fn eject_for(&mut self, failure: &Failure, now: Seconds) {
        self.breaker.eject(format!("requests keep failing: {}", failure.detail), 0.0, now);
    }

    pub fn advance(&mut self, now: Seconds) {
        self.busy_until = self.busy_until.filter(|&until| now < until);
        self.breaker.advance(now);
    }

    pub fn tier(&self, in_flight: u32, now: Seconds) -> Tier {
        use {BreakerPhase::*, Reachability::*};
        match (&self.liveness.reach, &self.breaker.phase) {
            (Unprobed | Down(_), _) => Tier::Out,
            (Stalled(_) | Unready(_), _) | (_, Ejected { .. }) => Tier::LastResort,
            (_, OnTrial { .. }) if self.breaker.trials > 0 || self.streak.has_pending() => {
                Tier::LastResort
            }
            _ if self.busy_until.is_some() => Tier::Full,
            _ if self.streak.may_eject() || self.breaker.is_at_allowance(in_flight, now) => {
                Tier::Overflow
            }
            _ => Tier::Preferred,
        }
    }

    /// The state and the reason that the operator sees.
    pub fn describe(&self, now: Seconds) -> (UpstreamState, String) {
        use {BreakerPhase::*, Reachability::*, UpstreamState as State};
        let seconds_until = |moment: Seconds| (moment - now).max(0.0).ceil();
        match (&self.liveness.reach, &self.breaker.phase) {
            (Unprobed, _) => (State::Starting, "not probed yet".into()),
            (Down(why), _) if self.liveness.incarnation == 0 => (State::Starting, why.clone()),
            (Down(why) | Unready(why), _) => (State::Down, why.clone()),
            (_, Ejected { cause, .. }) => {
                let left = seconds_until(self.breaker.ejected_until);
                (State::Ejected, format!("{cause}; next trial in {left:.0} s"))
            }
            (Stalled(why), _) => {
                (State::Suspect, format!("{why}; used only if no other is healthy"))
            }
            _ if self.streak.may_eject() => {
                let why = "its last requests failed, and are being tried on other replicas";
                (State::Suspect, why.into())
            }
            (_, OnTrial { .. }) => {
                let why = "back from ejection: one request at a time until one is answered";
                (State::Warming, why.into())
            }
            _ if self.busy_until.is_some() => (State::Busy, "it just answered 429 or 503".into()),
            (_, &WarmingUp { since, .. }) => {
                let why = "new or just back: its share of requests grows for another";
                (State::Warming, format!("{why} {:.0} s", seconds_until(since + WARM_UP)))
            }
            (_, Normal) => (State::Ready, "serving".into()),
        }
    }
}
