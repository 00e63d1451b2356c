//! Keeps the planner's picture of each replica up to date.

use plimsoll_protocol::LoadReport;
use xxhash_rust::xxh3::xxh3_64;

use super::Planner;
use super::replica::Replica;
use crate::upstream::Upstream;
use crate::{EngineGauges, Seconds};

impl From<&LoadReport> for EngineGauges {
    fn from(report: &LoadReport) -> Self {
        let count = |count: Option<u64>| count.and_then(|count| count.try_into().ok());
        Self {
            running: count(report.running),
            waiting: count(report.waiting),
            kv_usage: report
                .kv_tokens_used
                .zip(report.kv_tokens_total)
                .map(|(used, total)| used as f64 / total as f64),
            kv_tokens_total: report.kv_tokens_total,
            ..Self::default()
        }
    }
}

impl Planner {
    /// A new replica takes this slot.
    pub fn add(&mut self, slot: usize, identity: &str) {
        let slots = self.replicas.len().max(slot + 1);
        self.replicas.resize_with(slots, Replica::default);
        self.outlooks.resize(slots, Default::default());
        self.matches.resize(self.columns.grow(slots), Default::default());
        self.reserved.resize(slots, Default::default());
        self.replicas[slot] = Replica::default();
        self.names.resize(slots, 0);
        self.names[slot] = xxh3_64(identity.as_bytes());
    }

    /// The replica has left the fleet and holds nothing.
    pub fn remove(&mut self, slot: usize) {
        self.forget(slot);
        self.replicas[slot].others = 0.0;
    }

    fn forget(&mut self, slot: usize) {
        self.index.trim(slot, 0, 0);
        self.replicas[slot].restarted();
    }

    /// Takes in the router's view of a replica. `weight` is relative to the fleet's mean.
    pub fn note(&mut self, upstream: &Upstream, others: f32, weight: f32) {
        let replica = &mut self.replicas[upstream.id.slot];
        (replica.in_flight, replica.others, replica.weight) =
            (upstream.in_flight(), others, weight);
        replica.extra_sequences = upstream.reports.extra_sequences(upstream.tally);
        if std::mem::replace(&mut replica.life, upstream.health.life) != upstream.health.life {
            self.forget(upstream.id.slot);
        }
    }

    pub fn redraw(&mut self, slot: usize, now: Seconds) {
        // Outlooks drawn from very different ideas of the fleet's speed cannot be compared.
        let has_moved = |(then, now): (Option<f32>, Option<f32>)| match then.zip(now) {
            Some((then, now)) => then.max(now) > 1.2 * then.min(now),
            None => then != now,
        };
        if self.epoch_speeds.into_iter().zip(self.fleet_speeds()).any(has_moved) {
            return self.redraw_all(now);
        }
        let in_use = self.index.in_use(slot) as f32;
        self.outlooks[slot] =
            self.replicas[slot].outlook(in_use, &self.fleet, &self.traffic, self.epoch, now);
        self.columns.set(slot, self.outlooks[slot]);
    }

    fn redraw_all(&mut self, now: Seconds) {
        (self.epoch, self.epoch_speeds) = (now, self.fleet_speeds());
        (0..self.replicas.len()).for_each(|slot| self.redraw(slot, now));
    }

    fn fleet_speeds(&self) -> [Option<f32>; 2] {
        [self.fleet.prefill.get(), self.fleet.step.get()]
    }

    pub fn tick(&mut self, now: Seconds) {
        // Counted on the timer, since one step's first tokens and endings arrive in any order.
        let since_epoch = self.since_epoch(now);
        for (replica, outlook) in self.replicas.iter_mut().zip(&self.outlooks) {
            if replica.silent == 0 && replica.others == 0.0 {
                let running = replica.in_flight.saturating_sub(replica.backlog.requests());
                let is_blocked =
                    outlook.is_stuck(since_epoch) && self.traffic.has_ample(outlook.room);
                replica.places.observe(
                    running,
                    if is_blocked { now - self.ticked_at } else { 0.0 },
                    now,
                );
            }
        }
        self.ticked_at = now;
        let mut limits: Vec<_> =
            self.replicas.iter().filter_map(|replica| replica.places.own_limit()).collect();
        limits.sort_unstable();
        self.fleet.places = limits.windows(2).rfind(|pair| pair[0] == pair[1]).map(|pair| pair[0]);
        let (ours, others) = self.replicas.iter().fold((0.0, 0.0), |sum, replica| {
            (sum.0 + replica.in_flight as f32, sum.1 + replica.others)
        });
        if ours + others > 0.0 {
            self.traffic.others_share.add(others / (ours + others));
        }
        self.redraw_all(now);
    }

    pub fn report_read(&mut self, slot: usize, report: &LoadReport, now: Seconds) {
        self.replicas[slot].shares_steps = report.shares_steps;
        self.engine_read(slot, report.into(), now);
    }

    /// What an engine says of itself, in `/load` or in `/metrics`.
    pub fn engine_read(&mut self, slot: usize, state: EngineGauges, now: Seconds) {
        if let Some(started_at) = state.started_at
            && self.replicas[slot]
                .started_at
                .replace(started_at)
                .is_some_and(|before| before != started_at)
        {
            self.forget(slot);
        }
        let (replica, waiting) = (&mut self.replicas[slot], state.waiting.unwrap_or(0));
        replica.kv_tokens =
            state.kv_tokens_total.filter(|&tokens| tokens > 0).or(replica.kv_tokens);
        // The engine's count serves where ours cannot tell who is running.
        if let Some(running) = state.running.filter(|_| replica.silent > 0 || replica.others > 0.0)
        {
            let waiting =
                if self.traffic.has_ample(self.outlooks[slot].room) { waiting } else { 0 };
            replica.places.observe_gauges(running, waiting, now > replica.backlog.free_at(), now);
        }
        if let Some(usage) = state.kv_usage.filter(|usage| (0.0..=1.0).contains(usage)) {
            let started =
                self.index.in_use(slot) as f32 - replica.backlog.bytes_of_newest(waiting as usize);
            replica.read_kv(usage as f32, started, &self.fleet, &self.traffic, now);
        }
    }
}
