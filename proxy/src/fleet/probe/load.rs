//! Reads an upstream's own count of its requests, by polling or from a stream that the upstream pushes.

use std::{mem::replace, time::Duration};

use plimsoll_protocol::{LoadReport, sse};

use super::{
    Prober,
    client::{OpenResponse, ProbeResponse},
};
use crate::engine::LoadRoute;

const POLL_EVERY: Duration = Duration::from_millis(250);
/// How long to leave an upstream that has no load route before looking for one again.
const RECHECK_EVERY: Duration = Duration::from_secs(5);
const MAX_EVENT_BYTES: usize = 64 << 10;
/// An engine that can push its reports responds with a stream, and any other with JSON.
const ACCEPT: &str = "text/event-stream, application/json";

/// Tracks whether an engine is in use, where a poll would wake it and so must wait until it is.
#[derive(Default)]
struct EngineUse {
    /// How many requests this proxy had ever sent the upstream at the last check.
    requests: u64,
    /// The last report showed requests.
    was_busy: bool,
    /// The load route is turned off, so the engine cannot be taken for idle even when it is sent nothing.
    lacks_route: bool,
}

impl Prober {
    pub(super) async fn poll_load(&self) {
        let mut usage = EngineUse::default();
        loop {
            self.until_up().await;
            let mut first_absence = None;
            for route in self.upstream.engine().load_routes() {
                let absence = self.poll_while_present(route, &mut usage).await;
                first_absence.get_or_insert(absence);
            }
            let why = first_absence.unwrap_or_else(|| "a hosted API reports no load".into());
            let poll = self.context.balancer.begin_poll(self.id);
            self.context.balancer.load_polled(poll, Err(why));
            self.context.pacing.pause(RECHECK_EVERY).await;
        }
    }

    /// Returns only when the route turns out to be absent, with the response that showed it.
    async fn poll_while_present(&self, route: LoadRoute, usage: &mut EngineUse) -> String {
        loop {
            self.until_up().await;
            if self.upstream.is_hosted() {
                return String::new();
            }
            let poll = self.context.balancer.begin_poll(self.id);
            let wakes = self.wakes_engine(route);
            if wakes && !self.is_in_use(usage) {
                if !usage.lacks_route {
                    self.context.balancer.load_polled(poll, Ok(LoadReport::default()));
                }
                self.context.pacing.pause(POLL_EVERY).await;
                continue;
            }
            let response = match self.client.open(route.path, ACCEPT).await {
                Ok(response) if response.is_event_stream() => {
                    self.read_pushes(response).await;
                    self.context.pacing.pause(POLL_EVERY).await;
                    continue;
                }
                Ok(response) => response.finish().await,
                Err(error) => Err(error),
            };
            if wakes {
                usage.lacks_route = response.as_ref().is_ok_and(ProbeResponse::lacks_route);
            }
            let report = match response {
                Ok(response) if response.lacks_route() => return response.describe(route.path),
                Ok(response) => parse_report(route, &response),
                Err(error) => Err(error.to_string()),
            };
            usage.was_busy =
                report.as_ref().map_or(usage.was_busy, |report| report.server_load > 0);
            self.context.balancer.load_polled(poll, report);
            self.context.pacing.pause(POLL_EVERY).await;
        }
    }

    /// Asked at each poll, since the engine may be recognised only after polling has begun.
    fn wakes_engine(&self, route: LoadRoute) -> bool {
        let is_waking = |known: &LoadRoute| known.path == route.path && known.wakes_engine;
        route.path != LoadRoute::COMMON.path
            && self.upstream.engine().load_routes().iter().any(is_waking)
    }

    fn is_in_use(&self, usage: &mut EngineUse) -> bool {
        let Some(status) = self.context.balancer.status(self.id) else { return false };
        let was_sent_more = replace(&mut usage.requests, status.requests) != status.requests;
        was_sent_more || status.in_flight > 0 || usage.was_busy && !usage.lacks_route
    }

    async fn read_pushes(&self, mut response: OpenResponse<'_>) {
        let mut framer = sse::Framer::default();
        while let Some(piece) = response.next_piece().await {
            let whole = framer.push(piece);
            let newest = sse::events(&whole).filter_map(sse::data).last();
            if let Some(report) = newest.and_then(|data| (LoadRoute::COMMON.parse)(&data)) {
                self.context.balancer.load_pushed(self.id, report);
            }
            if framer.partial().len() > MAX_EVENT_BYTES {
                return;
            }
        }
    }
}

fn parse_report(route: LoadRoute, response: &ProbeResponse) -> Result<LoadReport, String> {
    match response.status {
        200 => (route.parse)(&response.body)
            .ok_or_else(|| format!("{} does not answer a load report", route.path)),
        _ => Err(response.describe(route.path)),
    }
}
