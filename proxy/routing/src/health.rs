//! Whether a replica should get requests, judged from probes and from real outcomes.

use crate::standings::Tier;
use crate::streak::Streak;
use crate::{Failure, Fault, Seconds, UpstreamState};

const FALSE_RETURNS_TO_EJECT: u32 = 3;
const STALLS_TO_DOUBT: u32 = 2;
/// Doubles with each ejection that follows within `FORGIVEN_AFTER` of the last one's end.
const FIRST_EJECTION: Seconds = 1.0;
const LONGEST_EJECTION: Seconds = 30.0;
const FORGIVEN_AFTER: Seconds = 60.0;
const BUSY_PAUSE: Seconds = 0.1;
const WARM_UP: Seconds = 30.0;
const WARM_UP_DOUBLING: Seconds = 4.0;
const WARM_UP_FLOOR: u32 = 4;

/// The result of one health probe. The text is the reason shown to the operator.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ProbeResult {
    Ready,
    /// It answered that it cannot serve (503).
    NotReady(String),
    /// Nothing listens there, or its name does not resolve.
    Unreachable(String),
    /// Discovery says that it must get no requests, so it is not probed.
    Withheld(String),
    /// The probe timed out or got an answer that says nothing.
    Stalled(String),
}

#[derive(Debug, Default)]
enum Reach {
    #[default]
    Unprobed,
    Up,
    /// A connection broke, and no probe has told since whether the replica died. It keeps its
    /// traffic, since a bad request can break its own connection.
    Unconfirmed,
    Stalled(String),
    /// It was serving and now only its probe says otherwise.
    Unready(String),
    Down(String),
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Normal,
    Ejected {
        since: Seconds,
        cause: String,
    },
    /// One request at a time, until one is answered.
    OnTrial {
        since: Seconds,
    },
    WarmingUp {
        since: Seconds,
        answers: u32,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    reach: Reach,
    phase: Phase,
    stalls: u32,
    last_probe: Option<(ProbeResult, Seconds)>,
    /// The value of `stalls` at its first answer since its probes began to stall.
    answered_at_stall: Option<u32>,
    /// When it last went down after serving.
    pub lost_at: Option<Seconds>,
    /// Before its last probe.
    was_between_lives: bool,
    /// Unanswered requests that it was sent while ejected or on trial.
    trials: u32,
    pub streak: Streak,
    /// Its last request was answered.
    pub is_proven: bool,
    /// When it first died under a request, if it has answered none since.
    died_at: Option<Seconds>,
    /// Times in a row that a request could not connect although the last probe had passed.
    false_returns: u32,
    ejections: u32,
    ejected_until: Seconds,
    busy_until: Option<Seconds>,
    /// Goes up each time it comes back from being down.
    pub life: u32,
}

impl Health {
    /// A replica that joins a fleet at work warms up; those that start together need not.
    pub fn probed(&mut self, probe: ProbeResult, fleet_at_work: bool, now: Seconds) {
        self.stalls = if matches!(probe, ProbeResult::Stalled(_)) {
            self.stalls.saturating_add(1)
        } else {
            0
        };
        self.answered_at_stall.take_if(|_| self.stalls == 0);
        self.last_probe = Some((probe.clone(), now));
        self.was_between_lives = self.is_between_lives();
        self.reach = match (probe, &self.reach) {
            (ProbeResult::Ready, _) if self.was_between_lives => {
                self.begin_life(fleet_at_work, now);
                Reach::Up
            }
            (ProbeResult::Ready, Reach::Stalled(_)) => {
                self.ejected_until = self.ejected_until.min(now);
                Reach::Up
            }
            (ProbeResult::Ready, _) => Reach::Up,
            (ProbeResult::Stalled(_), Reach::Up) if self.stalls < STALLS_TO_DOUBT => Reach::Up,
            (ProbeResult::Stalled(why), _) => Reach::Stalled(why),
            (ProbeResult::NotReady(why), Reach::Up | Reach::Unready(_)) => Reach::Unready(why),
            (
                ProbeResult::NotReady(why)
                | ProbeResult::Unreachable(why)
                | ProbeResult::Withheld(why),
                _,
            ) => Reach::Down(why),
        };
        if !self.was_between_lives && self.is_between_lives() {
            self.lost_at = Some(now);
        }
    }

    /// What was known of it is stale, as nobody has been probing it.
    pub fn await_probe(&mut self) {
        self.reach = Reach::Unprobed;
    }

    fn begin_life(&mut self, warm_up: bool, now: Seconds) {
        self.life += 1;
        self.died_at = None;
        self.streak.end();
        self.phase =
            if warm_up { Phase::WarmingUp { since: now, answers: 0 } } else { Phase::Normal };
        if self.false_returns >= FALSE_RETURNS_TO_EJECT {
            self.eject("its probes pass, but requests cannot connect".into(), FIRST_EJECTION, now);
        }
    }

    /// Whether a request placed now is a trial. If so, `end_trial` must follow.
    pub fn begin_trial(&mut self) -> bool {
        let is_trial = matches!(self.phase, Phase::Ejected { .. } | Phase::OnTrial { .. });
        self.trials += u32::from(is_trial);
        is_trial
    }

    pub fn end_trial(&mut self) {
        self.trials -= 1;
    }

    /// A request placed at `placed_at` got its first token or its whole answer.
    pub fn answered(&mut self, placed_at: Seconds, now: Seconds) {
        (self.is_proven, self.died_at) = (true, None);
        if self.stalls > 0 {
            self.answered_at_stall.get_or_insert(self.stalls);
        }
        match &mut self.phase {
            Phase::Ejected { since, .. } | Phase::OnTrial { since } if placed_at > *since => {
                self.phase = Phase::WarmingUp { since: now, answers: 0 };
            }
            Phase::WarmingUp { answers, .. } => *answers = answers.saturating_add(1),
            _ => {}
        }
    }

    pub fn succeeded(&mut self) {
        self.streak.end();
        self.false_returns = 0;
        self.busy_until = None;
    }

    /// What a failure shows whoever caused it.
    pub fn failed(&mut self, failure: &Failure, now: Seconds) {
        if failure.fault == Fault::Connect && !self.is_between_lives() {
            self.lost_at = Some(now);
        }
        match (failure.fault, &mut self.reach) {
            (Fault::Unsupported, _) => return,
            (Fault::Connect, reach) => {
                self.false_returns =
                    self.false_returns.saturating_add(matches!(reach, Reach::Up).into());
                self.reach = Reach::Down(failure.detail.clone());
            }
            (_, Reach::Unready(why)) => self.reach = Reach::Down(std::mem::take(why)),
            (Fault::Disconnected, Reach::Up) => self.reach = Reach::Unconfirmed,
            _ => {}
        }
        if failure.fault == Fault::Disconnected {
            self.died_at.get_or_insert(now);
        }
        match failure.fault {
            Fault::Busy => self.busy_until = Some(now + BUSY_PAUSE),
            _ => self.is_proven = false,
        }
    }

    /// The failure is known to be the replica's.
    pub fn blame(&mut self, failure: &Failure, now: Seconds) {
        if self.streak.add_confirmed() || matches!(self.phase, Phase::OnTrial { .. }) {
            self.eject_for(failure, now);
        }
    }

    pub fn eject_for(&mut self, failure: &Failure, now: Seconds) {
        self.eject(format!("requests keep failing: {}", failure.detail), FIRST_EJECTION, now);
    }

    pub fn eject(&mut self, cause: String, at_least: Seconds, now: Seconds) {
        if matches!(self.phase, Phase::Ejected { .. }) {
            return;
        }
        if now - self.ejected_until > FORGIVEN_AFTER {
            self.ejections = 0;
        }
        self.ejected_until = now + backoff(self.ejections).max(at_least);
        self.ejections = self.ejections.saturating_add(1);
        self.phase = Phase::Ejected { since: now, cause };
    }

    pub fn advance(&mut self, now: Seconds) {
        self.busy_until = self.busy_until.filter(|&until| now < until);
        match self.phase {
            Phase::Ejected { since, .. } if now >= self.ejected_until => {
                self.phase = Phase::OnTrial { since }
            }
            Phase::WarmingUp { since, .. } if now - since >= WARM_UP => self.phase = Phase::Normal,
            _ => {}
        }
    }

    /// Whether it is away and may come back, as during a restart.
    pub fn is_absent(&self) -> bool {
        !matches!(self.reach, Reach::Up | Reach::Stalled(_))
    }

    /// Whether the next probe that passes begins a new life. Probes may stall while a server starts.
    pub fn is_between_lives(&self) -> bool {
        match self.reach {
            Reach::Unprobed | Reach::Unready(_) | Reach::Down(_) => true,
            Reach::Stalled(_) => self.was_between_lives,
            Reach::Up | Reach::Unconfirmed => false,
        }
    }

    pub fn is_down(&self) -> bool {
        matches!(self.reach, Reach::Unprobed | Reach::Down(_))
    }

    pub fn probes_stall(&self) -> bool {
        matches!(self.reach, Reach::Stalled(_))
    }

    /// Whether it has answered a request between two probes that stalled.
    pub fn works_despite_probes(&self) -> bool {
        self.answered_at_stall.is_some_and(|stalls| self.stalls > stalls)
    }

    /// Whether a probe has passed since `moment`, with no sign that it went down around then.
    pub fn has_survived(&self, moment: Seconds) -> bool {
        matches!(self.last_probe, Some((ProbeResult::Ready, at)) if at > moment)
            && self.lost_at.is_none_or(|at| at < moment - 1.0)
    }

    pub fn had_died_before(&self, moment: Seconds) -> bool {
        self.died_at.is_some_and(|at| at < moment)
    }

    pub fn is_unreachable(&self) -> bool {
        matches!(self.last_probe, Some((ProbeResult::Unreachable(_) | ProbeResult::Withheld(_), _)))
    }

    pub fn is_withheld(&self) -> bool {
        matches!(self.last_probe, Some((ProbeResult::Withheld(_), _)))
    }

    pub fn tier(&self, in_flight: u32, now: Seconds) -> Tier {
        match (&self.reach, &self.phase) {
            (Reach::Unprobed | Reach::Down(_), _) => Tier::Out,
            (Reach::Stalled(_) | Reach::Unready(_), _) | (_, Phase::Ejected { .. }) => {
                Tier::LastResort
            }
            (_, Phase::OnTrial { .. }) if self.trials > 0 || self.streak.has_pending() => {
                Tier::LastResort
            }
            _ if self.busy_until.is_some() => Tier::Full,
            _ if self.streak.may_eject() => Tier::Overflow,
            (_, &Phase::WarmingUp { since, answers })
                if in_flight >= allowance(answers, now - since) =>
            {
                Tier::Overflow
            }
            _ => Tier::Preferred,
        }
    }

    pub fn describe(&self, now: Seconds) -> (UpstreamState, String) {
        match (&self.reach, &self.phase) {
            (Reach::Unprobed, _) => (UpstreamState::Starting, "not probed yet".into()),
            (Reach::Down(why), _) if self.life == 0 => (UpstreamState::Starting, why.clone()),
            (Reach::Down(why) | Reach::Unready(why), _) => (UpstreamState::Down, why.clone()),
            (_, Phase::Ejected { cause, .. }) => (
                UpstreamState::Ejected,
                format!(
                    "{cause}; next trial in {:.0} s",
                    (self.ejected_until - now).max(0.0).ceil()
                ),
            ),
            (Reach::Stalled(why), _) => {
                (UpstreamState::Suspect, format!("{why}; used only if no other is healthy"))
            }
            _ if self.streak.may_eject() => (
                UpstreamState::Suspect,
                "its last requests failed, and are being tried on other replicas".into(),
            ),
            (_, Phase::OnTrial { .. }) => (
                UpstreamState::Warming,
                "back from ejection: one request at a time until one is answered".into(),
            ),
            _ if self.busy_until.is_some() => {
                (UpstreamState::Busy, "it just answered 429 or 503".into())
            }
            (_, &Phase::WarmingUp { since, .. }) => (
                UpstreamState::Warming,
                format!(
                    "new or just back: its share of requests grows for another {:.0} s",
                    (since + WARM_UP - now).max(0.0).ceil()
                ),
            ),
            (_, Phase::Normal) => (UpstreamState::Ready, "serving".into()),
        }
    }
}

/// How long to keep requests away, when that has been done this many times before.
pub(crate) fn backoff(times: u32) -> Seconds {
    (FIRST_EJECTION * f64::from(times).exp2()).min(LONGEST_EJECTION)
}

/// Grows with each answer, like TCP's slow start, and with time for answers that take long.
fn allowance(answers: u32, age: Seconds) -> u32 {
    (f64::from(WARM_UP_FLOOR.saturating_add(answers)) * (age / WARM_UP_DOUBLING).exp2()) as u32
}
