//! Everything known about one replica.

use crate::exclusions::Exclusions;
use crate::health::Health;
use crate::pools::ModelKey;
use crate::reports::{Ours, Reports, Tally};
use crate::router::Isolated;
use crate::silence::Silence;
use crate::standings::Tier;
use crate::{EngineGauges, Seconds, UpstreamSpec, UpstreamState};

/// Never reused, so that a late probe of a removed replica cannot be taken for another's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct UpstreamId {
    pub(crate) serial: u64,
    pub(crate) slot: usize,
}

#[derive(Debug)]
pub(crate) struct Upstream {
    pub id: UpstreamId,
    pub spec: UpstreamSpec,
    /// `None` takes any model.
    pub models: Option<Vec<ModelKey>>,
    pub continues: bool,
    /// The same for replicas that run the same program. `None` if that is unknown.
    pub engine: Option<u8>,
    pub exclusions: Exclusions,
    pub draining: bool,
    /// No longer in the fleet, and kept only until its last request ends.
    pub removed: bool,
    pub tally: Tally,
    pub uncounted: u32,
    /// Requests in flight that have not had a byte yet.
    pub unanswered: u32,
    pub unanswered_bytes: u64,
    /// Requests in flight whose clients are not reading.
    pub paused: u32,
    pub failures: u64,
    pub health: Health,
    pub reports: Reports,
    pub silence: Silence,
    /// It was found frozen, and has shown no work since.
    pub is_frozen: bool,
    /// When it was last found to be both unreachable and silent.
    pub stranded_at: Option<Seconds>,
    pub isolated: Option<Isolated>,
    gauges: EngineGauges,
}

impl Upstream {
    pub fn new(id: UpstreamId, spec: UpstreamSpec) -> Self {
        Self {
            id,
            spec,
            models: None,
            continues: false,
            engine: None,
            exclusions: Exclusions::default(),
            draining: false,
            removed: false,
            tally: Tally::default(),
            uncounted: 0,
            unanswered: 0,
            unanswered_bytes: 0,
            paused: 0,
            failures: 0,
            health: Health::default(),
            reports: Reports::default(),
            silence: Silence::default(),
            is_frozen: false,
            stranded_at: None,
            isolated: None,
            gauges: EngineGauges::default(),
        }
    }

    pub fn in_flight(&self) -> u32 {
        (self.tally.placed - self.tally.ended) as u32
    }

    pub fn is_full(&self) -> bool {
        self.spec.max_in_flight.is_some_and(|cap| self.in_flight() >= cap)
    }

    pub fn tier(&self, now: Seconds) -> Tier {
        match self.health.tier(self.in_flight(), now) {
            _ if self.removed || self.draining => Tier::Out,
            Tier::Preferred | Tier::Overflow if self.is_full() => Tier::Full,
            Tier::LastResort if self.is_full() => Tier::LastResortFull,
            tier => tier,
        }
    }

    pub fn showed_work(&mut self) {
        self.silence.end();
        self.is_frozen = false;
    }

    /// One of `unanswered` has had its first byte, or has ended without one.
    pub fn settle(&mut self, is_trial: bool, bytes: u64) {
        self.unanswered -= 1;
        self.unanswered_bytes -= bytes;
        if is_trial {
            self.health.end_trial();
        }
    }

    /// It answered with an error, so that request's time was not silence. It is no sign of work
    /// either: a server can find fault with requests while its engine is frozen.
    pub fn answered_with_error(&mut self, took: Seconds) {
        self.silence.shorten(if self.in_flight() == 0 { Seconds::INFINITY } else { took });
    }

    pub fn gauged(&mut self, gauges: EngineGauges, ours: Ours, now: Seconds) {
        // Some engines count tokens only when a prefill or a request ends, but their KV use moves.
        if (gauges.tokens_processed, gauges.kv_usage)
            != (self.gauges.tokens_processed, self.gauges.kv_usage)
        {
            self.showed_work();
        } else if gauges.tokens_processed.is_some() {
            self.silence.counters_stood_still();
        }
        self.gauges = gauges;
        self.reports.gauged(&gauges, ours, now);
    }

    pub fn advance(&mut self, elapsed: Seconds, now: Seconds) {
        self.health.advance(now);
        self.reports.advance(now);
        self.exclusions.advance(now);
        // A finished answer that a slow client is still reading is silent too, but owes nothing.
        let is_awaited = self.in_flight() > self.paused;
        let seems_at_work = self.reports.engine_is_busy() || self.health.probes_stall();
        if is_awaited && (self.unanswered > 0 || seems_at_work) {
            self.silence.lengthen(elapsed, self.unanswered_bytes);
        }
        self.silence.note_reach(elapsed, is_awaited && self.health.is_unreachable());
        // An idle engine can show work only once it is sent some.
        self.is_frozen &=
            is_awaited || seems_at_work || self.health.tier(0, now) >= Tier::LastResort;
    }

    pub fn describe(&self, now: Seconds) -> (UpstreamState, String) {
        let in_flight = self.in_flight();
        match self.health.describe(now) {
            _ if self.removed => (
                UpstreamState::Draining,
                format!("removed from the fleet; {in_flight} still in flight"),
            ),
            _ if self.draining && in_flight > 0 => (
                UpstreamState::Draining,
                format!("drained by the operator; {in_flight} still in flight"),
            ),
            _ if self.draining => {
                (UpstreamState::Draining, "drained by the operator; nothing is in flight".into())
            }
            (UpstreamState::Ready | UpstreamState::Warming, _) if self.is_full() => {
                (UpstreamState::Busy, format!("at max_in_flight ({in_flight})"))
            }
            (UpstreamState::Ready, _) if let Some(reason) = self.exclusions.newest_reason() => {
                (UpstreamState::Ready, reason.into())
            }
            described => described,
        }
    }
}
