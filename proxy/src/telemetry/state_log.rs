//! Logs each upstream's changes of state.

use std::collections::HashMap;

use plimsoll_routing::{UpstreamId, UpstreamState, UpstreamStatus};

use crate::fleet::Upstream;

#[derive(Default)]
pub struct StateLog {
    /// Each upstream's last logged state. A starting upstream's reason is kept too, so that a new
    /// reason for not starting gets a line.
    logged: HashMap<UpstreamId, (UpstreamState, Option<String>)>,
}

impl StateLog {
    pub fn log_changes(&mut self, statuses: Vec<UpstreamStatus<Upstream>>) {
        use UpstreamState::*;
        let before = std::mem::replace(&mut self.logged, HashMap::with_capacity(statuses.len()));
        for status in statuses {
            let (state, reason) = match status.undrained {
                Some((Down, cause)) => (Down, format!("{cause}; {}", status.reason)),
                _ => (status.state, status.reason),
            };
            // An upstream turns busy and back with the traffic, which is not worth a line.
            let state = if state == Busy { Ready } else { state };
            let current = (state, (state == Starting).then(|| reason.clone()));
            let (upstream, url) = (&*status.upstream.name, status.upstream.url.as_str());
            let (word, reason) = (state.as_str(), reason.as_str());
            match state {
                _ if before.get(&status.id) == Some(&current) => {}
                Down | Ejected | Suspect => {
                    tracing::warn!(upstream, url, reason, "upstream is {word}")
                }
                _ => tracing::info!(upstream, url, reason, "upstream is {word}"),
            }
            self.logged.insert(status.id, current);
        }
    }
}
