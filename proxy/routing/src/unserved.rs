//! The routes that one replica lacks and another serves.

use crate::Seconds;
use crate::pools::ModelKey;

/// It is then asked again, since it may have loaded an adapter or been upgraded.
const REMEMBERED_FOR: Seconds = 60.0;
const MOST_REMEMBERED: usize = 32;

/// A 404 may be about the model as well as the path, so the two are kept together.
pub(crate) type RouteKey = (u64, Option<ModelKey>);

#[derive(Debug)]
struct Entry {
    route: RouteKey,
    detail: String,
    until: Seconds,
}

/// Oldest first.
#[derive(Debug, Default)]
pub(crate) struct Unserved(Vec<Entry>);

impl Unserved {
    pub fn contains(&self, route: RouteKey) -> bool {
        self.0.iter().any(|entry| entry.route == route)
    }

    pub fn insert(&mut self, route: RouteKey, detail: String, now: Seconds) {
        if !self.contains(route) {
            self.0.drain(..usize::from(self.0.len() == MOST_REMEMBERED));
            self.0.push(Entry { route, detail, until: now + REMEMBERED_FOR });
        }
    }

    pub fn advance(&mut self, now: Seconds) {
        self.0.retain(|entry| now < entry.until);
    }

    pub fn newest(&self) -> Option<&str> {
        self.0.last().map(|entry| entry.detail.as_str())
    }
}
