//! What to reserve for a request, going by its body and by the key's earlier requests.
//!
//! Each figure is a decaying peak: it rises at once to any larger sample and falls slowly, so that
//! a reservation is seldom too small.

use crate::dialect::TokenEstimate;

/// What is reserved for a sequence with no limit: at first, and at least.
const FIRST_OUTPUT: f64 = 4096.0;
const LEAST_OUTPUT: f64 = 256.0;
/// The share of a peak that is left after each smaller sample.
const DECAY: f64 = 15.0 / 16.0;
/// A larger ratio comes from something that the body does not show, such as a linked video.
const MAX_PROMPT_SCALE: f64 = 8.0;

/// What is known of a request's tokens before it runs.
#[derive(Debug, Clone, Copy, Default)]
pub struct TokenDemand {
    pub estimate: TokenEstimate,
    /// Its prompt begins with a stored response.
    pub has_history: bool,
    /// Its response may become a later request's history.
    pub may_store: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TokensUsed {
    pub prompt: u64,
    pub output: u64,
    /// The upstream counted them, at the request's end.
    pub is_exact: bool,
}

#[derive(Debug)]
pub(super) struct Forecast {
    /// A prompt's tokens for each that was estimated.
    prompt_scale: f64,
    /// The output of a sequence with no limit.
    output: f64,
    /// The tokens of a stored response and its prompt.
    history: f64,
}

impl Default for Forecast {
    fn default() -> Self {
        Self { prompt_scale: 1.0, output: FIRST_OUTPUT, history: 0.0 }
    }
}

impl Forecast {
    pub fn prompt(&self, demand: &TokenDemand) -> u64 {
        let history = if demand.has_history { self.history } else { 0.0 };
        (demand.estimate.prompt as f64 * self.prompt_scale + history) as u64
    }

    pub fn output(&self, demand: &TokenDemand) -> u64 {
        let each = demand.estimate.max_tokens.map_or(self.output as u64, |(_, limit)| limit);
        each.saturating_mul(demand.estimate.sequences)
    }

    /// Notes the `output` of a request so far.
    pub fn raise_output(&mut self, demand: &TokenDemand, output: u64) {
        if is_unlimited(demand) {
            self.output = self.output.max(output as f64 / demand.estimate.sequences as f64);
        }
    }

    pub fn learn(&mut self, demand: &TokenDemand, used: TokensUsed) {
        if used.is_exact && is_unlimited(demand) {
            self.output = (self.output * DECAY).max(LEAST_OUTPUT);
        }
        self.raise_output(demand, used.output);
        if used.is_exact && !demand.has_history {
            let scale = used.prompt as f64 / demand.estimate.prompt.max(1) as f64;
            self.prompt_scale = scale.max(self.prompt_scale * DECAY).clamp(1.0, MAX_PROMPT_SCALE);
        }
        if demand.may_store || demand.has_history {
            self.history = (used.prompt as f64 + used.output as f64).max(self.history * DECAY);
        }
    }
}

fn is_unlimited(demand: &TokenDemand) -> bool {
    demand.estimate.max_tokens.is_none() && demand.estimate.sequences > 0
}
