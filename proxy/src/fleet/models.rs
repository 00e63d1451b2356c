//! The merged model list, and fresh looks at the upstreams' lists.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::join_all;
use plimsoll_routing::ANY_MODEL;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::{Fleet, probe::Prober};

/// Fresh looks that may follow each other at once.
const LOOK_BURST: f64 = 20.0;
/// Fresh looks a second after that, so that a flood of unknown names does not reach the replicas.
const LOOK_RATE: f64 = 4.0;
/// One slow upstream must not hold up the answer for long.
const LOOK_TIMEOUT: Duration = Duration::from_secs(1);
const IN_USE_FOR: Duration = Duration::from_secs(5);
const MOST_SOUGHT: usize = 1024;

/// For a configured name that the upstream does not list.
fn bare_card(id: &str) -> Value {
    json!({"id": id, "object": "model", "created": 0, "owned_by": "unknown"})
}

/// Shares fresh looks between the requests that want one, and rations them.
pub struct Looks {
    ration: Mutex<Ration>,
    /// Whether an upstream has ever taken names that it does not list. It spares other fleets a lock.
    pub any_default: AtomicBool,
    /// The hashes of names that have been looked for, and when each was last used.
    sought: parking_lot::Mutex<HashMap<u64, Instant>>,
}

struct Ration {
    last_started: Instant,
    left: f64,
}

impl Looks {
    pub fn new() -> Self {
        let ration = Ration { last_started: Instant::now(), left: LOOK_BURST };
        Self {
            ration: Mutex::new(ration),
            any_default: AtomicBool::new(false),
            sought: Default::default(),
        }
    }
}

impl Fleet {
    /// The body of `GET /v1/models`, or `None` if no upstream's models are known.
    pub fn models_json(&self) -> Option<Bytes> {
        let probers: Vec<_> = self.roster.lock().probers().cloned().collect();
        let listings: Vec<_> = probers.iter().map(|p| p.upstream.listing.load_full()).collect();
        let mut merged = BTreeMap::new();
        for (prober, listing) in probers.iter().zip(&listings) {
            let listed = listing.cards.iter().filter_map(|card| Some((card["id"].as_str()?, card)));
            let configured = prober.upstream.pinned_models();
            for (id, card) in listed {
                if configured.is_none_or(|names| names.iter().any(|name| name == id)) {
                    merged.entry(id).or_insert_with(|| card.clone());
                }
            }
            for id in configured.into_iter().flatten().filter(|id| *id != ANY_MODEL) {
                merged.entry(id).or_insert_with(|| bare_card(id));
            }
        }
        let cards: Vec<_> = merged.into_values().collect();
        (!cards.is_empty()).then(|| json!({"object": "list", "data": cards}).to_string().into())
    }

    /// The body of `GET /v1/models/ID`, if an upstream is known to serve that name.
    pub fn model_json(&self, id: &str) -> Option<Bytes> {
        let probers: Vec<_> = self.roster.lock().probers().cloned().collect();
        let upstream = &probers.iter().find(|prober| prober.upstream.lists(id))?.upstream;
        let mut card = upstream.listing.load().card(id).cloned().unwrap_or_else(|| bare_card(id));
        card["id"] = id.into();
        Some(card.to_string().into())
    }

    /// Whether to call [`Self::look_for_model`] before placing a request: its model is in no list, so
    /// an upstream that takes any name would get it, although another may just have loaded it.
    pub fn is_model_in_doubt(&self, model: &str) -> bool {
        if !self.looks.any_default.load(Relaxed) || !self.balancer.takes_by_default(model) {
            return false;
        }
        let (now, mut sought) = (Instant::now(), self.looks.sought.lock());
        let in_use =
            sought.get_mut(&xxh3_64(model.as_bytes())).filter(|last| now - **last < IN_USE_FOR);
        in_use.map(|last| *last = now).is_none()
    }

    /// While the name stays in use it needs no other look, since the lists are also read regularly.
    pub async fn look_for_model(self: &Arc<Self>, model: &str) {
        self.refresh_models().await;
        let mut sought = self.looks.sought.lock();
        if sought.len() == MOST_SOUGHT {
            sought.clear();
        }
        sought.insert(xxh3_64(model.as_bytes()), Instant::now());
    }

    /// Asks the ready upstreams for their models again, since adapters are loaded at run time.
    /// When the ration is spent it returns at once, the last look being moments old.
    pub async fn refresh_models(self: &Arc<Self>) {
        let asked = Instant::now();
        let mut ration = self.looks.ration.lock().await;
        let earned = ration.last_started.elapsed().as_secs_f64() * LOOK_RATE / self.slowdown();
        let left = (ration.left + earned).min(LOOK_BURST);
        if ration.last_started > asked || left < 1.0 {
            return;
        }
        *ration = Ration { last_started: Instant::now(), left: left - 1.0 };
        // On the probes' runtime, which owns their connections and outlives the asking request.
        let looks: Vec<_> = {
            let roster = self.roster.lock();
            let look = |prober: Arc<Prober>| {
                let fleet = self.clone();
                roster.spawn(async move { prober.refresh_models(&fleet).await })
            };
            roster.probers().cloned().filter_map(look).collect()
        };
        let _ = tokio::time::timeout(LOOK_TIMEOUT, join_all(looks)).await;
    }
}
