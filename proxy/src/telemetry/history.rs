//! One point a second, so that the dashboard's charts are full as soon as it opens.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use serde::Serialize;

use super::{milliseconds, running::Waits, unix_seconds};

const SECONDS_KEPT: usize = 300;

/// The counts are of that second; the dashboard averages them.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Point {
    at: f64,
    in_flight: usize,
    queued: usize,
    tokens: u64,
    /// How many streams got their first token, and the sum and the worst of their waits.
    streams: u32,
    first_token_sum_ms: f64,
    first_token_max_ms: f64,
    #[serde(flatten)]
    waits: Waits,
}

#[derive(Default)]
pub struct History {
    points: VecDeque<Point>,
    open: Point,
    tokens_before: u64,
}

impl History {
    pub fn record_first_token(&mut self, waited: Duration) {
        let waited = milliseconds(waited);
        self.open.streams += 1;
        self.open.first_token_sum_ms += waited;
        self.open.first_token_max_ms = self.open.first_token_max_ms.max(waited);
    }

    pub fn close_second(
        &mut self,
        in_flight: usize,
        queued: usize,
        waits: Waits,
        tokens_so_far: u64,
    ) {
        if self.points.len() == SECONDS_KEPT {
            self.points.pop_front();
        }
        self.points.push_back(Point {
            at: unix_seconds(SystemTime::now()),
            in_flight,
            queued,
            waits,
            tokens: tokens_so_far.wrapping_sub(self.tokens_before),
            ..std::mem::take(&mut self.open)
        });
        self.tokens_before = tokens_so_far;
    }

    pub fn points(&self) -> Vec<Point> {
        self.points.iter().copied().collect()
    }
}
