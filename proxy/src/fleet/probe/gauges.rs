//! Scrapes an engine's `/metrics` for its queue, its KV cache and its progress.

use std::time::Duration;

use super::Prober;
use crate::engine;

/// No more often, since rendering the page takes a Python engine milliseconds of its request loop.
const SCRAPE_EVERY: Duration = Duration::from_secs(2);
/// How often to look again at an upstream that has no `/metrics`, or that must not be scraped.
const RECHECK_EVERY: Duration = Duration::from_secs(10);

impl Prober {
    pub(super) async fn poll_gauges(&self) {
        loop {
            self.until_up().await;
            let has_metrics =
                self.upstream.engine().profile().may_be_scraped && self.scrape().await;
            self.context.pacing.pause(if has_metrics { SCRAPE_EVERY } else { RECHECK_EVERY }).await;
        }
    }

    /// Returns false if the upstream lacks the route.
    async fn scrape(&self) -> bool {
        let poll = self.context.balancer.begin_poll(self.id);
        let Ok(response) = self.client.get("/metrics").await else { return true };
        if let Some(gauges) = engine::parse_gauges(&response.body) {
            self.context.balancer.gauges_polled(poll, gauges);
        }
        !response.lacks_route()
    }
}
