//! The work that others sent a replica: `max(0, reported - ours during that poll)`.
//!
//! A report is only a hint. It is checked against our own count and against the engine's gauges.
//! Reports count requests and gauges count sequences, so the gap between them is work too.

use plimsoll_protocol::LoadReport;

use crate::{Seconds, UpstreamId};

const REPORT_LIFETIME: Seconds = 3.0;
const GAUGE_LIFETIME: Seconds = 20.0;
/// No replica holds this many requests; the bound keeps sums exact.
const LARGEST_LOAD: u32 = 1 << 20;

/// What an engine's `/metrics` say. Any of it may be missing.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct EngineGauges {
    pub running: Option<u32>,
    pub waiting: Option<u32>,
    /// A sum of counters that move while the engine works.
    pub tokens_processed: Option<f64>,
    /// The share of the KV cache that running requests hold, from 0 to 1.
    pub kv_usage: Option<f64>,
    pub kv_tokens_total: Option<u64>,
    /// Any number that changes when the process restarts.
    pub started_at: Option<f64>,
}

/// How many requests this proxy has ever placed on a replica, and how many of them have ended.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Tally {
    pub placed: u64,
    pub ended: u64,
}

/// Taken just before a poll is sent, to tell afterwards which of our requests it could have seen.
#[derive(Debug, Clone, Copy)]
pub struct PollStart {
    pub(crate) upstream: UpstreamId,
    pub(crate) before: Tally,
}

/// Bounds on our own share of a figure that was read at some moment during a poll.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ours {
    at_least: u32,
    at_most: u32,
    /// How many of our requests had ever ended before the poll.
    ended: u64,
}

impl Ours {
    pub fn between(before: Tally, after: Tally) -> Self {
        Self {
            at_least: before.placed.saturating_sub(after.ended) as u32,
            at_most: (after.placed - before.ended) as u32,
            ended: before.ended,
        }
    }

    /// With the share that the replica itself names.
    pub fn exactly(self, count: u64) -> Self {
        let count = u32::try_from(count).unwrap_or(u32::MAX);
        Self { at_least: count, at_most: count, ..self }
    }
}

#[derive(Debug, Clone, Copy)]
struct Reading {
    load: u32,
    others: u32,
    at: Seconds,
}

impl Reading {
    fn new(load: u64, ours: Ours, at: Seconds) -> Self {
        let load = load.min(LARGEST_LOAD.into()) as u32;
        Self { load, others: load.saturating_sub(ours.at_most), at }
    }
}

/// Sequences that the gauges show beyond one for each request, and the requests at that time.
#[derive(Debug, Clone, Copy)]
struct Extra {
    sequences: u32,
    requests: u32,
    ended: u64,
}

/// A finding that takes several observations to reach, and as many to withdraw.
#[derive(Debug, Default)]
struct Finding {
    evidence: u8,
    holds: bool,
}

impl Finding {
    const ENOUGH: u8 = 12;

    /// Looks for `figure` staying below `reference`. They are read at different moments, so a wide
    /// gap must show three times and a narrow one twelve.
    fn observe_gap(&mut self, figure: u32, reference: u32) {
        self.evidence = match figure < reference {
            true if u64::from(figure) * 4 < u64::from(reference) * 3 => self.evidence + 4,
            true => self.evidence + 1,
            false => self.evidence.saturating_sub(4),
        }
        .min(Self::ENOUGH);
        self.holds = self.evidence == Self::ENOUGH || (self.holds && self.evidence > 0);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Reports {
    report: Option<Reading>,
    gauges: Option<Reading>,
    /// From a replica whose reports count them.
    reported_extra: Option<u32>,
    gauged_extra: Option<Extra>,
    /// The next report may show that these were new requests.
    unconfirmed_extra: Option<Extra>,
    problem: Option<String>,
    below_ours: Finding,
    below_gauges: Finding,
    above_gauges: Finding,
}

impl Reports {
    pub fn reported(&mut self, report: &LoadReport, ours: Ours, now: Seconds) {
        let Ok(load) = u64::try_from(report.server_load) else {
            self.report = None;
            self.problem = Some(format!("its load report is negative ({})", report.server_load));
            return;
        };
        let reading = Reading::new(load, ours, now);
        if ours.at_least > 0 {
            // A few of ours may be on the wire, or finished and still being relayed.
            self.below_ours.observe_gap(reading.load, ours.at_least - ours.at_least / 8);
        }
        self.reported_extra =
            report.extra_sequences.map(|count| count.min(LARGEST_LOAD.into()) as u32);
        if let Some(extra) = self.unconfirmed_extra.take() {
            let sequences =
                extra.sequences.saturating_sub(reading.load.saturating_sub(extra.requests));
            self.gauged_extra = Some(Extra { sequences, ..extra });
        }
        self.report = Some(reading);
        self.problem = None;
    }

    /// The last report stands until it expires, so that one lost poll changes nothing.
    pub fn failed(&mut self, why: String) {
        self.problem = Some(why);
    }

    pub fn gauged(&mut self, gauges: &EngineGauges, ours: Ours, now: Seconds) {
        let Some(running) = gauges.running else { return };
        let reading =
            Reading::new(u64::from(running) + u64::from(gauges.waiting.unwrap_or(0)), ours, now);
        if let Some(report) = self.report {
            // A gap that our own requests explain changes nobody's share.
            self.above_gauges
                .observe_gap(reading.load, if report.others > 0 { report.load } else { 0 });
            let is_plausible = report.load > 0 && !self.below_ours.holds;
            let shown =
                if reading.others > 0 && self.reported_extra.is_none() { reading.load } else { 0 };
            // Sequences may explain a gap, which is then no evidence either way.
            if !(is_plausible && report.load < shown) {
                self.below_gauges.observe_gap(report.load, shown);
            }
            let requests = report.load.max(ours.at_most);
            let sequences = if is_plausible { reading.load.saturating_sub(requests) } else { 0 };
            self.unconfirmed_extra = Some(Extra { sequences, requests, ended: ours.ended });
        }
        self.gauges = Some(reading);
    }

    pub fn advance(&mut self, now: Seconds) {
        if self.report.take_if(|report| now - report.at > REPORT_LIFETIME).is_some() {
            self.problem.get_or_insert_with(|| "its last load report is too old".into());
        }
        if self.gauges.take_if(|gauges| now - gauges.at > GAUGE_LIFETIME).is_some() {
            self.below_gauges = Finding::default();
            self.gauged_extra = None;
        }
    }

    /// The work that others sent, if it is known.
    pub fn others(&self) -> Option<u32> {
        let report = self.report?;
        if self.above_gauges.holds || self.below_gauges.holds {
            self.gauges.map(|gauges| gauges.others)
        } else {
            (!self.below_ours.holds).then_some(report.others)
        }
    }

    /// Sequences beyond one for each request.
    pub fn extra_sequences(&self, tally: Tally) -> f32 {
        let is_replaced = self.above_gauges.holds || self.below_gauges.holds;
        let Some(report) = self.report.filter(|_| !is_replaced) else { return 0.0 };
        match (self.reported_extra, self.gauged_extra) {
            (Some(sequences), _) => sequences as f32,
            // Gauges are read seldom, so these are taken to end in step with their requests.
            (None, Some(Extra { sequences, requests: requests @ 1.., ended })) => {
                let left = u64::from(requests).saturating_sub(tally.ended - ended);
                sequences as f32 * left.min(report.load.into()) as f32 / requests as f32
            }
            _ => 0.0,
        }
    }

    pub fn reported_load(&self) -> Option<u32> {
        self.report.filter(|_| self.note().is_none()).map(|report| report.load)
    }

    pub fn engine_is_busy(&self) -> bool {
        self.gauges.is_some_and(|gauges| gauges.load > 0)
    }

    /// Why the report is not used.
    pub fn note(&self) -> Option<String> {
        const CAUSES: &str = "vLLM needs --enable-server-load-tracking, and with --api-server-count it reports only one process's share";
        let Some(Reading { load, .. }) = self.report else {
            let problem = self.problem.as_deref().unwrap_or("no load report yet");
            let explained = self.problem.is_none() || problem.contains("load-tracking");
            return Some(if explained {
                problem.into()
            } else {
                format!("{problem} (vLLM reports load with --enable-server-load-tracking)")
            });
        };
        if self.above_gauges.holds {
            Some(format!(
                "its load report ({load}) stays above the engine's running plus waiting, so it has leaked and those gauges replace it"
            ))
        } else if self.below_gauges.holds {
            Some(format!(
                "its load report ({load}) stays below the engine's running plus waiting, so those gauges replace it; {CAUSES}"
            ))
        } else {
            self.below_ours.holds.then(|| {
                format!("its load report ({load}) keeps falling below our own count; {CAUSES}")
            })
        }
    }
}
