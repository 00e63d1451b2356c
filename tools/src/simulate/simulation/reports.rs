//! How replicas' load reports and gauges reach Plimsoll's router: polled, or pushed.

use plimsoll_routing::Seconds;
use rand::RngExt;

use super::Simulation;
use crate::simulate::events::SimulationEvent;
use crate::simulate::proxy::SimulatedProxy;
use crate::simulate::scenario::ReportMode;

const LOAD_POLL: Seconds = 0.25;
const GAUGE_POLL: Seconds = 2.0;
/// The time from a change of load to the pushed report, which also covers any changes meanwhile.
const PUSH_DELAY: Seconds = 0.005;

impl Simulation<'_> {
    /// Reads what `event` polls for, and schedules it again.
    pub(super) fn poll(&mut self, event: SimulationEvent, proxy: usize, replica: usize) {
        let gauges = matches!(event, SimulationEvent::PollGauges { .. });
        self.send_reading(proxy, replica, gauges);
        let period = if gauges { GAUGE_POLL } else { LOAD_POLL };
        let mut delay = self.random.random_range(0.75..1.25) * period;
        // Polls skip ahead while no request is open, since a trace may pause for a long time.
        if self.requests.is_empty() {
            delay = delay.max(self.events.next_arrival() - self.now - delay);
        }
        self.schedule(delay, event);
    }

    /// Schedules a push, if replicas push their reports and none is due.
    pub(super) fn load_changed(&mut self, replica: usize) {
        let pushes = self.scenario.reports == ReportMode::Pushed
            && matches!(self.proxies[0], SimulatedProxy::Ours(_));
        if pushes && !std::mem::replace(&mut self.replicas[replica].push_is_due, true) {
            self.schedule(PUSH_DELAY, SimulationEvent::Push { replica: replica as u32 });
        }
    }

    pub(super) fn push(&mut self, replica: usize) {
        self.replicas[replica].push_is_due = false;
        (0..self.proxies.len()).for_each(|proxy| self.send_reading(proxy, replica, false));
    }

    fn send_reading(&mut self, proxy: usize, index: usize, gauges: bool) {
        let SimulatedProxy::Ours(ours) = &mut self.proxies[proxy] else { return };
        let replica = &self.replicas[index];
        let stats = replica.engine.scheduler.stats();
        if gauges {
            ours.gauges(index, &stats, self.now);
        } else {
            ours.report(
                index,
                &stats,
                replica.load_by_proxy[proxy],
                self.scenario.reports,
                self.now,
            );
        }
        self.send_placed(proxy);
    }
}
