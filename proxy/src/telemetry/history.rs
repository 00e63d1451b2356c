//! One point a second, so that the dashboard's charts are full as soon as it opens.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use serde::Serialize;

use super::{
    active::FirstTokenWaits,
    format::{milliseconds, unix_seconds},
};

const SECONDS_KEPT: usize = 300;

/// The figures of one second. The dashboard averages several.
#[derive(Clone, Copy, Default, Serialize)]
pub struct HistoryPoint {
    at: f64,
    in_flight: usize,
    queued: usize,
    tokens: u64,
    /// How many streams got their first token, and the sum and the worst of their waits.
    streams: u32,
    first_token_sum_ms: f64,
    first_token_max_ms: f64,
    #[serde(flatten)]
    waits: FirstTokenWaits,
}

#[derive(Default)]
pub struct History {
    points: VecDeque<HistoryPoint>,
    /// The second that is being counted.
    current: HistoryPoint,
    tokens_before: u64,
}

impl History {
    pub fn record_first_token(&mut self, waited: Duration) {
        let waited = milliseconds(waited);
        self.current.streams += 1;
        self.current.first_token_sum_ms += waited;
        self.current.first_token_max_ms = self.current.first_token_max_ms.max(waited);
    }

    pub fn add_point(
        &mut self,
        in_flight: usize,
        queued: usize,
        waits: FirstTokenWaits,
        tokens_so_far: u64,
    ) {
        if self.points.len() == SECONDS_KEPT {
            self.points.pop_front();
        }
        self.points.push_back(HistoryPoint {
            at: unix_seconds(SystemTime::now()),
            in_flight,
            queued,
            waits,
            tokens: tokens_so_far.wrapping_sub(self.tokens_before),
            ..std::mem::take(&mut self.current)
        });
        self.tokens_before = tokens_so_far;
    }

    pub fn points(&self) -> Vec<HistoryPoint> {
        self.points.iter().copied().collect()
    }
}
