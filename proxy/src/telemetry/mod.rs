//! What became of each request: a log line, metrics, and the dashboard's charts and lists.

mod entry;
mod history;
mod meters;
mod recent;
mod record;
mod running;
mod search;

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use metrics_exporter_prometheus::PrometheusHandle;
use parking_lot::Mutex;
use plimsoll_routing::{Balancer, Snapshot, State, UpstreamId};
use serde::Serialize;
use tokio::time::{Instant, MissedTickBehavior};

pub use meters::new_recorder;
pub use record::{Ending, Record};
pub use search::Search;

use crate::fleet::Upstream;
use entry::Entry;
use history::History;
use meters::Meters;
use recent::Recent;
use running::{Running, Waits};
use search::{Found, Hits};

/// Text from a client or an upstream is cut to this many bytes before it is kept or logged.
const MAX_TEXT_BYTES: usize = 200;
/// Requests that are read under one hold of the lock, which the data path may be waiting for.
const READ_AT_ONCE: usize = 128;

pub struct Journal {
    books: Mutex<Books>,
    output_tokens: AtomicU64,
    exporter: PrometheusHandle,
    started: Instant,
}

struct Books {
    meters: Meters,
    running: Running,
    recent: Recent,
    history: History,
}

/// The charts' points and the requests that were asked for.
#[derive(Serialize)]
pub struct Activity {
    history: Vec<history::Point>,
    #[serde(flatten)]
    waits: Waits,
    #[serde(flatten)]
    found: Found,
}

impl Journal {
    pub fn new() -> Self {
        let recorder = new_recorder();
        Self {
            exporter: recorder.handle(),
            output_tokens: AtomicU64::new(0),
            started: Instant::now(),
            books: Mutex::new(Books {
                meters: Meters::new(recorder),
                running: Running::default(),
                recent: Recent::default(),
                history: History::default(),
            }),
        }
    }

    fn count_tokens(&self, tokens: u64) {
        self.output_tokens.fetch_add(tokens, Relaxed);
    }

    /// Each second, adds a point to the charts and logs the upstreams whose state has changed.
    pub async fn keep_up(&self, balancer: &Balancer<Upstream>) -> Infallible {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // The first tick is at once, before any probe has an answer.
        seconds.tick().await;
        let mut states = Logged::new();
        loop {
            seconds.tick().await;
            let waits = self.waits().await;
            let snapshot = balancer.snapshot();
            let tokens = self.output_tokens.load(Relaxed);
            self.books.lock().history.close_second(
                snapshot.in_flight,
                snapshot.queued,
                waits,
                tokens,
            );
            self.exporter.run_upkeep();
            states = log_changes(&states, snapshot);
        }
    }

    /// The request metrics, as Prometheus text.
    pub fn metrics(&self) -> String {
        self.books.lock().meters.set_output_tokens(self.output_tokens.load(Relaxed));
        self.exporter.render()
    }

    pub async fn activity(&self, search: &Search) -> Activity {
        let (now, mut hits, mut waits) =
            (Instant::now(), Hits::new(search, self.started), Waits::default());
        // Running ones first: a request that ends meanwhile is then seen twice, and never missed.
        self.scan(
            |books, at| books.running.get(at),
            |entry| {
                waits.note(entry, now);
                hits.note(entry, now);
            },
        )
        .await;
        self.scan(|books, at| books.recent.get(at), |entry| hits.note(entry, now)).await;
        Activity { history: self.books.lock().history.points(), waits, found: hits.finish(now) }
    }

    pub async fn waits(&self) -> Waits {
        let (now, mut waits) = (Instant::now(), Waits::default());
        self.scan(|books, at| books.running.get(at), |entry| waits.note(entry, now)).await;
        waits
    }

    /// Reads the entries at 0, 1, 2 and so on, until `get` has no more.
    async fn scan(&self, get: fn(&Books, usize) -> Option<&Entry>, mut read: impl FnMut(&Entry)) {
        for start in (0..).step_by(READ_AT_ONCE) {
            {
                let books = self.books.lock();
                for at in start..start + READ_AT_ONCE {
                    match get(&books, at) {
                        None => return,
                        Some(entry) if entry.is_vacant() => {}
                        Some(entry) => read(entry),
                    }
                }
            }
            tokio::task::yield_now().await;
        }
    }
}

/// An upstream's state, and the reason while it has yet to start, as that may be all that changes.
type Logged = HashMap<UpstreamId, (State, Option<String>)>;

fn log_changes(before: &Logged, now: Snapshot<Upstream>) -> Logged {
    let mut logged = Logged::with_capacity(now.upstreams.len());
    for status in now.upstreams {
        let (state, reason) = match status.undrained {
            Some((state @ State::Down, cause)) => (state, format!("{cause}; {}", status.reason)),
            _ => (status.state, status.reason),
        };
        // Being busy comes and goes with the traffic, and is no news.
        let state = if state == State::Busy { State::Ready } else { state };
        let news = (state, (state == State::Starting).then(|| reason.clone()));
        let (upstream, url) = (status.upstream.name.as_str(), status.upstream.url.as_str());
        let (word, reason) = (state.as_str(), reason.as_str());
        match state {
            _ if before.get(&status.id) == Some(&news) => {}
            State::Down | State::Ejected | State::Suspect => {
                tracing::warn!(upstream, url, reason, "upstream is {word}");
            }
            _ => tracing::info!(upstream, url, reason, "upstream is {word}"),
        }
        logged.insert(status.id, news);
    }
    logged
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// To the microsecond.
fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
