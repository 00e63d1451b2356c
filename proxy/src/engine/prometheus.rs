//! Reads an engine's gauges from Prometheus text. It searches for the few series that are wanted,
//! since parsing a page of histograms would cost far more.

use std::collections::BTreeMap;

use memchr::memmem;
use plimsoll_routing::EngineGauges;

/// One engine's series. Every name follows `prefix`.
pub(super) struct GaugeNames {
    pub prefix: &'static str,
    /// Labels whose series repeat one value, or split it again, and so must not be added up.
    pub redundant_labels: &'static [&'static str],
    pub running: &'static str,
    pub waiting: &'static str,
    /// Counters whose sum moves while the engine works.
    pub progress: &'static [&'static str],
    /// The share of the KV cache that is in use.
    pub kv_usage: fn(&MetricsPage) -> Option<f64>,
    pub kv_tokens_total: fn(&MetricsPage) -> Option<f64>,
}

/// Reads `body` by the first of `engines` whose count of running requests it has.
pub(super) fn gauges<'a>(
    body: &[u8],
    engines: impl IntoIterator<Item = &'a GaugeNames>,
) -> Option<EngineGauges> {
    let text = format!("\n{}", str::from_utf8(body).ok()?);
    engines.into_iter().find_map(|names| {
        let page = MetricsPage {
            text: &text,
            prefix: names.prefix,
            redundant_labels: names.redundant_labels,
        };
        let running = page.count(names.running)?;
        let progress = names.progress.iter().filter_map(|name| page.sum(name));
        Some(EngineGauges {
            running: Some(running),
            waiting: page.count(names.waiting),
            tokens_processed: progress.reduce(|a, b| a + b),
            kv_usage: (names.kv_usage)(&page).filter(|usage| (0.0..=1.0).contains(usage)),
            kv_tokens_total: (names.kv_tokens_total)(&page).map(|n| n as u64).filter(|n| *n > 0),
            started_at: MetricsPage { prefix: "", ..page }.sum("process_start_time_seconds"),
        })
    })
}

/// The series of one page whose names start with `prefix`.
pub(super) struct MetricsPage<'a> {
    /// Starts with a line break, so that every series follows one.
    text: &'a str,
    prefix: &'static str,
    redundant_labels: &'static [&'static str],
}

impl<'a> MetricsPage<'a> {
    /// The labels and value of each series called `name`.
    pub fn samples(&self, name: &str) -> Vec<(&'a str, f64)> {
        let start = format!("\n{}{name}", self.prefix);
        let sample = |at: usize| {
            let rest = self.text[at + start.len()..].lines().next()?;
            let (labels, value) = match rest.strip_prefix('{') {
                Some(labelled) => labelled.rsplit_once('}')?,
                None => ("", rest.strip_prefix(' ')?),
            };
            let value: f64 = value.split_whitespace().next()?.parse().ok()?;
            (value.is_finite() && value >= 0.0).then_some((labels, value))
        };
        let found = memmem::find_iter(self.text.as_bytes(), &start);
        found.filter_map(sample).collect()
    }

    /// Adds up the series called `name`. Of those that differ only in redundant labels, the
    /// greatest counts.
    pub fn sum(&self, name: &str) -> Option<f64> {
        let mut distinct = BTreeMap::new();
        for (labels, value) in self.samples(name) {
            let is_redundant = |pair: &str| {
                pair.split_once('=')
                    .is_some_and(|(label, _)| self.redundant_labels.contains(&label))
            };
            let key: Vec<_> = labels.split(',').filter(|pair| !is_redundant(pair)).collect();
            let most = distinct.entry(key).or_insert(value);
            *most = value.max(*most);
        }
        distinct.into_values().reduce(|a, b| a + b)
    }

    pub fn mean(&self, name: &str) -> Option<f64> {
        let samples = self.samples(name);
        let total = samples.iter().map(|(_, v)| *v).reduce(|a, b| a + b)?;
        Some(total / samples.len() as f64)
    }

    fn count(&self, name: &str) -> Option<u32> {
        self.sum(name).map(|count| count as u32)
    }
}

pub(super) fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    let value = |pair: &'a str| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"');
    labels.split(',').find_map(value)
}
