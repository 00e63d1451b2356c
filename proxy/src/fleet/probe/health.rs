//! Active health checks: asks whether an upstream can serve.

use std::time::Duration;

use plimsoll_routing::ProbeResult;

use super::{Prober, client::ProbeError};
use crate::engine::HEALTH_PATHS;

const INTERVAL_WHILE_UP: Duration = Duration::from_secs(1);
const INTERVAL_WHILE_DOWN: Duration = Duration::from_millis(250);

impl Prober {
    pub(super) async fn poll_health(&self) {
        let mut path = 0;
        loop {
            let is_up = self.check_from(&mut path).await;
            self.context
                .pacing
                .pause(if is_up { INTERVAL_WHILE_UP } else { INTERVAL_WHILE_DOWN })
                .await;
        }
    }

    /// Runs one health probe now, besides the regular ones.
    pub async fn check_health(&self) {
        self.check_from(&mut 0).await;
    }

    /// `path` indexes the first health path to try, and is left at the one that decided.
    async fn check_from(&self, path: &mut usize) -> bool {
        let probe = self.probe(path).await;
        let is_up = matches!(probe, ProbeResult::Ready | ProbeResult::Stalled(_));
        if is_up && !*self.is_up.borrow() {
            // The upstream may be back with other models, which must be known before it gets a request.
            self.read_models().await;
        }
        self.is_up.send_if_modified(|was| std::mem::replace(was, is_up) != is_up);
        self.context.balancer.probed(self.id, probe);
        is_up
    }

    async fn probe(&self, path: &mut usize) -> ProbeResult {
        loop {
            let response = match self.client.get(HEALTH_PATHS[*path]).await {
                Ok(response) => response,
                Err(ProbeError::Stalled(why)) => return ProbeResult::Stalled(why),
                Err(ProbeError::Unreachable(why)) => {
                    // Whatever comes back at this address may be another program.
                    *path = 0;
                    return ProbeResult::Unreachable(why);
                }
            };
            match response.status {
                200..=299 => return ProbeResult::Ready,
                503 => return ProbeResult::NotReady(response.describe(HEALTH_PATHS[*path])),
                _ if !response.lacks_route() => {
                    return ProbeResult::Stalled(response.describe(HEALTH_PATHS[*path]));
                }
                _ if *path + 1 < HEALTH_PATHS.len() => *path += 1,
                _ => {
                    let last = response.describe(HEALTH_PATHS[std::mem::take(path)]);
                    return ProbeResult::Stalled(format!(
                        "it has no /ready or /health, and {last}"
                    ));
                }
            }
        }
    }
}
