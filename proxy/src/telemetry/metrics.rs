//! Prometheus series of requests. No label takes a value that a client made up.

use std::time::Duration;

use foldhash::HashMap;
use metrics::{
    Counter, Histogram, counter, describe_counter, describe_histogram, histogram,
    with_local_recorder,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use super::record::RequestRecord;

/// Models beyond this many, and names that no upstream lists, are counted as "other".
const MAX_MODELS: usize = 64;
const OTHER: &str = "other";
const BUCKET_SECONDS: [f64; 16] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 300.0, 1200.0,
];

pub fn new_recorder() -> PrometheusRecorder {
    let builder = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS);
    builder.expect("there are buckets").build_recorder()
}

pub struct RequestMetrics {
    recorder: PrometheusRecorder,
    /// Each model's series. Looking a handle up here is far cheaper than asking the recorder.
    by_model: HashMap<String, ModelMetrics>,
    retries: Counter,
    continuations: Counter,
    moves: Counter,
    output_tokens: Counter,
}

struct ModelMetrics {
    /// `plimsoll_requests_total`, by route and outcome.
    requests: Vec<((&'static str, &'static str), Counter)>,
    queue: Histogram,
    first_token: Histogram,
    duration: Histogram,
    prompt_tokens: Counter,
    cached_tokens: Counter,
}

impl RequestMetrics {
    pub fn new(recorder: PrometheusRecorder) -> Self {
        let (retries, continuations, moves, output_tokens) = with_local_recorder(&recorder, || {
            describe();
            (
                counter!("plimsoll_retries_total"),
                counter!("plimsoll_continuations_total"),
                counter!("plimsoll_moves_total"),
                counter!("plimsoll_output_tokens_total"),
            )
        });
        Self {
            recorder,
            by_model: HashMap::default(),
            retries,
            continuations,
            moves,
            output_tokens,
        }
    }

    pub fn set_output_tokens(&self, total: u64) {
        self.output_tokens.absolute(total);
    }

    pub fn record_first_token(
        &mut self,
        record: &RequestRecord,
        waited: Duration,
        is_listed: impl Fn(&str) -> bool,
    ) {
        self.with_model(record, is_listed, |series, _, _| series.first_token.record(waited));
    }

    pub fn record_end(
        &mut self,
        record: &RequestRecord,
        total: Duration,
        is_listed: impl Fn(&str) -> bool,
    ) {
        if record.attempts > 1 {
            let retries = (record.attempts - 1).saturating_sub(record.continuations);
            self.retries.increment(retries.into());
            self.continuations.increment(record.continuations.into());
        }
        if record.moves > 0 {
            self.moves.increment(record.moves.into());
        }
        self.with_model(record, is_listed, |series, recorder, model| {
            series.record_end(recorder, model, record, total);
        });
    }

    /// Gives `update` the series of the request's model, and their label. A model gets series of its
    /// own only if `is_listed` says that the request's upstream lists it.
    fn with_model(
        &mut self,
        record: &RequestRecord,
        is_listed: impl Fn(&str) -> bool,
        update: impl FnOnce(&mut ModelMetrics, &PrometheusRecorder, &str),
    ) {
        let named = record.model.as_deref().unwrap_or(OTHER);
        if let Some(series) = self.by_model.get_mut(named) {
            return update(series, &self.recorder, named);
        }
        let has_room = self.by_model.len() < MAX_MODELS;
        let model = if has_room && is_listed(named) { named } else { OTHER };
        let register = || with_local_recorder(&self.recorder, || ModelMetrics::new(model));
        let series = self.by_model.entry(model.to_owned()).or_insert_with(register);
        update(series, &self.recorder, model);
    }
}

impl ModelMetrics {
    fn new(model: &str) -> Self {
        let labels = [("model", model.to_owned())];
        Self {
            requests: Vec::new(),
            queue: histogram!("plimsoll_queue_wait_seconds", &labels),
            first_token: histogram!("plimsoll_time_to_first_token_seconds", &labels),
            duration: histogram!("plimsoll_request_duration_seconds", &labels),
            prompt_tokens: counter!("plimsoll_prompt_tokens_total", &labels),
            cached_tokens: counter!("plimsoll_cached_tokens_total", &labels),
        }
    }

    fn record_end(
        &mut self,
        recorder: &PrometheusRecorder,
        model: &str,
        record: &RequestRecord,
        total: Duration,
    ) {
        let key @ (route, outcome) = (record.route_name(), record.outcome());
        match self.requests.iter().find(|(known, _)| *known == key) {
            Some((_, requests)) => requests.increment(1),
            None => {
                let requests = with_local_recorder(recorder, || {
                    let labels = [("model", model), ("route", route), ("outcome", outcome)];
                    let labels = labels.map(|(name, value)| (name, value.to_owned()));
                    counter!("plimsoll_requests_total", &labels)
                });
                requests.increment(1);
                self.requests.push((key, requests));
            }
        }
        // Instant refusals are left out, since they would make the queue look fast just when it is
        // full.
        if record.attempts > 0 || !record.queued.is_zero() {
            self.queue.record(record.queued);
        }
        if outcome == "ok" && record.route.is_some_and(|route| route.counts_as_load()) {
            self.duration.record(total);
        }
        if let Some(usage) = record.usage {
            self.prompt_tokens.increment(usage.prompt_tokens);
            self.cached_tokens.increment(usage.cached_tokens.unwrap_or(0));
        }
    }
}

fn describe() {
    for (name, help) in [
        ("plimsoll_requests_total", "Requests that have ended."),
        ("plimsoll_retries_total", "Attempts repeated before the client had a byte."),
        ("plimsoll_continuations_total", "Broken streams continued on another upstream."),
        ("plimsoll_moves_total", "Requests moved off an upstream that was drained or stopping."),
        ("plimsoll_output_tokens_total", "Tokens relayed: stream events, topped up from usage."),
        ("plimsoll_prompt_tokens_total", "Prompt tokens, from the answers that carry usage."),
        ("plimsoll_cached_tokens_total", "Prompt tokens that answers report as cached."),
    ] {
        describe_counter!(name, help);
    }
    for (name, help) in [
        ("plimsoll_queue_wait_seconds", "Time spent in the proxy's queue."),
        ("plimsoll_time_to_first_token_seconds", "From arrival to a stream's first event."),
        ("plimsoll_request_duration_seconds", "From arrival to the end of a successful answer."),
    ] {
        describe_histogram!(name, help);
    }
}
