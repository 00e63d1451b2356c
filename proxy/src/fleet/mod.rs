//! The control plane: which replicas exist, what they serve and how they are doing.
//!
//! Discovery turns each `[[upstream]]` into addresses, the roster keeps one member and one probe
//! task for each, and the probes feed the balancer. Requests touch only [`Fleet::config`],
//! [`Fleet::balancer`] and [`Fleet::new_record`].

mod discovery;
mod group;
mod listing;
mod models;
mod probe;
mod rivals;
mod roster;
mod upstream;

use std::{
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, ensure};
use arc_swap::{ArcSwap, Guard};
use http::HeaderValue;
use parking_lot::Mutex;
use plimsoll_routing::Balancer;

pub use crate::telemetry::{Ending, Record};
pub use upstream::{Engine, Upstream};

use crate::config::{Config, Source};
use crate::connector::Connector;
pub(crate) use crate::telemetry::{Journal, Search, new_recorder};
use roster::Roster;

/// Up to this many upstreams are probed at the full rate; beyond, the total rate stays level.
const FULL_RATE_UPSTREAMS: usize = 500;
/// A load report must be renewed well before the balancer lets it expire.
const MAX_SLOWDOWN: f64 = 6.0;

/// What the data path, the probes and the admin port share.
pub struct Fleet {
    source: Source,
    config: ArcSwap<Config>,
    balancer: Balancer<Upstream>,
    roster: Mutex<Roster>,
    size: AtomicUsize,
    journal: Journal,
    connector: Connector,
    looks: models::Looks,
    proxy_id: HeaderValue,
    draining: AtomicBool,
    /// Held throughout a reload. Says why the last one failed, if it did.
    reload_error: Mutex<Option<String>>,
}

impl Fleet {
    /// Loads the configuration. Nothing is probed, and so nothing routed, before [`Self::run`].
    pub fn new(source: Source) -> anyhow::Result<Arc<Self>> {
        let config = source.load()?;
        let proxy_id = format!("{:016x}", rand::random::<u64>());
        Ok(Arc::new(Self {
            source,
            balancer: Balancer::new(config.routing),
            config: ArcSwap::from_pointee(config),
            roster: Mutex::default(),
            size: AtomicUsize::new(0),
            journal: Journal::new(),
            connector: Connector::default(),
            looks: models::Looks::new(),
            proxy_id: proxy_id.try_into()?,
            draining: AtomicBool::new(false),
            reload_error: Mutex::default(),
        }))
    }

    /// Runs discovery, probes and the admin port, and returns only if that port fails.
    pub async fn run(self: Arc<Self>, admin: TcpListener) -> anyhow::Result<()> {
        self.roster.lock().start(&self);
        tokio::select! {
            served = crate::admin::serve(self.clone(), admin) => served.context("the admin port"),
            never = self.journal.keep_up(&self.balancer) => match never {},
        }
    }

    pub fn config(&self) -> Guard<Arc<Config>> {
        self.config.load()
    }

    pub fn balancer(&self) -> &Balancer<Upstream> {
        &self.balancer
    }

    pub(crate) fn connector(&self) -> &Connector {
        &self.connector
    }

    /// The value of `x-plimsoll-proxy`.
    pub fn proxy_id(&self) -> &HeaderValue {
        &self.proxy_id
    }

    /// The record of a request that arrives now, for the metrics, the log and the dashboard.
    pub fn new_record(&self) -> Record<'_> {
        Record::new(&self.journal)
    }

    /// Whether a new request could be served.
    pub fn is_ready(&self) -> bool {
        !self.is_draining() && self.balancer.is_ready()
    }

    /// Marks this process as on its way out.
    pub fn set_draining(&self) {
        self.draining.store(true, Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// Reads the configuration again, logs the result and gives the number of `[[upstream]]`s.
    /// On an error nothing changes.
    pub fn reload(self: &Arc<Self>) -> anyhow::Result<usize> {
        let mut last_error = self.reload_error.lock();
        let reloaded = self.apply_reload();
        *last_error = reloaded.as_ref().err().map(|why| format!("{why:#}"));
        match &*last_error {
            None => tracing::info!("configuration reloaded"),
            Some(why) => tracing::error!("reload failed, the last good configuration stays: {why}"),
        }
        reloaded
    }

    fn apply_reload(self: &Arc<Self>) -> anyhow::Result<usize> {
        let has_file = self.source.config.is_some();
        ensure!(has_file, "this proxy was started without --config");
        let config = Arc::new(self.source.load()?);
        // Applying the rest could drop the keys of a port that is still open to the network.
        let fixed = self.config().needing_restart(&config).join(", ");
        ensure!(fixed.is_empty(), "changing {fixed} needs a restart");
        self.balancer.configure(config.routing);
        self.config.store(config.clone());
        self.roster.lock().follow_config(self);
        Ok(config.upstreams.len())
    }

    pub(crate) fn reload_error(&self) -> Option<String> {
        self.reload_error.lock().clone()
    }

    /// Stops or resumes new requests to the upstreams that `target` names, and gives their names.
    pub(crate) async fn set_drained(
        &self,
        target: &str,
        drained: bool,
    ) -> Result<Vec<String>, String> {
        let names = self.roster.lock().set_drained(self, target, drained)?;
        if !drained {
            // It may have been restarted a moment ago, and `resume --wait` must not see it as it was.
            let probers = self.roster.lock().probed_among(&names);
            futures::future::join_all(probers.iter().map(|prober| prober.check_health(self))).await;
        }
        Ok(names)
    }

    /// The URLs that the operator has drained, for a successor.
    pub fn drained(&self) -> Vec<String> {
        self.roster.lock().drained()
    }

    /// Takes over a predecessor's drains. Call it before [`Self::run`].
    pub fn inherit_drains(&self, urls: &[String]) {
        self.roster.lock().inherit_drains(urls);
    }

    /// What discovery cannot do at present.
    pub(crate) fn discovery_problems(&self) -> Vec<String> {
        self.roster.lock().problems()
    }

    pub(crate) fn journal(&self) -> &Journal {
        &self.journal
    }

    /// How many times slower than the full rate each upstream is probed.
    fn slowdown(&self) -> f64 {
        (self.size.load(Relaxed) as f64 / FULL_RATE_UPSTREAMS as f64).clamp(1.0, MAX_SLOWDOWN)
    }

    /// Waits about `period`, longer in a large fleet. Jitter keeps probes and proxies out of step.
    async fn pause(&self, period: Duration) {
        let jitter = rand::random_range(0.8..1.2);
        tokio::time::sleep(period.mul_f64(self.slowdown() * jitter)).await;
    }
}
