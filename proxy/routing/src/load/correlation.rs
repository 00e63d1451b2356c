//! Damps the herd effect between proxies. Other proxies act on the same reports as this one, so
//! between two reports they fill the upstreams that it fills. An online linear regression measures
//! by how much.

/// Observations fade over about this many reports.
const DECAY_SPAN: f32 = 200.0;
/// A prior of no correlation, so that one coincidence moves the estimate little.
const PRIOR_VARIANCE: f32 = 16.0;
const MAX_GAIN: f32 = 16.0;

/// Regresses the change in others' load on the change in ours. The slope stays 0 beside senders who
/// ignore load, however much they send.
#[derive(Debug, Default)]
pub(crate) struct LoadCorrelation {
    covariance: f32,
    variance: f32,
    gain: f32,
}

impl LoadCorrelation {
    /// Takes the changes in load on one upstream between two of its reports.
    pub fn observe(&mut self, ours: f32, others: f32) {
        if ours > 0.0 {
            let kept = 1.0 - 1.0 / DECAY_SPAN;
            self.covariance =
                kept * self.covariance + ours * others.clamp(-MAX_GAIN * ours, MAX_GAIN * ours);
            self.variance = kept * self.variance + ours * ours;
            self.gain = (self.covariance / (self.variance + PRIOR_VARIANCE)).max(0.0);
        }
    }

    /// How many requests others add to an upstream for each that we add.
    pub fn gain(&self) -> f32 {
        self.gain
    }
}
