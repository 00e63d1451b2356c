//! The pace at which probes and lookups repeat, which slows as the fleet grows.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

/// Up to this many upstreams are probed at the full rate. Beyond it, the total rate stays level.
const FULL_RATE_UPSTREAMS: usize = 500;
/// A load report must be renewed well before the balancer lets it expire.
const MAX_SLOWDOWN: f64 = 6.0;

#[derive(Default)]
pub struct Pacing {
    upstream_count: AtomicUsize,
}

impl Pacing {
    pub fn set_upstream_count(&self, count: usize) {
        self.upstream_count.store(count, Relaxed);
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
