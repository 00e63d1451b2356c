//! HTTP: connections, keys, limits, counting and draining. What requests mean is left to `dialect`.

mod connection;
mod listener;
mod load_report;
mod response;
mod routes;
mod timeout;
mod upload;

use std::hash::RandomState;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use plimsoll_protocol::ApiKeys;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use listener::serve;

use crate::inference::ServedModel;
use crate::load::Load;
use crate::metrics::Metrics;
use crate::settings::Settings;

/// What all connections share.
pub struct Server {
    /// Empty while the model loads.
    pub model: OnceLock<Arc<ServedModel>>,
    pub metrics: Arc<Metrics>,
    /// Once cancelled, open requests finish and new ones are refused.
    pub draining: CancellationToken,
    /// `None` if tracking is off.
    pub load: Option<Arc<Load>>,
    keys: ApiKeys,
    client_timeout: Duration,
    /// One permit for each byte of request body that may be in memory.
    buffer_budget: Arc<Semaphore>,
    /// Secretly keyed, so that no client can aim for another's hash.
    hasher: RandomState,
}

impl Server {
    pub fn new(settings: &Settings) -> Self {
        Self {
            model: OnceLock::new(),
            metrics: Arc::new(Metrics::new(settings.load_tracking)),
            draining: CancellationToken::new(),
            load: settings.load_tracking.then(Arc::default),
            keys: settings.api_keys.clone(),
            client_timeout: settings.client_timeout,
            buffer_budget: Arc::new(Semaphore::new(upload::MAX_BUFFERED_BYTES)),
            hasher: RandomState::new(),
        }
    }
}
