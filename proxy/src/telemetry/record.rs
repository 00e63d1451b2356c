//! The one description of a request, in flight or ended, that every output of telemetry reads.

use std::{sync::Arc, time::Duration};

use opentelemetry::trace::TraceId;
use plimsoll_protocol::Route;
use plimsoll_routing::{Placement, TokenUsage};
use tokio::time::Instant;

use super::{format::truncate, refusal::RefusalReason};

/// nginx's status for a client that left before its response. It is logged, never sent.
const CLIENT_LEFT: u16 = 499;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ResponseEnding {
    /// The whole response was sent, whatever its status.
    #[default]
    Complete,
    /// The client left first.
    Cancelled,
    /// The response broke off or held an error event, after its status had been sent.
    Failed,
}

/// An attempt that a request has left behind.
#[derive(Clone, serde::Serialize)]
pub struct EarlierAttempt {
    pub upstream: String,
    /// Empty if the attempt did not fail.
    pub error: String,
}

/// A request's tokens, counted alike on every API.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TokenCounts {
    /// The whole prompt, with its cached part.
    pub prompt: u64,
    pub cached: u64,
    pub output: u64,
    /// The upstream reported these counts for the whole response.
    pub is_exact: bool,
}

impl TokenCounts {
    pub(super) fn is_estimate(self) -> bool {
        !self.is_exact && self != Self::default()
    }
}

/// What is known of one request. Durations count from its arrival, except `queued`.
#[derive(Clone)]
pub struct RequestRecord {
    pub arrived: Instant,
    pub id: String,
    pub(super) trace_id: Option<TraceId>,
    /// `None` for a path that is not served.
    pub route: Option<Route>,
    /// The name of the client's `[[key]]`, if it has one.
    pub key: Option<Arc<str>>,
    /// The name that the client asked for.
    pub model: Option<String>,
    /// The upstream's model that the request was last meant for, if a `[[model]]` has that name.
    pub served_model: Option<Arc<str>>,
    /// The request went to one of its model's fallbacks.
    pub is_fallback: bool,
    pub streamed: bool,
    /// The upstream of the latest attempt, and why the router chose it.
    pub(super) upstream_name: Option<Arc<str>>,
    pub(super) placement: Option<Placement>,
    pub(super) earlier: Vec<EarlierAttempt>,
    pub status: Option<u16>,
    pub ending: ResponseEnding,
    /// What went wrong, even if a retry hid it from the client. It must hold no prompt and no key.
    pub error: Option<String>,
    /// Attempts begun, continuations included.
    pub attempts: u32,
    pub continuations: u32,
    /// Times that the request left a live upstream on purpose. They are not attempts.
    pub moves: u32,
    /// The time until the request's body had arrived.
    pub upload: Duration,
    /// The time spent in the queue over all attempts, less the wait that began at `queued_since`.
    pub(super) queued: Duration,
    pub(super) queued_since: Option<Instant>,
    pub(super) first_token: Option<Duration>,
    /// `None` until the request ends.
    pub(super) total: Option<Duration>,
    /// Why the proxy turned the request away, if it did.
    pub refusal: Option<RefusalReason>,
    /// The upstream's own count of the whole response. [`Self::tokens`] covers every request.
    pub usage: Option<TokenUsage>,
    /// What is known or guessed of a request that an upstream worked on, and gave no such count for.
    pub estimate: TokenUsage,
    /// Output events relayed. Each holds at least one token.
    pub events: u32,
}

impl RequestRecord {
    pub(super) fn new(arrived: Instant) -> Self {
        Self {
            arrived,
            id: String::new(),
            trace_id: None,
            route: None,
            key: None,
            model: None,
            served_model: None,
            is_fallback: false,
            streamed: false,
            upstream_name: None,
            placement: None,
            earlier: Vec::new(),
            status: None,
            ending: ResponseEnding::default(),
            error: None,
            attempts: 0,
            continuations: 0,
            moves: 0,
            upload: Duration::ZERO,
            queued: Duration::ZERO,
            queued_since: None,
            first_token: None,
            total: None,
            refusal: None,
            usage: None,
            estimate: TokenUsage::default(),
            events: 0,
        }
    }

    /// Requests for the proxy's health and load are left out of every output.
    pub(super) fn is_probe(&self) -> bool {
        matches!(self.route, Some(Route::Health | Route::Ready | Route::Load))
    }

    pub(super) fn is_active(&self) -> bool {
        self.total.is_none()
    }

    /// From the request's arrival to its end, or to `now` while it is active.
    pub(super) fn duration(&self, now: Instant) -> Duration {
        self.total.unwrap_or_else(|| now - self.arrived)
    }

    /// How long a stream went, or has gone, without a first token.
    pub(super) fn first_token_wait(&self, now: Instant) -> Option<Duration> {
        self.first_token.or_else(|| self.streamed.then(|| self.duration(now)))
    }

    pub(super) fn final_status(&self) -> u16 {
        self.status.unwrap_or(CLIENT_LEFT)
    }

    pub(super) fn route_name(&self) -> &'static str {
        self.route.map_or("other", Route::name)
    }

    /// One word for how the request ended, or for what it is doing while it is active.
    pub(super) fn outcome(&self) -> &'static str {
        if self.is_active() {
            return match (self.queued_since, self.first_token) {
                (Some(_), _) => "queued",
                (None, None) => "waiting",
                (None, Some(_)) => "streaming",
            };
        }
        match (self.ending, self.final_status()) {
            (ResponseEnding::Cancelled, _) => "cancelled",
            (ResponseEnding::Failed, _) | (_, 500..) => "failed",
            _ if self.refusal.is_some_and(RefusalReason::is_key_limit) => "limited",
            (_, 429) => "overloaded",
            (_, 400..) => "rejected",
            _ => "ok",
        }
    }

    /// Whether the request failed or was retried because of the fleet, and not of its client.
    pub(super) fn is_troubled(&self) -> bool {
        if self.is_active() {
            return self.error.is_some();
        }
        self.attempts > 1 || matches!(self.outcome(), "failed" | "overloaded")
    }

    /// The best known counts, once for the request however many attempts it took. They are 0 if no
    /// model worked on it, or if it failed before its client had any output.
    #[inline]
    pub fn tokens(&self) -> TokenCounts {
        // Reading a stored response repeats the usage of the request that made it.
        if !self.route.is_some_and(Route::counts_as_load) {
            return TokenCounts::default();
        }
        let known = self.usage.unwrap_or(self.estimate);
        let least_output = if self.usage.is_some() { 0 } else { self.events.into() };
        TokenCounts {
            prompt: known.prompt_tokens,
            cached: known.cached_tokens.unwrap_or(0).min(known.prompt_tokens),
            output: known.completion_tokens.max(least_output),
            is_exact: self.usage.is_some(),
        }
    }

    pub(super) fn prompt_tokens(&self) -> Option<u64> {
        Some(self.tokens().prompt).filter(|&tokens| tokens > 0)
    }

    pub(super) fn output_tokens(&self) -> u64 {
        self.tokens().output
    }
}

/// Room for a copy of a record. It keeps its buffers, so a steady flow of requests allocates nothing.
#[derive(Clone)]
pub struct RecordSlot {
    record: RequestRecord,
    is_filled: bool,
}

impl Default for RecordSlot {
    fn default() -> Self {
        Self { record: RequestRecord::new(Instant::now()), is_filled: false }
    }
}

impl RecordSlot {
    pub fn get(&self) -> Option<&RequestRecord> {
        self.is_filled.then_some(&self.record)
    }

    /// Copies `source`, with its text truncated.
    pub fn fill(&mut self, source: &RequestRecord) {
        let old = &mut self.record;
        let mut earlier = std::mem::take(&mut old.earlier);
        earlier.clone_from(&source.earlier);
        self.record = RequestRecord {
            id: refill(std::mem::take(&mut old.id), &source.id),
            model: source.model.as_ref().map(|it| refill(old.model.take().unwrap_or_default(), it)),
            error: source.error.as_ref().map(|it| refill(old.error.take().unwrap_or_default(), it)),
            key: source.key.clone(),
            served_model: source.served_model.clone(),
            upstream_name: source.upstream_name.clone(),
            earlier,
            ..*source
        };
        self.is_filled = true;
    }

    pub fn clear(&mut self) {
        self.is_filled = false;
    }
}

fn refill(mut buffer: String, text: &str) -> String {
    buffer.clear();
    buffer.push_str(truncate(text));
    buffer
}
