//! A request as the journal keeps it, running or ended, and as `/activity` gives it.

use std::time::{Duration, SystemTime};

use plimsoll_routing::Placement;
use serde::Serialize;
use tokio::time::Instant;

use super::record::{Earlier, Record};
use super::{cut, milliseconds, unix_seconds};

/// Entries are refilled in place, so that a steady flow of requests allocates nothing.
#[derive(Clone, Default, Serialize)]
pub struct Entry {
    /// `None` while the entry is vacant.
    #[serde(skip)]
    arrived: Option<Instant>,
    #[serde(skip)]
    queued_since: Option<Instant>,
    #[serde(skip)]
    placement: Option<Placement>,
    pub id: String,
    route: &'static str,
    pub model: String,
    pub streamed: bool,
    pub upstream: String,
    pub earlier: Vec<Earlier>,
    /// `None` while it runs.
    status: Option<u16>,
    /// Or, while it runs, what it is doing.
    outcome: &'static str,
    pub error: String,
    pub troubled: bool,
    attempts: u32,
    upload_ms: f64,
    #[serde(skip)]
    queued: Duration,
    #[serde(skip)]
    pub first_token: Option<Duration>,
    /// `None` while it runs.
    #[serde(skip)]
    total: Option<Duration>,
    prompt_tokens: Option<u64>,
    output_tokens: u64,
}

/// An entry with its times as of one moment.
#[derive(Serialize)]
pub struct Shown {
    #[serde(flatten)]
    entry: Entry,
    /// With `id`, tells a request from others, and stays the same when it ends.
    key: String,
    began_at: f64,
    ended_at: Option<f64>,
    why: Option<String>,
    queue_ms: f64,
    first_token_ms: Option<f64>,
    total_ms: f64,
}

impl Entry {
    /// `total` is `None` for a request that is running.
    pub fn fill(&mut self, record: &Record, total: Option<Duration>) {
        self.arrived = Some(record.arrived);
        self.queued_since = record.queued_since;
        self.placement = record.placement;
        refill(&mut self.id, Some(&record.id));
        self.route = record.route_name();
        refill(&mut self.model, record.model.as_deref());
        self.streamed = record.streamed;
        refill(&mut self.upstream, record.upstream.as_ref().map(|upstream| &*upstream.name));
        self.earlier.clone_from(&record.earlier);
        self.status = total.map(|_| record.final_status());
        self.outcome = match (total, record.queued_since, record.first_token) {
            (Some(_), _, _) => record.outcome(),
            (None, Some(_), _) => "queued",
            (None, None, None) => "waiting",
            (None, None, Some(_)) => "streaming",
        };
        refill(&mut self.error, record.error.as_deref());
        self.troubled = match total {
            Some(_) => record.is_troubled(),
            None => record.error.is_some(),
        };
        self.attempts = record.attempts;
        self.upload_ms = milliseconds(record.upload);
        self.queued = record.queued;
        self.first_token = record.first_token;
        self.total = total;
        self.prompt_tokens = record.usage.map(|usage| usage.prompt_tokens);
        self.output_tokens = total.map_or(0, |_| record.output_tokens());
    }

    pub fn vacate(&mut self) {
        self.arrived = None;
    }

    pub fn is_vacant(&self) -> bool {
        self.arrived.is_none()
    }

    pub fn is_running(&self) -> bool {
        self.total.is_none()
    }

    pub fn arrived(&self) -> Instant {
        self.arrived.expect("vacant entries are not read")
    }

    /// From its arrival to its end, or to `now` if it is running.
    pub fn total(&self, now: Instant) -> Duration {
        self.total.unwrap_or_else(|| now - self.arrived())
    }

    /// How long a stream went, or has gone, without a first token.
    pub fn wait(&self, now: Instant) -> Option<Duration> {
        self.first_token.or_else(|| self.streamed.then(|| self.total(now)))
    }

    pub fn show(self, now: Instant, wall: SystemTime, origin: Instant) -> Shown {
        let (began, total) = (wall - (now - self.arrived()), self.total(now));
        let still_queued = self.queued_since.map_or(Duration::ZERO, |since| now - since);
        Shown {
            key: format!("{:x}", (self.arrived() - origin).as_nanos()),
            began_at: unix_seconds(began),
            ended_at: self.total.map(|total| unix_seconds(began + total)),
            why: self.placement.map(|placement| placement.to_string()),
            queue_ms: milliseconds(self.queued + still_queued),
            first_token_ms: self.first_token.map(milliseconds),
            total_ms: milliseconds(total),
            entry: self,
        }
    }
}

fn refill(buffer: &mut String, text: Option<&str>) {
    buffer.clear();
    buffer.push_str(cut(text.unwrap_or_default()));
}
