//! Asks one upstream how it is, and tells the balancer.

mod client;
mod gauges;
mod health;
mod load;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use plimsoll_routing::{ANY_MODEL, UpstreamId};
use tokio::sync::watch;

use super::{Fleet, Upstream, listing::Listing};
use client::Client;

const MODELS_EVERY: Duration = Duration::from_secs(5);

pub struct Prober {
    pub id: UpstreamId,
    pub upstream: Arc<Upstream>,
    client: Client,
    /// False until the first health probe, and while connections fail or the model loads.
    is_up: watch::Sender<bool>,
}

impl Prober {
    pub fn new(id: UpstreamId, upstream: Arc<Upstream>) -> Self {
        Self {
            id,
            client: Client::new(upstream.clone()),
            upstream,
            is_up: watch::Sender::new(false),
        }
    }

    /// Each loop has its own pace, so that a route that hangs delays no other.
    pub async fn run(self: Arc<Self>, fleet: Arc<Fleet>) {
        tokio::join!(
            self.follow_health(&fleet),
            self.follow_models(&fleet),
            self.follow_load(&fleet),
            self.follow_gauges(&fleet),
        );
    }

    async fn until_up(&self) {
        let _ = self.is_up.subscribe().wait_for(|is_up| *is_up).await;
    }

    async fn follow_models(&self, fleet: &Fleet) {
        loop {
            fleet.pause(MODELS_EVERY).await;
            self.refresh_models(fleet).await;
        }
    }

    pub async fn refresh_models(&self, fleet: &Fleet) {
        if *self.is_up.borrow() {
            self.read_models(fleet).await;
        }
    }

    /// A passing fault leaves the last list in place, so that its requests wait rather than fail.
    async fn read_models(&self, fleet: &Fleet) {
        let listing = match self.client.get(fleet, "/v1/models").await {
            Ok(answer) if answer.status == 200 => Listing::parse(&answer.body),
            Ok(answer) if answer.lacks_route() => Listing::default(),
            _ => return,
        };
        if **self.upstream.listing.load() != listing {
            self.upstream.listing.store(Arc::new(listing));
            self.publish_models(fleet);
        }
    }

    pub fn publish_models(&self, fleet: &Fleet) {
        let (balancer, upstream) = (&fleet.balancer, &self.upstream);
        let (models, ignores_name) = (upstream.models(), upstream.ignores_name());
        if ignores_name || models.iter().flatten().any(|name| name == ANY_MODEL) {
            fleet.looks.any_default.store(true, Relaxed);
        }
        balancer.set_ignores_name(self.id, ignores_name);
        balancer.set_models(self.id, models);
        let known = Some(upstream.engine()).filter(|&engine| engine != super::Engine::Unknown);
        balancer.set_engine(self.id, known.map(|engine| engine as u8));
        balancer.set_continues(self.id, upstream.engine().continues_streams());
    }
}
