//! The fleet as an operator sees it: the answer to `/load` and `/status`.

use std::collections::HashMap;

use plimsoll_routing::{Policy, State, UpstreamStatus};
use serde::{Deserialize, Serialize};

use super::outages::{self, is_healthy};
use crate::fleet::{Fleet, Upstream};

#[derive(Serialize, Deserialize)]
pub struct Status {
    /// In flight plus queued.
    pub server_load: usize,
    pub in_flight: usize,
    pub queued: usize,
    pub policy: Policy,
    pub version: String,
    /// What needs the operator's attention, apart from single upstreams.
    pub problems: Vec<String>,
    /// In the configuration's order, then those removed from it that still hold requests.
    pub upstreams: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub url: String,
    pub name: String,
    pub state: State,
    pub reason: String,
    /// The state that a drain hides, if that is not a healthy one. `reason` then starts with its cause.
    pub fault: Option<State>,
    pub in_flight: u32,
    pub reported_load: Option<u32>,
    /// Why `reported_load` is null.
    pub report_note: Option<String>,
    /// The work that others are taken to have sent it.
    pub others: f64,
    /// Null unless the policy is `least_delay` and it has timed a prompt.
    pub learned: Option<plimsoll_routing::Learned>,
    pub weight: f64,
    pub max_in_flight: Option<u32>,
    pub engine: String,
    /// Null when it takes any.
    pub models: Option<Vec<String>>,
    pub requests: u64,
    pub failures: u64,
}

impl Status {
    pub fn of(fleet: &Fleet) -> Self {
        let (config, mut snapshot) = (fleet.config(), fleet.balancer().snapshot());
        let places: HashMap<_, _> =
            config.upstreams.iter().map(|upstream| &upstream.url).zip(0..).collect();
        let place =
            |upstream: &Upstream| places.get(&upstream.config.url).copied().unwrap_or(usize::MAX);
        snapshot.upstreams.sort_by_cached_key(|status| place(&status.upstream));
        let upstreams: Vec<_> = snapshot.upstreams.into_iter().map(Row::of).collect();
        let mut problems = outages::describe(&upstreams);
        problems.extend(fleet.discovery_problems());
        let stays = "the last reload failed, so an earlier configuration is in use";
        problems.extend(fleet.reload_error().map(|why| format!("{stays}: {why}")));
        if fleet.is_draining() {
            problems.push("this proxy is shutting down".into());
        }
        Self {
            server_load: snapshot.in_flight + snapshot.queued,
            in_flight: snapshot.in_flight,
            queued: snapshot.queued,
            policy: config.routing.policy,
            version: env!("CARGO_PKG_VERSION").into(),
            problems,
            upstreams,
        }
    }
}

impl Row {
    fn of(status: UpstreamStatus<Upstream>) -> Self {
        let upstream = &status.upstream;
        // The router keeps no figure for an upstream that it cannot choose.
        let others = match status.state.can_serve() {
            true => status.others,
            false => status.reported_load.unwrap_or(0).saturating_sub(status.in_flight).into(),
        };
        let fault = status.undrained.filter(|(state, _)| !is_healthy(*state));
        let reason = match &fault {
            Some((_, cause)) => format!("{cause}; {}", status.reason),
            None => status.reason,
        };
        Self {
            url: upstream.url.clone(),
            name: upstream.name.clone(),
            state: status.state,
            reason,
            fault: fault.map(|(state, _)| state),
            in_flight: status.in_flight,
            reported_load: status.reported_load,
            report_note: status.report_note,
            others,
            learned: status.learned,
            weight: upstream.config.weight,
            max_in_flight: upstream.config.max_in_flight,
            engine: upstream.engine().name().into(),
            models: upstream.models(),
            requests: status.requests,
            failures: status.failures,
        }
    }
}
