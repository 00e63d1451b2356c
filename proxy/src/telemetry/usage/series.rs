//! The Prometheus series of usage, whose number is bounded however many keys and models there are.
//!
//! A key is under one label for good, so its sum over the models is exact wherever it has its own.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use metrics::{Counter, counter, with_local_recorder};
use metrics_exporter_prometheus::PrometheusRecorder;

use super::counts::UsageCounts;
use crate::telemetry::metrics::OTHER;

/// Keys that come into use after this many share [`OTHER_KEYS`].
const MAX_KEYS: usize = 1000;
/// Once this many pairs of key and model have series, a key's further models share [`OTHER`].
const MAX_PAIRS: usize = 2000;
/// No key's name has brackets.
const OTHER_KEYS: &str = "(other)";

#[derive(Clone, Copy)]
pub struct SeriesIndex(usize);

#[derive(Default)]
pub struct UsageSeries {
    labelled_keys: HashSet<Arc<str>>,
    by_labels: HashMap<(String, String), SeriesIndex>,
    pairs: Vec<PairSeries>,
}

struct PairSeries {
    labels: [(&'static str, String); 2],
    requests: Counter,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    output_tokens: Counter,
}

impl UsageSeries {
    /// The series in which the use of `model` by `key` is counted.
    pub fn find(
        &mut self,
        key: Option<&Arc<str>>,
        model: &str,
        recorder: &PrometheusRecorder,
    ) -> SeriesIndex {
        if self.labelled_keys.len() < MAX_KEYS {
            self.labelled_keys.extend(key.cloned());
        }
        let own = key.filter(|key| self.labelled_keys.contains(*key));
        let label = own.map_or(if key.is_some() { OTHER_KEYS } else { "" }, |name| name);
        let mut labels = (label.to_owned(), model.to_owned());
        if own.is_some() && self.pairs.len() >= MAX_PAIRS && !self.by_labels.contains_key(&labels) {
            labels.1 = OTHER.to_owned();
        }
        *self.by_labels.entry(labels).or_insert_with_key(|(key, model)| {
            self.pairs.push(with_local_recorder(recorder, || PairSeries::new(key, model)));
            SeriesIndex(self.pairs.len() - 1)
        })
    }

    pub fn add(&self, index: SeriesIndex, counts: &UsageCounts, recorder: &PrometheusRecorder) {
        let series = &self.pairs[index.0];
        series.requests.increment(counts.requests);
        series.prompt_tokens.increment(counts.prompt_tokens);
        series.cached_tokens.increment(counts.cached_tokens);
        series.output_tokens.increment(counts.output_tokens);
        for (reason, count) in &counts.refusals {
            let [key, model] = series.labels.clone();
            let labels = [key, model, ("reason", reason.name().to_owned())];
            with_local_recorder(recorder, || counter!("plimsoll_key_refusals_total", &labels))
                .increment(*count);
        }
    }
}

impl PairSeries {
    fn new(key: &str, model: &str) -> Self {
        let labels = [("key", key.to_owned()), ("model", model.to_owned())];
        Self {
            requests: counter!("plimsoll_key_requests_total", &labels),
            prompt_tokens: counter!("plimsoll_key_prompt_tokens_total", &labels),
            cached_tokens: counter!("plimsoll_key_cached_tokens_total", &labels),
            output_tokens: counter!("plimsoll_key_output_tokens_total", &labels),
            labels,
        }
    }
}
