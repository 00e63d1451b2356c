//! Selects the requests that `GET /activity` asks for: a filter, then the top few by the view's order.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{record::RequestRecord, view::RequestView};

const MAX_RESULTS: usize = 500;

#[derive(Deserialize)]
#[serde(default)]
pub struct ActivityQuery {
    view: ActivityView,
    /// Part of an id, a key's name, a model, an error, or the name of any upstream that was tried.
    find: String,
    limit: usize,
}

impl Default for ActivityQuery {
    fn default() -> Self {
        Self { view: ActivityView::Latest, find: String::new(), limit: MAX_RESULTS }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ActivityView {
    /// An exact match of the id, then troubled requests, then the rest, each newest first.
    All,
    /// Active requests, oldest first.
    Running,
    /// Requests that have ended, the last to end first.
    Latest,
    Slowest,
    SlowestStart,
    /// Requests that failed or were retried, newest first.
    Troubled,
}

/// A class, a time within the class, and the arrival and id that keep requests apart. The highest
/// is shown first.
type SortKey = (u8, Duration, Instant, String);

/// The best matches so far.
pub struct TopRequests<'a> {
    query: &'a ActivityQuery,
    /// A moment before every request's arrival.
    origin: Instant,
    best: BTreeMap<SortKey, RequestRecord>,
    running: usize,
}

#[derive(Serialize)]
pub struct SearchResults {
    /// How many of the requests that match are active, whatever the view.
    running: usize,
    /// Whether `limit` left any match out.
    more: bool,
    requests: Vec<RequestView>,
}

impl<'a> TopRequests<'a> {
    pub fn new(query: &'a ActivityQuery, origin: Instant) -> Self {
        Self { query, origin, best: BTreeMap::new(), running: 0 }
    }

    pub fn consider(&mut self, record: &RequestRecord, now: Instant) {
        if !self.query.matches(record) {
            return;
        }
        self.running += usize::from(record.is_active());
        let Some((class, time)) = self.query.rank(record, self.origin, now) else { return };
        // One request more than the limit is kept, to tell whether any was left out.
        let is_full = self.best.len() > self.query.limit();
        let is_beaten = |(least, _): (&SortKey, _)| (least.0, least.1) >= (class, time);
        if is_full && self.best.first_key_value().is_some_and(is_beaten) {
            return;
        }
        self.best.insert((class, time, record.arrived, record.id.clone()), record.clone());
        if self.best.len() > self.query.limit() + 1 {
            self.best.pop_first();
        }
    }

    pub fn finish(self, now: Instant) -> SearchResults {
        let (limit, wall) = (self.query.limit(), SystemTime::now());
        let more = self.best.len() > limit;
        let records = self.best.into_values().rev().take(limit);
        let requests = records.map(|it| RequestView::new(it, now, wall, self.origin)).collect();
        SearchResults { running: self.running, more, requests }
    }
}

impl ActivityQuery {
    fn limit(&self) -> usize {
        self.limit.min(MAX_RESULTS)
    }

    fn matches(&self, record: &RequestRecord) -> bool {
        let wanted = self.find.trim().as_bytes();
        let contains = |text: &str| {
            text.as_bytes().windows(wanted.len()).any(|part| part.eq_ignore_ascii_case(wanted))
        };
        let RequestRecord { id, upstream_name, model, error, earlier, .. } = record;
        let own = [Some(&**id), upstream_name.as_deref(), model.as_deref(), error.as_deref()];
        let names = [record.key.as_deref(), record.served_model.as_deref()];
        let earlier = earlier.iter().map(|earlier| &*earlier.upstream);
        wanted.is_empty() || own.into_iter().chain(names).flatten().chain(earlier).any(contains)
    }

    /// The start of the record's sort key, or `None` if the view leaves the record out.
    fn rank(
        &self,
        record: &RequestRecord,
        origin: Instant,
        now: Instant,
    ) -> Option<(u8, Duration)> {
        let (arrival, total) = (record.arrived - origin, record.duration(now));
        match self.view {
            ActivityView::All if record.id == self.find.trim() => Some((2, arrival)),
            ActivityView::All => Some((record.is_troubled().into(), arrival)),
            ActivityView::Running => record.is_active().then_some((0, total)),
            ActivityView::Latest => (!record.is_active()).then_some((0, arrival + total)),
            ActivityView::Slowest => Some((0, total)),
            ActivityView::SlowestStart => record.first_token_wait(now).map(|wait| (0, wait)),
            ActivityView::Troubled => record.is_troubled().then_some((0, arrival + total)),
        }
    }
}
