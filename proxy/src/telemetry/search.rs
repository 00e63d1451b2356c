//! Picks the requests that `/activity` is asked for, from all that are running or kept.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::entry::{Entry, Shown};

const MOST_SHOWN: usize = 500;

#[derive(Deserialize)]
#[serde(default)]
pub struct Search {
    view: View,
    /// Part of an id, a model, an error, or the name of any upstream that was tried.
    find: String,
    limit: usize,
}

impl Default for Search {
    fn default() -> Self {
        Self { view: View::Latest, find: String::new(), limit: MOST_SHOWN }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum View {
    /// An id that matches whole comes first, then the troubled, each newest first.
    All,
    /// Oldest first.
    Running,
    /// Those that have ended, last first.
    Latest,
    Slowest,
    SlowestStart,
    /// Failed or retried, newest first.
    Troubled,
}

/// The highest comes first. The arrival keeps requests apart.
type Rank = (u8, Duration, Instant, String);

pub struct Hits<'a> {
    search: &'a Search,
    /// Before any request's arrival.
    origin: Instant,
    best: BTreeMap<Rank, Entry>,
    running: usize,
}

#[derive(Serialize)]
pub struct Found {
    /// How many of the requests that match are running, whatever the view.
    running: usize,
    /// Whether `limit` left any out.
    more: bool,
    requests: Vec<Shown>,
}

impl<'a> Hits<'a> {
    pub fn new(search: &'a Search, origin: Instant) -> Self {
        Self { search, origin, best: BTreeMap::new(), running: 0 }
    }

    pub fn note(&mut self, entry: &Entry, now: Instant) {
        if !self.search.matches(entry) {
            return;
        }
        self.running += usize::from(entry.is_running());
        let Some((class, time)) = self.search.rank(entry, self.origin, now) else { return };
        // One more than is shown, to tell whether there are more.
        let is_full = self.best.len() > self.search.limit();
        let is_beaten = |(least, _): (&Rank, _)| (least.0, least.1) >= (class, time);
        if is_full && self.best.first_key_value().is_some_and(is_beaten) {
            return;
        }
        self.best.insert((class, time, entry.arrived(), entry.id.clone()), entry.clone());
        if self.best.len() > self.search.limit() + 1 {
            self.best.pop_first();
        }
    }

    pub fn finish(self, now: Instant) -> Found {
        let (limit, wall) = (self.search.limit(), SystemTime::now());
        let more = self.best.len() > limit;
        let entries = self.best.into_values().rev().take(limit);
        let requests = entries.map(|entry| entry.show(now, wall, self.origin)).collect();
        Found { running: self.running, more, requests }
    }
}

impl Search {
    fn limit(&self) -> usize {
        self.limit.min(MOST_SHOWN)
    }

    fn matches(&self, entry: &Entry) -> bool {
        let wanted = self.find.trim().as_bytes();
        let holds = |text: &String| {
            text.as_bytes().windows(wanted.len()).any(|part| part.eq_ignore_ascii_case(wanted))
        };
        let earlier = entry.earlier.iter().map(|earlier| &earlier.upstream);
        let own = [&entry.id, &entry.upstream, &entry.model, &entry.error];
        wanted.is_empty() || own.into_iter().chain(earlier).any(holds)
    }

    /// `None` if the view leaves it out.
    fn rank(&self, entry: &Entry, origin: Instant, now: Instant) -> Option<(u8, Duration)> {
        let (arrival, total) = (entry.arrived() - origin, entry.total(now));
        match self.view {
            View::All if entry.id == self.find.trim() => Some((2, arrival)),
            View::All => Some((entry.troubled.into(), arrival)),
            View::Running => entry.is_running().then_some((0, total)),
            View::Latest => (!entry.is_running()).then_some((0, arrival + total)),
            View::Slowest => Some((0, total)),
            View::SlowestStart => entry.wait(now).map(|wait| (0, wait)),
            View::Troubled => entry.troubled.then_some((0, arrival + total)),
        }
    }
}
