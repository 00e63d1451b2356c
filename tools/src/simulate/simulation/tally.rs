//! What a run counts. Only `work` includes the background job.

use crate::simulate::RunFigures;
use crate::stats::Summary;

/// The requests that were completed, in [seconds of one replica](crate::simulate::Scenario::work).
#[derive(Debug, Clone, Copy, Default)]
pub struct WorkDone {
    pub of_workload: f64,
    pub of_workload_during_job: f64,
    pub of_job: f64,
}

pub struct RunOutcome {
    /// `None` if no request of the workload was completed.
    pub figures: Option<RunFigures>,
    pub work: WorkDone,
}

#[derive(Default)]
pub(super) struct Tally {
    pub ttfts: Vec<f64>,
    pub end_to_ends: Vec<f64>,
    pub dropped: usize,
    pub busiest_sum: usize,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub work: WorkDone,
}

impl Tally {
    pub fn closed(&self) -> usize {
        self.end_to_ends.len() + self.dropped
    }

    pub fn outcome(self) -> RunOutcome {
        let (completed, placed) = (self.end_to_ends.len(), self.ttfts.len());
        let summaries = Summary::of(self.ttfts).zip(Summary::of(self.end_to_ends));
        let figures = summaries.map(|(ttft_s, end_to_end_s)| RunFigures {
            completed,
            dropped: self.dropped,
            cached_share: self.cached_tokens as f64 / self.prompt_tokens as f64,
            busiest_replica: self.busiest_sum as f64 / placed as f64,
            ttft_s,
            end_to_end_s,
        });
        RunOutcome { figures, work: self.work }
    }
}
