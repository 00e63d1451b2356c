//! How much KV cache the outputs of one priority's requests will come to need.
//!
//! Short prompts with long answers are all admitted at once, and fill the cache only much later.

/// What an answer is taken to need until enough have ended, unless `max_tokens` is less.
const ASSUMED_TOKENS: u32 = 4096;
/// Short answers end first, so the mean is trusted only after this many for each request in flight.
const ENDS_PER_REQUEST: f64 = 1.5;
const MEAN_SAMPLES: f64 = 128.0;

pub(super) fn assumed_tokens(max_tokens: Option<u32>) -> f64 {
    max_tokens.map_or(ASSUMED_TOKENS, |most| most.min(ASSUMED_TOKENS)).into()
}

/// It starts afresh whenever nothing is in flight, since the next job may be of another kind.
#[derive(Debug, Default)]
pub(super) struct OutputForecast {
    pub in_flight: u32,
    assumed: f64,
    responses: f64,
    mean_tokens: f64,
}

impl OutputForecast {
    pub fn sent(&mut self, assumed_tokens: f64) {
        self.in_flight += 1;
        self.assumed += assumed_tokens;
    }

    pub fn responded(&mut self, tokens: f64) {
        self.responses += 1.0;
        self.mean_tokens += (tokens - self.mean_tokens) / self.responses.min(MEAN_SAMPLES);
    }

    pub fn ended(&mut self, assumed_tokens: f64) {
        self.in_flight -= 1;
        self.assumed -= assumed_tokens;
        if self.in_flight == 0 {
            *self = Self::default();
        }
    }

    /// The tokens of all the answers in flight, once they are complete.
    pub fn tokens(&self) -> f64 {
        let in_flight = f64::from(self.in_flight);
        let trust = (self.responses / (ENDS_PER_REQUEST * in_flight.max(1.0))).min(1.0);
        trust * self.mean_tokens * in_flight + (1.0 - trust) * self.assumed
    }
}
