//! What the data path tells of one request as it goes along.
//!
//! The journal's lock is taken when the request enters the queue, when an attempt begins, at its
//! first token and at its end. Setting a field takes none.

use std::{sync::Arc, time::Duration};

use plimsoll_protocol::Route;
use plimsoll_routing::{Lease, Placement, Usage};
use tokio::time::Instant;

use super::{Journal, cut, milliseconds, running::Slot};
use crate::fleet::Upstream;

/// nginx's status for a client that left before its answer. It is logged, never sent.
const CLIENT_LEFT: u16 = 499;
/// The most upstreams remembered of one request, besides its last.
const MAX_EARLIER: usize = 16;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Ending {
    /// The whole answer was sent, whatever its status.
    #[default]
    Complete,
    /// The client left first.
    Cancelled,
    /// The answer broke off or held an error event, after its status had been sent.
    Failed,
}

/// An upstream that a request has moved on from.
#[derive(Clone, serde::Serialize)]
pub struct Earlier {
    pub upstream: String,
    /// Empty if it did not fail.
    pub error: String,
}

/// One request. Times are from its arrival, except `queued`.
pub struct Record<'a> {
    journal: &'a Journal,
    /// Its place among the running requests, which it leaves when it ends or is dropped.
    slot: Option<Slot>,
    pub arrived: Instant,
    pub id: String,
    /// `None` for a path that is not served.
    pub route: Option<Route>,
    pub model: Option<String>,
    /// Whether the client waits for a first token, and not for a whole answer.
    pub streamed: bool,
    /// The last one tried.
    pub upstream: Option<Arc<Upstream>>,
    pub(super) placement: Option<Placement>,
    pub(super) earlier: Vec<Earlier>,
    /// Why the attempt on `upstream` failed.
    failure: Option<String>,
    pub status: Option<u16>,
    pub ending: Ending,
    /// What went wrong, also if a retry hid it. It must hold no prompt and no key.
    pub error: Option<String>,
    /// Upstreams tried, continuations included.
    pub attempts: u32,
    pub continuations: u32,
    /// Until the body had arrived.
    pub upload: Duration,
    /// Spent in the queue over all attempts, without the wait that began at `queued_since`.
    pub(super) queued: Duration,
    pub(super) queued_since: Option<Instant>,
    pub(super) first_token: Option<Duration>,
    pub usage: Option<Usage>,
    events: u32,
}

impl<'a> Record<'a> {
    pub(in crate::fleet) fn new(journal: &'a Journal) -> Self {
        Self {
            journal,
            slot: None,
            arrived: Instant::now(),
            id: String::new(),
            route: None,
            model: None,
            streamed: false,
            upstream: None,
            placement: None,
            earlier: Vec::new(),
            failure: None,
            status: None,
            ending: Ending::default(),
            error: None,
            attempts: 0,
            continuations: 0,
            upload: Duration::ZERO,
            queued: Duration::ZERO,
            queued_since: None,
            first_token: None,
            usage: None,
            events: 0,
        }
    }

    /// Only for a request that has to wait.
    pub fn entered_queue(&mut self) {
        self.queued_since = Some(Instant::now());
        self.slot = Some(self.journal.books.lock().running.show(self.slot, self));
    }

    pub fn left_queue(&mut self) {
        self.queued += self.queued_since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    pub fn attempt_began(&mut self, lease: &Lease<Upstream>) {
        if let Some(last) = self.upstream.replace(lease.upstream().clone()) {
            self.earlier.retain(|earlier| earlier.upstream != last.name);
            if self.earlier.len() < MAX_EARLIER {
                let error = self.failure.take().unwrap_or_default();
                self.earlier.push(Earlier { upstream: last.name.clone(), error });
            }
        }
        self.failure = None;
        self.attempts += 1;
        self.placement = Some(lease.placement());
        self.slot = Some(self.journal.books.lock().running.show(self.slot, self));
    }

    /// `detail` must hold no prompt and no key.
    pub fn attempt_failed(&mut self, detail: &str) {
        self.error = self.upstream.as_ref().map(|upstream| format!("{}: {detail}", upstream.name));
        self.failure = Some(cut(detail).to_owned());
    }

    /// Only the first call counts.
    pub fn first_token_came(&mut self) {
        if self.first_token.is_some() {
            return;
        }
        let waited = self.arrived.elapsed();
        self.first_token = Some(waited);
        let mut books = self.journal.books.lock();
        books.meters.record_first_token(self, waited);
        books.history.record_first_token(waited);
        self.slot = Some(books.running.show(self.slot, self));
    }

    /// Counts output events as they are relayed, so that a long stream shows before it ends.
    pub fn count_events(&mut self, events: u32) {
        self.events += events;
        self.journal.count_tokens(events.into());
    }

    /// Notes the request in the log, the metrics and the dashboard. Called once.
    pub fn end(&mut self) {
        if matches!(self.route, Some(Route::Health | Route::Ready | Route::Load)) {
            return;
        }
        self.left_queue();
        let total = self.arrived.elapsed();
        self.log(total);
        self.journal.count_tokens(self.output_tokens().saturating_sub(self.events.into()));
        let mut books = self.journal.books.lock();
        if let Some(slot) = self.slot.take() {
            books.running.remove(slot);
        }
        books.meters.record_end(self, total);
        books.recent.record(self, total);
    }

    pub(super) fn final_status(&self) -> u16 {
        self.status.unwrap_or(CLIENT_LEFT)
    }

    pub(super) fn route_name(&self) -> &'static str {
        self.route.map_or("other", Route::name)
    }

    /// One word for metrics, logs and the dashboard.
    pub(super) fn outcome(&self) -> &'static str {
        match (self.ending, self.final_status()) {
            (Ending::Cancelled, _) => "cancelled",
            (Ending::Failed, _) | (_, 500..) => "failed",
            (_, 429) => "overloaded",
            (_, 400..) => "rejected",
            _ => "ok",
        }
    }

    /// The fleet, not the client, is why it went badly.
    pub(super) fn is_troubled(&self) -> bool {
        self.attempts > 1 || matches!(self.outcome(), "failed" | "overloaded")
    }

    pub(super) fn output_tokens(&self) -> u64 {
        self.usage.map_or(self.events.into(), |usage| usage.completion_tokens)
    }

    fn log(&self, total: Duration) {
        let names = || self.earlier.iter().map(|earlier| &*earlier.upstream).collect::<Vec<_>>();
        let tried_before = (!self.earlier.is_empty()).then(|| names().join(" "));
        macro_rules! log_at {
            ($level:ident) => {
                tracing::$level!(
                    target: "plimsoll::request",
                    request_id = cut(&self.id),
                    route = self.route_name(),
                    model = self.model.as_deref().map(cut),
                    upstream = self.upstream.as_ref().map(|upstream| upstream.name.as_str()),
                    status = self.final_status(),
                    attempts = self.attempts,
                    tried_before = tried_before.as_deref(),
                    queue_ms = milliseconds(self.queued),
                    first_token_ms = self.first_token.map(milliseconds),
                    total_ms = milliseconds(total),
                    prompt_tokens = self.usage.map(|usage| usage.prompt_tokens),
                    output_tokens = self.output_tokens(),
                    error = self.error.as_deref().map(cut),
                    "request {}",
                    self.outcome()
                )
            };
        }
        if self.is_troubled() { log_at!(warn) } else { log_at!(info) }
    }
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            self.journal.books.lock().running.remove(slot);
        }
    }
}
