//! Copies of the records of requests that have ended, in ring buffers. Each kind of request has its
//! own buffer, so that a flood of one kind does not push out another.

use std::time::Duration;

use tokio::time::Instant;

use super::record::{RecordSlot, RequestRecord};

const ORDINARY_KEPT: usize = 1000;
const REFUSED_KEPT: usize = 200;
const BROKEN_KEPT: usize = 2000;
/// The slowest requests are kept for each of the last `PERIODS` periods that had any request.
const SLOWEST_KEPT: usize = 25;
const PERIODS: usize = 15;
const PERIOD: Duration = Duration::from_secs(60);

pub struct RecentRequests {
    ordinary: RecordRing,
    /// Requests that the proxy refused without an attempt.
    refused: RecordRing,
    /// Requests that failed on an upstream, or were retried.
    broken: RecordRing,
    slowest: SlowestRequests,
    slowest_to_start: SlowestRequests,
}

impl Default for RecentRequests {
    fn default() -> Self {
        Self {
            ordinary: RecordRing::new(ORDINARY_KEPT),
            refused: RecordRing::new(REFUSED_KEPT),
            broken: RecordRing::new(BROKEN_KEPT),
            slowest: SlowestRequests::default(),
            slowest_to_start: SlowestRequests::default(),
        }
    }
}

impl RecentRequests {
    /// `record` has ended, after `total`.
    pub fn add(&mut self, record: &RequestRecord, total: Duration) {
        let ring = match (record.is_troubled(), record.attempts) {
            (false, _) => &mut self.ordinary,
            (true, 0) => &mut self.refused,
            (true, _) => &mut self.broken,
        };
        let ended = record.arrived + total;
        ring.oldest().fill(record);
        let wait = record.first_token_wait(ended);
        let slow_slots = [
            self.slowest.slot_for(total, ended),
            wait.and_then(|wait| self.slowest_to_start.slot_for(wait, ended)),
        ];
        slow_slots.into_iter().flatten().for_each(|slot| slot.fill(record));
    }

    /// Indexes all the slots, vacant ones too. A slow request is in up to three.
    pub fn slot(&self, mut index: usize) -> Option<&RecordSlot> {
        let rings = [&self.ordinary, &self.refused, &self.broken].map(|ring| &ring.slots);
        for slots in rings.into_iter().chain([&self.slowest.slots, &self.slowest_to_start.slots]) {
            match slots.get(index) {
                None => index -= slots.len(),
                found => return found,
            }
        }
        None
    }
}

struct RecordRing {
    slots: Vec<RecordSlot>,
    size: usize,
    next: usize,
}

impl RecordRing {
    fn new(size: usize) -> Self {
        Self { slots: Vec::new(), size, next: 0 }
    }

    fn oldest(&mut self) -> &mut RecordSlot {
        let index = self.next;
        self.next = (index + 1) % self.size;
        if index == self.slots.len() {
            self.slots.push(RecordSlot::default());
        }
        &mut self.slots[index]
    }
}

/// A ring of periods, each with its slowest requests.
struct SlowestRequests {
    slots: Vec<RecordSlot>,
    period: usize,
    period_ends: Option<Instant>,
    /// The time that each request kept for this period took.
    times: [Duration; SLOWEST_KEPT],
    /// The index of the shortest of `times`.
    least: usize,
}

impl Default for SlowestRequests {
    fn default() -> Self {
        Self {
            slots: vec![RecordSlot::default(); PERIODS * SLOWEST_KEPT],
            period: 0,
            period_ends: None,
            times: [Duration::ZERO; SLOWEST_KEPT],
            least: 0,
        }
    }
}

impl SlowestRequests {
    /// The slot to fill, if `time` is among this period's longest.
    fn slot_for(&mut self, time: Duration, now: Instant) -> Option<&mut RecordSlot> {
        if self.period_ends.is_none_or(|end| now >= end) {
            self.period = (self.period + 1) % PERIODS;
            self.period_ends = Some(now + PERIOD);
            self.times.fill(Duration::ZERO);
            let slots = &mut self.slots[self.period * SLOWEST_KEPT..][..SLOWEST_KEPT];
            slots.iter_mut().for_each(RecordSlot::clear);
        }
        let index = self.least;
        if time <= self.times[index] {
            return None;
        }
        self.times[index] = time;
        self.least = (0..SLOWEST_KEPT).min_by_key(|&index| self.times[index]).unwrap_or(0);
        Some(&mut self.slots[self.period * SLOWEST_KEPT + index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_kept(recent: &RecentRequests, id: &str) -> bool {
        (0..)
            .map_while(|index| recent.slot(index))
            .filter_map(RecordSlot::get)
            .any(|it| it.id == id)
    }

    #[test]
    fn slow_requests_outlast_fourteen_minutes_of_traffic_and_then_make_room() {
        let mut recent = RecentRequests::default();
        let mut record = RequestRecord::new(Instant::now());
        (record.status, record.streamed) = (Some(200), true);
        let start = record.arrived;
        let mut end =
            |recent: &mut RecentRequests, id: &str, at_ms: u64, first_token_ms, total_ms| {
                let total = Duration::from_millis(total_ms);
                record.id = id.into();
                record.arrived = start + Duration::from_millis(60_000 + at_ms) - total;
                record.first_token = Some(Duration::from_millis(first_token_ms));
                record.total = Some(total);
                recent.add(&record, total);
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
