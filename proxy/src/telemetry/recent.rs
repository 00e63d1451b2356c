//! Requests that have ended. Each kind has room of its own, so that a flood of one kind does not
//! push out another.

use std::time::Duration;

use tokio::time::Instant;

use super::{Record, entry::Entry};

const ORDINARY_KEPT: usize = 1000;
const REFUSED_KEPT: usize = 200;
const BROKEN_KEPT: usize = 2000;
/// The slowest are kept for each of the last `PERIODS` periods that had any request.
const SLOWEST_KEPT: usize = 25;
const PERIODS: usize = 15;
const PERIOD: Duration = Duration::from_secs(60);

pub struct Recent {
    ordinary: Ring,
    /// Turned away by the proxy without an attempt.
    refused: Ring,
    /// Failed on a replica, or retried.
    broken: Ring,
    slowest: Slowest,
    slowest_to_start: Slowest,
}

impl Default for Recent {
    fn default() -> Self {
        Self {
            ordinary: Ring::new(ORDINARY_KEPT),
            refused: Ring::new(REFUSED_KEPT),
            broken: Ring::new(BROKEN_KEPT),
            slowest: Slowest::default(),
            slowest_to_start: Slowest::default(),
        }
    }
}

impl Recent {
    pub fn record(&mut self, record: &Record, total: Duration) {
        let ring = match (record.is_troubled(), record.attempts) {
            (false, _) => &mut self.ordinary,
            (true, 0) => &mut self.refused,
            (true, _) => &mut self.broken,
        };
        let ended = record.arrived + total;
        let entry = ring.oldest();
        entry.fill(record, Some(total));
        let wait = entry.wait(ended);
        let places = [
            self.slowest.place_for(total, ended),
            wait.and_then(|wait| self.slowest_to_start.place_for(wait, ended)),
        ];
        places.into_iter().flatten().for_each(|entry| entry.fill(record, Some(total)));
    }

    /// Numbers all the places, vacant ones too. A slow request is in up to three.
    pub fn get(&self, mut at: usize) -> Option<&Entry> {
        let rings = [&self.ordinary, &self.refused, &self.broken].map(|ring| &ring.entries);
        for entries in
            rings.into_iter().chain([&self.slowest.entries, &self.slowest_to_start.entries])
        {
            match entries.get(at) {
                None => at -= entries.len(),
                found => return found,
            }
        }
        None
    }
}

struct Ring {
    entries: Vec<Entry>,
    size: usize,
    next: usize,
}

impl Ring {
    fn new(size: usize) -> Self {
        Self { entries: Vec::new(), size, next: 0 }
    }

    fn oldest(&mut self) -> &mut Entry {
        let at = self.next;
        self.next = (at + 1) % self.size;
        if at == self.entries.len() {
            self.entries.push(Entry::default());
        }
        &mut self.entries[at]
    }
}

/// A ring of periods, each with its slowest requests.
struct Slowest {
    entries: Vec<Entry>,
    period: usize,
    period_ends: Option<Instant>,
    /// The time of each entry of this period.
    times: [Duration; SLOWEST_KEPT],
    least: usize,
}

impl Default for Slowest {
    fn default() -> Self {
        Self {
            entries: vec![Entry::default(); PERIODS * SLOWEST_KEPT],
            period: 0,
            period_ends: None,
            times: [Duration::ZERO; SLOWEST_KEPT],
            least: 0,
        }
    }
}

impl Slowest {
    /// The entry to fill, if `time` is among this period's longest.
    fn place_for(&mut self, time: Duration, now: Instant) -> Option<&mut Entry> {
        if self.period_ends.is_none_or(|end| now >= end) {
            self.period = (self.period + 1) % PERIODS;
            self.period_ends = Some(now + PERIOD);
            self.times.fill(Duration::ZERO);
            let entries = &mut self.entries[self.period * SLOWEST_KEPT..][..SLOWEST_KEPT];
            entries.iter_mut().for_each(Entry::vacate);
        }
        let at = self.least;
        if time <= self.times[at] {
            return None;
        }
        self.times[at] = time;
        self.least = (0..SLOWEST_KEPT).min_by_key(|&at| self.times[at]).unwrap_or(0);
        Some(&mut self.entries[self.period * SLOWEST_KEPT + at])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::Journal;

    fn is_kept(recent: &Recent, id: &str) -> bool {
        (0..).map_while(|at| recent.get(at)).any(|entry| !entry.is_vacant() && entry.id == id)
    }

    #[test]
    fn slow_requests_outlast_fourteen_minutes_of_traffic_and_then_make_room() {
        let (journal, mut recent) = (Journal::new(), Recent::default());
        let mut record = Record::new(&journal);
        (record.status, record.streamed) = (Some(200), true);
        let start = record.arrived;
        let mut end = |recent: &mut Recent, id: &str, at_ms: u64, first_token_ms, total_ms| {
            let total = Duration::from_millis(total_ms);
            record.id = id.into();
            record.arrived = start + Duration::from_millis(60_000 + at_ms) - total;
            record.first_token = Some(Duration::from_millis(first_token_ms));
            recent.record(&record, total);
        };
        end(&mut recent, "long answer", 0, 10, 50_000);
        end(&mut recent, "late start", 0, 3_000, 4_000);
        for (minutes, is_still_kept) in [(0..14, true), (14..16, false)] {
            for at_ms in (minutes.start * 60_000..minutes.end * 60_000).step_by(100) {
                end(&mut recent, "usual", at_ms, 20, 10_000);
            }
            let kept = ["long answer", "late start"].map(|id| is_kept(&recent, id));
            assert_eq!(kept, [is_still_kept; 2]);
        }
    }
}
