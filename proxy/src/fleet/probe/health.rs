//! Whether an upstream can serve.

use std::time::Duration;

use plimsoll_routing::ProbeResult;

use super::{Prober, client::ProbeError};

/// The first of these that an upstream has decides. `/ready` comes first because it turns 503 while
/// a server drains, and spares SGLang a generation; some servers have only the model list.
const PATHS: [&str; 3] = ["/ready", "/health", "/v1/models"];
const WHILE_READY: Duration = Duration::from_secs(1);
const WHILE_NOT_READY: Duration = Duration::from_millis(250);

impl Prober {
    pub(super) async fn poll_health(&self) {
        let mut path = 0;
        loop {
            let is_up = self.check_from(&mut path).await;
            self.context.pause(if is_up { WHILE_READY } else { WHILE_NOT_READY }).await;
        }
    }

    /// One probe out of turn.
    pub async fn check_health(&self) {
        self.check_from(&mut 0).await;
    }

    async fn check_from(&self, path: &mut usize) -> bool {
        let probe = self.probe(path).await;
        let is_up = matches!(probe, ProbeResult::Ready | ProbeResult::Stalled(_));
        if is_up && !*self.is_up.borrow() {
            // Before any request can come: it may be back with other models.
            self.read_models().await;
        }
        self.is_up.send_if_modified(|was| std::mem::replace(was, is_up) != is_up);
        self.context.balancer.probed(self.id, probe);
        is_up
    }

    async fn probe(&self, path: &mut usize) -> ProbeResult {
        loop {
            let response = match self.client.get(PATHS[*path]).await {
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
                503 => return ProbeResult::NotReady(response.describe(PATHS[*path])),
                _ if !response.lacks_route() => {
                    return ProbeResult::Stalled(response.describe(PATHS[*path]));
                }
                _ if *path + 1 < PATHS.len() => *path += 1,
                _ => {
                    let last = response.describe(PATHS[std::mem::take(path)]);
                    return ProbeResult::Stalled(format!(
                        "it has no /ready or /health, and {last}"
                    ));
                }
            }
        }
    }
}
