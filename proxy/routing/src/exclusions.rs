//! The kinds of request that are kept off one replica, while it goes on serving the rest.

use crate::Seconds;
use crate::pools::ModelKey;

/// A route is then tried again, since the replica may have loaded an adapter or been upgraded.
const ROUTE_EXCLUDED_FOR: Seconds = 60.0;
/// One request may be odd enough for one replica alone to lack what it needs.
const MISSES_TO_EXCLUDE: u32 = 3;
const MOST_ENTRIES: usize = 32;

/// A 404 may be about the model as well as the path, so the two are kept together.
pub(crate) type RouteKey = (u64, Option<ModelKey>);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Route(RouteKey),
    Key(u64),
}

#[derive(Debug)]
struct Entry {
    kind: Kind,
    /// It is in force once this is 0.
    misses_left: u32,
    reason: String,
    until: Seconds,
}

/// Oldest first.
#[derive(Debug, Default)]
pub(crate) struct Exclusions(Vec<Entry>);

impl Exclusions {
    pub fn excludes(&self, route: RouteKey, key: u64) -> bool {
        self.in_force().any(|entry| [Kind::Route(route), Kind::Key(key)].contains(&entry.kind))
    }

    /// The replica lacked `route`, and another then served the same request.
    pub fn missed(&mut self, route: RouteKey, detail: &str, now: Seconds) {
        match self.0.iter_mut().find(|entry| entry.kind == Kind::Route(route)) {
            Some(entry) => entry.misses_left = entry.misses_left.saturating_sub(1),
            None => self.push(Entry {
                kind: Kind::Route(route),
                misses_left: MISSES_TO_EXCLUDE - 1,
                reason: format!("{detail}, so those requests go to other replicas"),
                until: now + ROUTE_EXCLUDED_FOR,
            }),
        }
    }

    pub fn served(&mut self, route: RouteKey) {
        self.0.retain(|entry| entry.kind != Kind::Route(route));
    }

    pub fn exclude_key(&mut self, key: u64, detail: &str, until: Seconds) {
        let reason =
            format!("one client's requests keep failing, and go to other replicas: {detail}");
        self.push(Entry { kind: Kind::Key(key), misses_left: 0, reason, until });
    }

    pub fn advance(&mut self, now: Seconds) {
        self.0.retain(|entry| now < entry.until);
    }

    pub fn newest_reason(&self) -> Option<&str> {
        self.in_force().last().map(|entry| entry.reason.as_str())
    }

    fn in_force(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter().filter(|entry| entry.misses_left == 0)
    }

    fn push(&mut self, entry: Entry) {
        self.0.drain(..usize::from(self.0.len() == MOST_ENTRIES));
        self.0.push(entry);
    }
}
