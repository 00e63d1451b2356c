//! The routes and API keys whose requests are kept off one upstream, while it goes on serving the
//! rest.

use crate::Seconds;
use crate::pools::ModelKey;

/// A route is tried again after this long, since the upstream may have loaded an adapter or been
/// upgraded.
const ROUTE_EXCLUDED_FOR: Seconds = 60.0;
/// One miss is not enough, since a single odd request may need something that only this upstream
/// lacks.
const MISSES_TO_EXCLUDE: u32 = 3;
const MAX_EXCLUSIONS: usize = 32;

/// A 404 may be about the model as well as the path, so the two are kept together.
pub(crate) type RouteKey = (u64, Option<ModelKey>);

#[derive(Debug, Clone, Copy, PartialEq)]
enum ExcludedKind {
    Route(RouteKey),
    Key(u64),
}

#[derive(Debug)]
struct Exclusion {
    kind: ExcludedKind,
    /// The exclusion is in force once this is 0.
    misses_left: u32,
    reason: String,
    until: Seconds,
}

/// One upstream's exclusions, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Exclusions(Vec<Exclusion>);

impl Exclusions {
    pub fn excludes(&self, route: RouteKey, key: u64) -> bool {
        self.in_force().any(|exclusion| {
            [ExcludedKind::Route(route), ExcludedKind::Key(key)].contains(&exclusion.kind)
        })
    }

    /// The upstream lacked `route`, and another then served the same request.
    pub fn missed(&mut self, route: RouteKey, detail: &str, now: Seconds) {
        match self.0.iter_mut().find(|exclusion| exclusion.kind == ExcludedKind::Route(route)) {
            Some(exclusion) => exclusion.misses_left = exclusion.misses_left.saturating_sub(1),
            None => self.push(Exclusion {
                kind: ExcludedKind::Route(route),
                misses_left: MISSES_TO_EXCLUDE - 1,
                reason: format!("{detail}, so those requests go to other replicas"),
                until: now + ROUTE_EXCLUDED_FOR,
            }),
        }
    }

    pub fn served(&mut self, route: RouteKey) {
        self.0.retain(|exclusion| exclusion.kind != ExcludedKind::Route(route));
    }

    pub fn exclude_key(&mut self, key: u64, detail: &str, until: Seconds) {
        let reason =
            format!("one client's requests keep failing, and go to other replicas: {detail}");
        self.push(Exclusion { kind: ExcludedKind::Key(key), misses_left: 0, reason, until });
    }

    pub fn advance(&mut self, now: Seconds) {
        self.0.retain(|exclusion| now < exclusion.until);
    }

    pub fn newest_reason(&self) -> Option<&str> {
        self.in_force().last().map(|exclusion| exclusion.reason.as_str())
    }

    fn in_force(&self) -> impl Iterator<Item = &Exclusion> {
        self.0.iter().filter(|exclusion| exclusion.misses_left == 0)
    }

    fn push(&mut self, exclusion: Exclusion) {
        self.0.drain(..usize::from(self.0.len() == MAX_EXCLUSIONS));
        self.0.push(exclusion);
    }
}
