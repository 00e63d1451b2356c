//! A router with a clock that jumps, and a record of what it decided.

use std::collections::HashMap;
use std::sync::Arc;

use plimsoll_protocol::LoadReport;
use plimsoll_routing::*;

pub const A: usize = 0;
pub const B: usize = 1;
pub const C: usize = 2;

pub struct RouterHarness {
    pub router: Router,
    pub ids: Vec<UpstreamId>,
    pub now: Seconds,
    /// The last decision about each request that has not ended.
    pub decided: HashMap<RequestId, Decision>,
    /// The requests that have been told to move, once for each time.
    pub told_to_move: Vec<RequestId>,
    /// Requests in the order they were placed.
    pub placed: Vec<RequestId>,
}

pub fn specs(count: usize) -> Vec<UpstreamSpec> {
    (0..count).map(|index| UpstreamSpec::new(index.to_string())).collect()
}

pub fn capped(count: usize, cap: u32) -> Vec<UpstreamSpec> {
    specs(count).into_iter().map(|spec| UpstreamSpec { max_in_flight: Some(cap), ..spec }).collect()
}

pub fn for_model(model: &str) -> RoutingRequest {
    RoutingRequest { model: Some(model.into()), ..RoutingRequest::default() }
}

pub fn for_key(key: u64) -> RoutingRequest {
    RoutingRequest { key, ..RoutingRequest::default() }
}

/// A continuation that any upstream can take.
pub fn resume_after(output_tokens: u32) -> ContinuationSpec {
    ContinuationSpec { engine: None, output_tokens, is_replay: false }
}

impl RouterHarness {
    pub fn ready(count: usize) -> Self {
        Self::ready_with(RouterSettings::default(), specs(count))
    }

    pub fn ready_with(settings: RouterSettings, fleet: Vec<UpstreamSpec>) -> Self {
        let mut harness = Self::unprobed(settings, fleet);
        (0..harness.ids.len()).for_each(|upstream| harness.probe(upstream, ProbeResult::Ready));
        harness
    }

    pub fn unprobed(settings: RouterSettings, fleet: Vec<UpstreamSpec>) -> Self {
        let mut router = Router::new(settings, 7);
        let ids = router.set_fleet(fleet, 0.0);
        Self {
            router,
            ids,
            now: 0.0,
            decided: HashMap::new(),
            told_to_move: Vec::new(),
            placed: Vec::new(),
        }
    }

    pub fn collect(&mut self) {
        while let Some((request, decision)) = self.router.next_decision() {
            if decision == Decision::Move {
                self.told_to_move.push(request);
                continue;
            }
            if matches!(decision, Decision::Place(..)) {
                self.placed.push(request);
            }
            self.decided.insert(request, decision);
        }
    }

    pub fn pass(&mut self, time: Seconds) {
        let until = self.now + time;
        while self.router.next_tick() <= until {
            self.now = self.router.next_tick().max(self.now);
            self.router.tick(self.now);
            self.collect();
        }
        self.now = until;
    }

    pub fn set_fleet(&mut self, fleet: Vec<UpstreamSpec>) {
        self.ids = self.router.set_fleet(fleet, self.now);
        self.collect();
    }

    pub fn serves(&mut self, upstream: usize, models: &[&str]) {
        let models: Vec<_> = models.iter().map(|&name| name.to_owned()).collect();
        self.router.set_models(self.ids[upstream], Some(&models), self.now);
        self.collect();
    }

    pub fn probe(&mut self, upstream: usize, probe: ProbeResult) {
        self.router.probed(self.ids[upstream], probe, self.now);
        self.collect();
    }

    pub fn stall(&mut self, upstream: usize) {
        (0..2).for_each(|_| self.probe(upstream, ProbeResult::Stalled("/health timed out".into())));
    }

    pub fn report(&mut self, upstream: usize, server_load: i64) {
        let poll = self.router.begin_poll(self.ids[upstream]);
        self.router.load_polled(
            poll,
            Ok(LoadReport { server_load, ..LoadReport::default() }),
            self.now,
        );
        self.collect();
    }

    pub fn gauge(&mut self, upstream: usize, running: u32, tokens_processed: f64) {
        let gauges = EngineGauges {
            running: Some(running),
            tokens_processed: Some(tokens_processed),
            ..EngineGauges::default()
        };
        self.gauges(upstream, gauges);
    }

    pub fn gauges(&mut self, upstream: usize, gauges: EngineGauges) {
        self.router.gauges_polled(self.router.begin_poll(self.ids[upstream]), gauges, self.now);
        self.collect();
    }

    pub fn admit(&mut self, request: RoutingRequest) -> RequestId {
        let id = self.router.admit(request, self.now);
        self.collect();
        id
    }

    pub fn send(&mut self) -> RequestId {
        self.admit(RoutingRequest::default())
    }

    pub fn send_many(&mut self, count: usize) -> Vec<RequestId> {
        (0..count).map(|_| self.send()).collect()
    }

    pub fn send_to(&mut self, upstream: usize) -> RequestId {
        self.admit(RoutingRequest { pin: Some(self.ids[upstream]), ..RoutingRequest::default() })
    }

    pub fn first_token(&mut self, request: RequestId) {
        self.router.first_token(request, self.now);
        self.collect();
    }

    pub fn end(&mut self, request: RequestId, outcome: Outcome) {
        self.decided.remove(&request);
        self.router.end(request, &outcome, self.now);
        self.collect();
    }

    pub fn fail(&mut self, request: RequestId, fault: Fault) {
        self.decided.remove(&request);
        self.router.retry(request, Failure::new(fault, format!("{fault:?}")), None, self.now);
        self.collect();
    }

    pub fn continue_stream(&mut self, request: RequestId, fault: Fault, spec: ContinuationSpec) {
        self.decided.remove(&request);
        self.router.retry(request, Failure::new(fault, format!("{fault:?}")), Some(spec), self.now);
        self.collect();
    }

    /// The upstream that the request is on, if it is placed.
    pub fn on(&self, request: RequestId) -> Option<usize> {
        let Decision::Place(id, _) = self.decided.get(&request)? else { return None };
        self.ids.iter().position(|known| known == id)
    }

    pub fn is_queued(&self, request: RequestId) -> bool {
        !self.decided.contains_key(&request)
    }

    pub fn refusal(&self, request: RequestId) -> Option<&Refusal> {
        let Decision::Refuse(refusal) = self.decided.get(&request)? else { return None };
        Some(refusal)
    }

    pub fn status(&self, upstream: usize) -> UpstreamStatus<()> {
        self.router.status(self.ids[upstream], Arc::new(()), self.now).unwrap()
    }

    pub fn counts(&self) -> Vec<u32> {
        (0..self.ids.len()).map(|upstream| self.status(upstream).in_flight).collect()
    }

    /// How many of `count` requests, sent one at a time, each upstream gets.
    pub fn spread(&mut self, count: usize) -> Vec<usize> {
        let mut spread = vec![0; self.ids.len()];
        for _ in 0..count {
            let request = self.send();
            spread[self.on(request).unwrap()] += 1;
            self.end(request, Outcome::Success);
        }
        spread
    }
}
