//! `GET /load`: one report, or a stream of them for a proxy that asks.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use plimsoll_protocol::{ApiError, LoadReport, sse};
use tokio::time::{sleep, timeout};

use super::ServerState;
use crate::dialect::{Payload, SseStream};
use crate::load::{LoadCounter, ProxyId};
use crate::metrics::Metrics;

/// Changes closer together than this share a report.
const MIN_INTERVAL: Duration = Duration::from_millis(5);
/// A report is repeated after this long without a change.
const HEARTBEAT: Duration = Duration::from_millis(250);

pub fn respond(
    server: &ServerState,
    proxy: Option<ProxyId>,
    pushed: bool,
) -> Result<Payload, ApiError> {
    let load = server.load.as_ref().ok_or_else(|| {
        let message = "Load tracking is off: this replica was started with --no-load-tracking.";
        ApiError::new(503, message).with_code("load_tracking_off")
    })?;
    Ok(if pushed {
        let reports = push(load.clone(), server.metrics.clone(), proxy);
        Payload::Events(reports.take_until(server.draining.clone().cancelled_owned()).boxed(), None)
    } else {
        // A polled report has no `own_load`: a proxy that polls subtracts its own requests itself.
        Payload::json(&report(load, &server.metrics, None))
    })
}

fn push(load: Arc<LoadCounter>, metrics: Arc<Metrics>, proxy: Option<ProxyId>) -> SseStream {
    let reports = stream::unfold(None, move |sent| {
        let (load, metrics) = (load.clone(), metrics.clone());
        async move {
            if let Some(sent) = sent {
                sleep(MIN_INTERVAL).await;
                let changed = load.changed();
                if report(&load, &metrics, proxy) == sent {
                    let _ = timeout(HEARTBEAT, changed).await;
                }
            }
            let report = report(&load, &metrics, proxy);
            let json = serde_json::to_vec(&report).expect("a report is plain numbers");
            Some((Ok(sse::encode(&json)), Some(report)))
        }
    });
    reports.boxed()
}

fn report(load: &LoadCounter, metrics: &Metrics, proxy: Option<ProxyId>) -> LoadReport {
    let (total, own_load) = load.read(proxy);
    let stats = *metrics.stats.lock();
    LoadReport {
        server_load: total as i64,
        own_load,
        extra_sequences: Some(load.extra_sequences()),
        shares_steps: true,
        running: Some(stats.running as u64),
        waiting: Some(stats.waiting as u64),
        kv_tokens_used: Some(stats.kv_tokens_used as u64),
        kv_tokens_total: Some(stats.kv_tokens_total as u64),
        prefill_tokens_waiting: Some(stats.prefill_tokens_waiting as u64),
    }
}
