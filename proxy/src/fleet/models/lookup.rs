//! Reads the upstreams' model lists out of turn, when a request names a model that is in none.
//!
//! Requests that wait at the same time share one lookup, and a token bucket limits the rate, so that a
//! flood of unknown names does not reach the upstreams.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures::future::join_all;
use tokio::task::JoinHandle;
use xxhash_rust::xxh3::xxh3_64;

use crate::fleet::context::FleetContext;

const BURST: f64 = 20.0;
const LOOKUPS_PER_SECOND: f64 = 4.0;
/// Bounds how long one slow upstream can hold up the requests that wait for a lookup.
const TIMEOUT: Duration = Duration::from_secs(1);
/// A name that is used this often needs no second lookup, since the lists are also read regularly.
const REMEMBER_FOR: Duration = Duration::from_secs(5);
const MAX_REMEMBERED: usize = 1024;

pub struct ModelLookups {
    context: Arc<FleetContext>,
    /// Locked throughout a lookup, which is how requests come to share one.
    bucket: tokio::sync::Mutex<LookupBucket>,
    /// The hashes of names that have been looked up, and when each was last used.
    looked_up: parking_lot::Mutex<HashMap<u64, Instant>>,
}

struct LookupBucket {
    last_started: Instant,
    tokens: f64,
}

impl ModelLookups {
    pub fn new(context: Arc<FleetContext>) -> Self {
        let bucket = LookupBucket { last_started: Instant::now(), tokens: BURST };
        Self { context, bucket: bucket.into(), looked_up: Default::default() }
    }

    /// Whether `model` would go to a catch-all upstream, and has not been looked up lately.
    pub fn is_needed(&self, model: &str) -> bool {
        // The flag spares a fleet without catch-all upstreams the balancer's lock.
        let FleetContext { has_catch_all, balancer, .. } = &*self.context;
        if !has_catch_all.load(Relaxed) || !balancer.takes_by_default(model) {
            return false;
        }
        let (now, mut looked_up) = (Instant::now(), self.looked_up.lock());
        let last_used = looked_up.get_mut(&xxh3_64(model.as_bytes()));
        last_used.filter(|last| now - **last < REMEMBER_FOR).map(|last| *last = now).is_none()
    }

    pub fn mark_looked_up(&self, model: &str) {
        let mut looked_up = self.looked_up.lock();
        if looked_up.len() == MAX_REMEMBERED {
            looked_up.clear();
        }
        looked_up.insert(xxh3_64(model.as_bytes()), Instant::now());
    }

    /// Waits for the tasks that `spawn_reads` starts. It starts none if another lookup began after this
    /// call, or if the bucket is empty, in which case the last lookup is only moments old.
    pub async fn run(&self, spawn_reads: impl FnOnce() -> Vec<JoinHandle<()>>) {
        let asked = Instant::now();
        let mut bucket = self.bucket.lock().await;
        let elapsed = bucket.last_started.elapsed().as_secs_f64();
        let tokens = (bucket.tokens
            + elapsed * LOOKUPS_PER_SECOND / self.context.pacing.slowdown())
        .min(BURST);
        if bucket.last_started > asked || tokens < 1.0 {
            return;
        }
        *bucket = LookupBucket { last_started: Instant::now(), tokens: tokens - 1.0 };
        let _ = tokio::time::timeout(TIMEOUT, join_all(spawn_reads())).await;
    }
}
