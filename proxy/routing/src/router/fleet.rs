//! News about replicas: who is in the fleet, probes, reports and the operator's orders.

use std::collections::HashMap;
use std::sync::Arc;

use plimsoll_protocol::LoadReport;
use rand::RngExt;

use super::Router;
use crate::pools::ModelKey;
use crate::reports::Ours;
use crate::upstream::Upstream;
use crate::{
    EngineGauges, PollStart, ProbeResult, Seconds, UpstreamId, UpstreamSpec, UpstreamStatus,
};

impl Router {
    /// Returns the ids in the order given. A replica left out finishes what it holds.
    pub fn set_fleet(&mut self, fleet: Vec<UpstreamSpec>, now: Seconds) -> Vec<UpstreamId> {
        let mut slots: HashMap<_, _> = self
            .upstreams
            .iter()
            .map(|(slot, upstream)| (upstream.spec.identity.clone(), slot))
            .collect();
        let mut leaving: Vec<_> = (0..self.upstreams.capacity())
            .map(|slot| self.upstreams.get(slot).is_some_and(|upstream| !upstream.removed))
            .collect();
        if !fleet.is_empty() {
            self.mean_weight =
                (fleet.iter().map(|spec| spec.weight).sum::<f64>() / fleet.len() as f64) as f32;
        }
        self.standings.weights_differ =
            fleet.windows(2).any(|pair| pair[0].weight != pair[1].weight);
        let mut ids = Vec::with_capacity(fleet.len());
        for spec in fleet {
            let slot =
                *slots.entry(spec.identity.clone()).or_insert_with(|| self.add(spec.clone()));
            let upstream = &mut self.upstreams[slot];
            if std::mem::take(&mut upstream.removed) {
                upstream.models = self.pools.join(slot, None);
                upstream.health.await_probe();
            }
            upstream.spec = spec;
            ids.push(upstream.id);
            if let Some(leaves) = leaving.get_mut(slot) {
                *leaves = false;
            }
            self.refresh(slot, now);
        }
        for slot in (0..leaving.len()).filter(|&slot| leaving[slot]) {
            let upstream = &mut self.upstreams[slot];
            upstream.removed = true;
            self.pools.leave(slot, upstream.models.as_deref(), Some(now));
            self.refresh(slot, now);
        }
        self.dispatch(now);
        ids
    }

    fn add(&mut self, spec: UpstreamSpec) -> usize {
        let id = UpstreamId { serial: self.next_serial, slot: self.upstreams.vacant_key() };
        self.next_serial += 1;
        self.standings.add(id.slot, self.random.random());
        self.pools.join(id.slot, None);
        self.planner.add(id.slot, &spec.identity);
        self.upstreams.insert(Upstream::new(id, spec))
    }

    /// `None`, as at first, takes any model.
    pub fn set_models(&mut self, id: UpstreamId, models: Option<&[String]>, now: Seconds) {
        let Some(slot) = self.slot_of(id) else { return };
        let upstream = &mut self.upstreams[slot];
        let keys = models.map(|names| names.iter().map(|name| ModelKey::of(name)).collect());
        if !upstream.removed && upstream.models != keys {
            self.pools.leave(slot, upstream.models.as_deref(), None);
            upstream.models = self.pools.join(slot, models);
            self.dispatch(now);
        }
    }

    /// Whether it answers to any name with its one model.
    pub fn set_ignores_name(&mut self, id: UpstreamId, ignores: bool, now: Seconds) {
        let slot = self.slot_of(id).filter(|&slot| !self.upstreams[slot].removed);
        if slot.is_some_and(|slot| self.pools.set_ignores_name(slot, ignores)) {
            self.dispatch(now);
        }
    }

    /// Whether `model` is in no list and would go to only some replicas, so that a fresh look at the
    /// others' lists could change where it goes.
    pub fn takes_by_default(&self, model: &str) -> bool {
        self.pools.takes_by_default(ModelKey::of(model))
    }

    /// Whether its engine can continue another's broken stream.
    pub fn set_continues(&mut self, id: UpstreamId, continues: bool, now: Seconds) {
        self.change(id, now, |upstream| upstream.continues = continues);
    }

    pub fn set_draining(&mut self, id: UpstreamId, draining: bool, now: Seconds) {
        self.change(id, now, |upstream| upstream.draining = draining);
    }

    pub fn probed(&mut self, id: UpstreamId, probe: ProbeResult, now: Seconds) {
        let returns =
            self.slot_of(id).is_some_and(|slot| self.upstreams[slot].health.is_between_lives())
                && probe == ProbeResult::Ready;
        let at_work = |(slot, upstream): (usize, &Upstream)| {
            upstream.tally.ended > 0 && self.standings.get(slot).tier.is_healthy()
        };
        let fleet_at_work = returns && self.upstreams.iter().any(at_work);
        self.change(id, now, |upstream| {
            let life = upstream.health.life;
            let stalled = upstream.health.probes_stall();
            upstream.health.probed(probe, fleet_at_work, now);
            // Silence counts from when the evidence begins.
            if upstream.health.life != life || upstream.health.probes_stall() != stalled {
                upstream.showed_work();
            }
        });
    }

    /// Call just before asking for `/load` or `/metrics`.
    pub fn begin_poll(&self, id: UpstreamId) -> PollStart {
        PollStart {
            upstream: id,
            before: self.slot_of(id).map(|slot| self.upstreams[slot].tally).unwrap_or_default(),
        }
    }

    /// The error says why there is no report, for the operator.
    pub fn load_polled(
        &mut self,
        poll: PollStart,
        report: Result<LoadReport, String>,
        now: Seconds,
    ) {
        if let (Some(slot), Ok(report)) = (self.slot_of(poll.upstream), &report) {
            self.planner.report_read(slot, report, now);
        }
        self.change(poll.upstream, now, |upstream| match report {
            Ok(report) => {
                let ours = Ours::between(poll.before, upstream.tally);
                let ours = report.own_load.map_or(ours, |count| ours.exactly(count));
                upstream.reports.reported(&report, ours, now);
            }
            Err(why) => upstream.reports.failed(why),
        });
        if let Some(slot) = self.slot_of(poll.upstream) {
            self.standings.reported(slot, self.random.random());
        }
    }

    pub fn load_pushed(&mut self, id: UpstreamId, report: LoadReport, now: Seconds) {
        self.load_polled(self.begin_poll(id), Ok(report), now);
    }

    pub fn gauges_polled(&mut self, poll: PollStart, gauges: EngineGauges, now: Seconds) {
        if let Some(slot) = self.slot_of(poll.upstream) {
            self.planner.engine_read(slot, gauges, now);
        }
        self.change(poll.upstream, now, |upstream| {
            upstream.gauged(gauges, Ours::between(poll.before, upstream.tally), now)
        });
    }

    /// Bytes of some answer came from it. Once a tick is often enough.
    pub fn progressed(&mut self, id: UpstreamId) {
        if let Some(slot) = self.slot_of(id) {
            self.upstreams[slot].showed_work();
        }
    }

    /// `None` once it has left the fleet and holds nothing. `attached` is passed through.
    pub fn status<T>(
        &self,
        id: UpstreamId,
        attached: Arc<T>,
        now: Seconds,
    ) -> Option<UpstreamStatus<T>> {
        let upstream = &self.upstreams[self.slot_of(id)?];
        let (state, reason) = upstream.describe(now);
        Some(UpstreamStatus {
            id,
            upstream: attached,
            state,
            reason,
            undrained: upstream.draining.then(|| upstream.health.describe(now)),
            in_flight: upstream.in_flight(),
            reported_load: upstream.reports.reported_load(),
            report_note: upstream.reports.note(),
            others: self.standings.others(id.slot).into(),
            requests: upstream.tally.placed,
            failures: upstream.failures,
            learned: self.planner.learned(id.slot),
        })
    }

    pub(crate) fn knows(&self, id: UpstreamId) -> bool {
        self.slot_of(id).is_some()
    }

    fn change(&mut self, id: UpstreamId, now: Seconds, change: impl FnOnce(&mut Upstream)) {
        let Some(slot) = self.slot_of(id) else { return };
        let tier = self.standings.get(slot).tier;
        change(&mut self.upstreams[slot]);
        self.refresh(slot, now);
        if self.standings.get(slot).tier != tier {
            self.dispatch(now);
        }
    }
}
