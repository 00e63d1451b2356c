//! What the fleet's background tasks share, and the pace at which they repeat.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use arc_swap::ArcSwap;
use http::HeaderValue;
use plimsoll_routing::Balancer;

use super::upstream::Upstream;
use crate::config::ProxyConfig;

/// Up to this many upstreams are probed at the full rate. Beyond it, the total rate stays level.
const FULL_RATE_UPSTREAMS: usize = 500;
/// A load report must be renewed well before the balancer lets it expire.
const MAX_SLOWDOWN: f64 = 6.0;

pub struct FleetContext {
    pub config: ArcSwap<ProxyConfig>,
    pub balancer: Balancer<Upstream>,
    /// Random for each process, so that an upstream can report each proxy's share of its load.
    pub proxy_id: HeaderValue,
    /// Whether any upstream has ever taken model names that it does not list.
    pub has_catch_all: AtomicBool,
    pub upstream_count: AtomicUsize,
}

impl FleetContext {
    pub fn new(config: ProxyConfig) -> Self {
        let proxy_id = format!("{:016x}", rand::random::<u64>());
        Self {
            balancer: Balancer::new(config.routing),
            config: ArcSwap::from_pointee(config),
            proxy_id: proxy_id.try_into().expect("hex digits are a valid header value"),
            has_catch_all: AtomicBool::new(false),
            upstream_count: AtomicUsize::new(0),
        }
    }

    /// How many times slower than the full rate each upstream is probed.
    pub fn slowdown(&self) -> f64 {
        let upstreams = self.upstream_count.load(Relaxed);
        (upstreams as f64 / FULL_RATE_UPSTREAMS as f64).clamp(1.0, MAX_SLOWDOWN)
    }

    /// Sleeps for about `period`, or longer in a large fleet. Jitter keeps probes, and proxies, from
    /// falling into step.
    pub async fn pause(&self, period: Duration) {
        let jitter = rand::random_range(0.8..1.2);
        tokio::time::sleep(period.mul_f64(self.slowdown() * jitter)).await;
    }
}
