//! An upstream's own count of its requests, polled or pushed.

use std::{mem::replace, time::Duration};

use plimsoll_protocol::{LoadReport, sse};
use serde::Deserialize;

use super::{
    Prober,
    client::{OpenResponse, ProbeResponse},
};
use crate::fleet::upstream::Engine;

const POLL_EVERY: Duration = Duration::from_millis(250);
/// How long to leave an upstream that has no load route before looking for one again.
const SEARCH_EVERY: Duration = Duration::from_secs(5);
const MAX_EVENT_BYTES: usize = 64 << 10;
/// Plimsoll's replica takes the first, and other engines answer the second.
const ACCEPT: &str = "text/event-stream, application/json";

#[derive(Clone, Copy)]
struct LoadRoute {
    path: &'static str,
    parse: fn(&[u8]) -> Option<LoadReport>,
}

const LOAD: LoadRoute =
    LoadRoute { path: "/load", parse: |body| serde_json::from_slice(body).ok() };
const SGLANG: LoadRoute = LoadRoute { path: "/v1/loads?include=core", parse: sglang_loads };
const LLAMA_SLOTS: LoadRoute = LoadRoute { path: "/slots", parse: llama_slots };

/// The routes to try, best first. All start with `/load`, as a proxy in between answers only that.
fn routes(engine: Engine) -> &'static [LoadRoute] {
    match engine {
        Engine::Plimsoll | Engine::Vllm => &[LOAD],
        Engine::Sglang => &[LOAD, SGLANG],
        Engine::LlamaCpp => &[LOAD, LLAMA_SLOTS],
        Engine::Unknown => &[LOAD, SGLANG, LLAMA_SLOTS],
    }
}

/// Asking llama-server for its slots wakes it and restarts its idle timer, so it is asked only while
/// it is in use.
#[derive(Default)]
struct EngineUse {
    /// How many requests we had sent it at the last look.
    requests: u64,
    was_busy: bool,
    /// Its slots are turned off, so nothing is known of it even when we send it nothing.
    lacks_route: bool,
}

impl Prober {
    pub(super) async fn poll_load(&self) {
        let mut slots = EngineUse::default();
        loop {
            self.until_up().await;
            let mut first_absence = None;
            for route in routes(self.upstream.engine()) {
                let absence = self.poll_while_present(*route, &mut slots).await;
                first_absence.get_or_insert(absence);
            }
            let poll = self.context.balancer.begin_poll(self.id);
            self.context.balancer.load_polled(poll, Err(first_absence.unwrap_or_default()));
            self.context.pause(SEARCH_EVERY).await;
        }
    }

    /// Returns only when the route turns out to be absent, saying how.
    async fn poll_while_present(&self, route: LoadRoute, slots: &mut EngineUse) -> String {
        loop {
            self.until_up().await;
            let poll = self.context.balancer.begin_poll(self.id);
            let wakes =
                route.path == LLAMA_SLOTS.path && self.upstream.engine() == Engine::LlamaCpp;
            if wakes && !self.is_in_use(slots) {
                if !slots.lacks_route {
                    self.context.balancer.load_polled(poll, Ok(LoadReport::default()));
                }
                self.context.pause(POLL_EVERY).await;
                continue;
            }
            let responded = match self.client.open(route.path, ACCEPT).await {
                Ok(response) if response.is_event_stream() => {
                    self.read_pushes(response).await;
                    self.context.pause(POLL_EVERY).await;
                    continue;
                }
                Ok(response) => response.finish().await,
                Err(error) => Err(error),
            };
            if wakes {
                slots.lacks_route = responded.as_ref().is_ok_and(ProbeResponse::lacks_route);
            }
            let report = match responded {
                Ok(response) if response.lacks_route() => return response.describe(route.path),
                Ok(response) => route.read(&response),
                Err(error) => Err(error.to_string()),
            };
            slots.was_busy =
                report.as_ref().map_or(slots.was_busy, |report| report.server_load > 0);
            self.context.balancer.load_polled(poll, report);
            self.context.pause(POLL_EVERY).await;
        }
    }

    fn is_in_use(&self, slots: &mut EngineUse) -> bool {
        let Some(status) = self.context.balancer.status(self.id) else { return false };
        let was_sent_more = replace(&mut slots.requests, status.requests) != status.requests;
        was_sent_more || status.in_flight > 0 || slots.was_busy && !slots.lacks_route
    }

    async fn read_pushes(&self, mut response: OpenResponse<'_>) {
        let mut framer = sse::Framer::default();
        while let Ok(Some(piece)) = response.next_piece().await {
            let whole = framer.push(&piece);
            let newest = sse::events(&whole).filter_map(sse::data).last();
            if let Some(report) = newest.and_then(|data| (LOAD.parse)(&data)) {
                self.context.balancer.load_pushed(self.id, report);
            }
            if framer.partial().len() > MAX_EVENT_BYTES {
                return;
            }
        }
    }
}

impl LoadRoute {
    fn read(self, response: &ProbeResponse) -> Result<LoadReport, String> {
        match response.status {
            200 => (self.parse)(&response.body)
                .ok_or_else(|| format!("{} does not answer a load report", self.path)),
            _ => Err(response.describe(self.path)),
        }
    }
}

fn counted(running: u64, waiting: u64) -> LoadReport {
    LoadReport {
        server_load: (running + waiting) as i64,
        running: Some(running),
        waiting: Some(waiting),
        ..LoadReport::default()
    }
}

/// One entry for each data-parallel rank.
fn sglang_loads(body: &[u8]) -> Option<LoadReport> {
    #[derive(Deserialize)]
    struct Loads {
        loads: Vec<Rank>,
    }
    #[derive(Deserialize)]
    struct Rank {
        num_running_reqs: u32,
        num_waiting_reqs: u32,
        num_unreceived_reqs: Option<u32>,
        num_used_tokens: Option<u32>,
        max_total_num_tokens: Option<u32>,
        num_waiting_uncached_tokens: Option<u32>,
    }
    let ranks = serde_json::from_slice::<Loads>(body).ok()?.loads;
    let sum = |field: fn(&Rank) -> Option<u32>| -> Option<u64> {
        let values = ranks.iter().filter_map(field).map(u64::from);
        values.reduce(|a, b| a + b)
    };
    let unreceived = sum(|rank| rank.num_unreceived_reqs).unwrap_or(0);
    let waiting = sum(|rank| Some(rank.num_waiting_reqs))? + unreceived;
    Some(LoadReport {
        kv_tokens_used: sum(|rank| rank.num_used_tokens),
        kv_tokens_total: sum(|rank| rank.max_total_num_tokens).filter(|total| *total > 0),
        prefill_tokens_waiting: sum(|rank| rank.num_waiting_uncached_tokens),
        ..counted(sum(|rank| Some(rank.num_running_reqs))?, waiting)
    })
}

fn llama_slots(body: &[u8]) -> Option<LoadReport> {
    #[derive(Deserialize)]
    struct Slot {
        is_processing: bool,
    }
    let slots: Vec<Slot> = serde_json::from_slice(body).ok()?;
    let busy = slots.iter().filter(|slot| slot.is_processing).count();
    Some(LoadReport { waiting: None, ..counted(busy as u64, 0) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sglang_ranks_are_added_up() {
        let body = br#"{"version":"1.0.1","loads":[
            {"dp_rank":0,"num_running_reqs":3,"num_waiting_reqs":1,"num_unreceived_reqs":1,
             "num_used_tokens":10,"max_total_num_tokens":100},
            {"dp_rank":1,"num_running_reqs":2,"num_waiting_reqs":0,"num_unreceived_reqs":0,
             "num_used_tokens":5,"max_total_num_tokens":100}]}"#;
        let expected =
            LoadReport { kv_tokens_used: Some(15), kv_tokens_total: Some(200), ..counted(5, 2) };
        assert_eq!(sglang_loads(body), Some(expected));
        assert_eq!(sglang_loads(br#"{"loads":[]}"#), None);
    }
}
