//! HTTP: connections, keys, limits, counting and draining. What requests mean is left to `dialect`.

mod connection;
mod listener;
mod load_report;
mod response;
mod resume;
mod routes;
mod timeout;
mod upload;

use std::hash::RandomState;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use plimsoll_protocol::ApiKeys;
use plimsoll_settings::Secret;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use listener::serve;

use crate::inference::ServedModel;
use crate::load::LoadCounter;
use crate::metrics::Metrics;
use crate::settings::ReplicaSettings;

/// What all connections share.
pub struct ServerState {
    /// Empty while the model loads.
    pub model: OnceLock<Arc<ServedModel>>,
    pub metrics: Arc<Metrics>,
    /// Once cancelled, open requests finish and new ones are refused.
    pub draining: CancellationToken,
    /// `None` if load tracking is off.
    pub load: Option<Arc<LoadCounter>>,
    keys: ApiKeys,
    client_timeout: Duration,
    /// One permit for each byte of request body that may be in memory.
    buffer_budget: Arc<Semaphore>,
    /// Hashes credentials and proxy ids. Its key is random, so that no client can forge a collision.
    hasher: RandomState,
}

impl ServerState {
    pub fn new(settings: &ReplicaSettings) -> Self {
        let tracks_load = !settings.no_load_tracking;
        Self {
            model: OnceLock::new(),
            metrics: Arc::new(Metrics::new(tracks_load)),
            draining: CancellationToken::new(),
            load: tracks_load.then(Arc::default),
            keys: ApiKeys::new(settings.api_keys.iter().map(Secret::expose)),
            client_timeout: settings.client_timeout,
            buffer_budget: Arc::new(Semaphore::new(upload::MAX_BUFFERED_BYTES)),
            hasher: RandomState::new(),
        }
    }
}
