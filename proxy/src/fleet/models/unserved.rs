//! Checks the models that keys and `[[model]]`s name against the upstreams' lists.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::config::ProxyConfig;
use crate::fleet::{Fleet, Upstream};

/// Long enough for discovery to find the upstreams of a new configuration.
const INTERVAL: Duration = Duration::from_secs(2);

impl Fleet {
    /// The warnings for `config`. `None` while a list is unknown.
    pub(crate) fn unserved_models(&self, config: &ProxyConfig) -> Option<Vec<String>> {
        let upstreams = self.membership.upstreams();
        let list = |it: &Arc<Upstream>| it.models().or_else(|| it.is_hosted().then(Vec::new));
        config.unserved_models(upstreams.iter().map(list))
    }

    /// Logs the warnings, for as long as it is polled.
    pub async fn warn_of_unserved_models(self: Arc<Self>) {
        let mut checked = Weak::new();
        loop {
            let current = Arc::downgrade(&self.config());
            tokio::time::sleep(INTERVAL).await;
            let Some(config) = current.upgrade().filter(|_| !current.ptr_eq(&checked)) else {
                continue;
            };
            if let Some(warnings) = self.unserved_models(&config) {
                warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                checked = current;
            }
        }
    }
}
