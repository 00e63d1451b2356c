//! A moving average of the sequences in a request.
//!
//! A request counts as one from its placement, and its other sequences only once a report shows
//! them. Weighing those against the usual request keeps a burst of equal batches from all going to
//! the upstream whose report is older.

/// Observations fade over about this many requests.
const DECAY_SPAN: f32 = 200.0;
/// A prior of this many requests with one sequence each, so that one large request stands out.
const PRIOR_REQUESTS: f32 = 16.0;

#[derive(Debug, Default)]
pub(crate) struct Fanout {
    requests: f32,
    extra_sequences: f32,
}

impl Fanout {
    /// Takes the changes on one upstream between two of its reports.
    pub fn observe(&mut self, requests: f32, extra_sequences: f32) {
        let arrived = requests.max(0.0);
        let kept = (-arrived / DECAY_SPAN).exp();
        self.requests = kept * self.requests + arrived;
        self.extra_sequences = kept * self.extra_sequences + extra_sequences.max(0.0);
    }

    /// How many requests so many extra sequences are worth.
    pub fn in_requests(&self, extra_sequences: f32) -> f32 {
        extra_sequences / (1.0 + self.extra_sequences / (self.requests + PRIOR_REQUESTS))
    }
}
