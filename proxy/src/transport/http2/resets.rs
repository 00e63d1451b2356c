//! Limits how fast a client may reset its streams, with a token bucket.
//!
//! A reset frees a stream's place at once, so without this the limit on open streams would not
//! bound the work that one connection can start (CVE-2023-44487).

use tokio::time::Instant;

use super::MAX_STREAMS;

const RESETS_PER_SECOND: f64 = 100.0;

pub struct ResetAllowance {
    left: f64,
    updated: Instant,
}

impl ResetAllowance {
    /// A client may cancel all of its open streams at once.
    const BURST: f64 = MAX_STREAMS as f64;

    pub fn new(now: Instant) -> Self {
        Self { left: Self::BURST, updated: now }
    }

    /// Counts a reset, and returns whether it was within the limit.
    pub fn spend(&mut self, now: Instant) -> bool {
        let earned = (now - std::mem::replace(&mut self.updated, now)).as_secs_f64();
        self.left = (self.left + earned * RESETS_PER_SECOND).min(Self::BURST) - 1.0;
        self.left >= 0.0
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_steady_rate_passes_for_good_and_a_burst_only_so_far() {
        let mut now = Instant::now();
        let mut allowance = ResetAllowance::new(now);
        for _ in 0..10 * MAX_STREAMS {
            now += Duration::from_millis(10);
            assert!(allowance.spend(now));
        }
        now += Duration::from_secs(3600);
        let passed = (0..2 * MAX_STREAMS).filter(|_| allowance.spend(now)).count();
        assert_eq!(passed, MAX_STREAMS as usize);
    }
}
