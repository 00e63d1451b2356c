//! Warns of a model in a `[[key]]` that nothing serves. It is not a mistake, since its upstream may
//! have been taken out for a while.

use std::collections::BTreeSet;

use plimsoll_routing::ANY_MODEL;
use plimsoll_settings::closest;

use super::ProxyConfig;

const MAX_WARNINGS: usize = 20;

impl ProxyConfig {
    /// The warnings that the file alone gives grounds for.
    pub fn warnings(&self) -> Vec<String> {
        let lists = self.upstreams.iter().map(|upstream| upstream.models.clone());
        self.unserved_key_models(lists).unwrap_or_default()
    }

    /// A warning for each such model, given each upstream's list. `None` while a list is unknown.
    pub fn unserved_key_models(
        &self,
        lists: impl Iterator<Item = Option<Vec<String>>>,
    ) -> Option<Vec<String>> {
        let lists = lists.collect::<Option<Vec<_>>>().filter(|lists| !lists.is_empty())?;
        let served: BTreeSet<&str> = lists.iter().flatten().map(String::as_str).collect();
        if served.contains(ANY_MODEL) {
            return Some(Vec::new());
        }
        let keys = self.keys.named().iter();
        let named = keys.flat_map(|key| key.models.iter().flatten().map(move |it| (&key.name, it)));
        let mut seen = BTreeSet::new();
        let unserved =
            named.filter(|(_, model)| !served.contains(model.as_str()) && seen.insert(*model));
        let warn = |(key, model): (_, &String)| {
            let near = closest(model, served.iter().copied());
            let advice = near.map(|near| format!("; did you mean `{near}`?")).unwrap_or_default();
            format!("the key {key} names the model `{model}`, which no upstream serves{advice}")
        };
        Some(unserved.take(MAX_WARNINGS).map(warn).collect())
    }
}
