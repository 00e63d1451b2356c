//! Tells a hosted API from a replica, and spares it the probes that a replica gets.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use plimsoll_routing::UpstreamState;

use super::Prober;
use crate::engine::HEALTH_PATHS;
use crate::fleet::model_list::ModelList;

const HEALTH_EVERY: Duration = Duration::from_secs(30);
const HEALTH_EVERY_WHILE_FAILING: Duration = Duration::from_secs(5);
const CHECK_EVERY: Duration = Duration::from_secs(1);

impl Prober {
    /// Whether the upstream, which has given this `list`, is a hosted API. One has a key, names no
    /// engine, and has no `/ready`, which Plimsoll's own servers have.
    pub(super) fn is_hosted_with(&self, list: &ModelList) -> bool {
        let config = &self.upstream.config;
        let by_routes = || match HEALTH_PATHS.get(self.health_path.load(Relaxed)) {
            Some(&"/ready") => false,
            // Some hosted APIs have this route, as do engines that do not name themselves.
            Some(&"/health") => config.url.tls && !list.is_empty(),
            Some(_) => true,
            // Until a probe has told, the upstream is trusted with no more than a hosted API.
            None => config.url.tls || self.upstream.is_hosted(),
        };
        let is_nameless = list.engine.is_nameless();
        config.hosted.unwrap_or_else(|| config.api_key.is_some() && is_nameless && by_routes())
    }

    /// Waits for a hosted API's next health probe. That is due at once if a request has failed
    /// there, since only a probe brings back an upstream that refused a connection.
    pub(super) async fn pause_for_hosted(&self, has_passed: bool) {
        let failures = || self.context.balancer.status(self.id).map(|status| status.failures);
        let (since, failures_before) = (Instant::now(), failures());
        let period = if has_passed { HEALTH_EVERY } else { HEALTH_EVERY_WHILE_FAILING };
        loop {
            self.context.pacing.pause(CHECK_EVERY).await;
            let status = self.context.balancer.status(self.id);
            let is_down = status.is_some_and(|it| it.state == UpstreamState::Down);
            if since.elapsed() >= period || is_down || failures() != failures_before {
                return;
            }
        }
    }
}
