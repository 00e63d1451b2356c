//! Checks the keys' `models` against the upstreams' lists, once for each configuration.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::fleet::Fleet;

/// Long enough for discovery to find the upstreams of a new configuration.
const INTERVAL: Duration = Duration::from_secs(2);

impl Fleet {
    /// Logs the warnings, for as long as it is polled.
    pub async fn check_key_models(self: Arc<Self>) {
        let mut checked = Weak::new();
        loop {
            let current = Arc::downgrade(&self.config());
            tokio::time::sleep(INTERVAL).await;
            let Some(config) = current.upgrade().filter(|_| !current.ptr_eq(&checked)) else {
                continue;
            };
            let upstreams = self.membership.upstreams();
            let lists = upstreams.iter().map(|upstream| upstream.models());
            if let Some(warnings) = config.unserved_key_models(lists) {
                warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                checked = current;
            }
        }
    }
}
