//! Online estimates of an upstream's speeds, and of the fleet's traffic.

/// Upstreams whose figures differ by less than this factor are taken to be alike.
const TOLERANCE: f32 = 1.3;
/// Free KV cache is ample if it would hold this many prompts of the usual size.
const AMPLE_PROMPTS: f32 = 8.0;
const WINDOW: usize = 31;

/// The median of the latest samples. Unlike a mean, it ignores a first token that something else
/// held up.
#[derive(Debug, Clone, Default)]
pub(super) struct WindowedMedian {
    samples: [f32; WINDOW],
    count: usize,
    value: Option<f32>,
}

impl WindowedMedian {
    pub fn add(&mut self, sample: f32) {
        if !(sample.is_finite() && sample > 0.0) {
            return;
        }
        self.samples[self.count % WINDOW] = sample;
        self.count += 1;
        let mut sorted = self.samples;
        let filled = &mut sorted[..self.count.min(WINDOW)];
        self.value = Some(*filled.select_nth_unstable_by((filled.len() - 1) / 2, f32::total_cmp).1);
    }

    pub fn get(&self) -> Option<f32> {
        self.value
    }

    /// The fleet's figure, unless this one differs by more than its few samples can explain. So
    /// equal upstreams stay tied, and one bad sample does not starve an upstream.
    pub fn or_fleet(&self, fleet: &Self) -> Option<f32> {
        let (Some(own), Some(common)) = (self.value, fleet.value) else { return fleet.value };
        let tolerance = TOLERANCE + 2.0 / self.count.min(WINDOW) as f32;
        Some(if self.count >= 3 && own.max(common) > own.min(common) * tolerance {
            own
        } else {
            common
        })
    }
}

/// An exponential moving average over roughly the latest `SPAN` samples.
#[derive(Debug, Clone, Default)]
pub(super) struct MovingAverage<const SPAN: u32> {
    count: u32,
    value: f32,
}

impl<const SPAN: u32> MovingAverage<SPAN> {
    pub fn add(&mut self, sample: f32) {
        self.count = (self.count + 1).min(SPAN);
        self.value += (sample - self.value) / self.count as f32;
    }

    pub fn get(&self) -> Option<f32> {
        (self.count > 0).then_some(self.value)
    }
}

/// Kept for each upstream, and for the whole fleet, whose figures stand in for an upstream that has
/// too few samples.
#[derive(Debug, Default)]
pub(super) struct HardwareEstimates {
    /// Seconds to prefill a byte at the start of a prompt.
    pub prefill: WindowedMedian,
    /// Seconds for a decode step with nothing in it.
    pub step: WindowedMedian,
    pub bytes_per_token: WindowedMedian,
    /// The KV cache's size, in bytes of prompt.
    pub capacity: WindowedMedian,
    /// Only for the fleet: a limit on running requests that two upstreams have both shown.
    pub max_running: Option<u32>,
}

/// What requests are like, over the whole fleet.
#[derive(Debug, Default)]
pub(super) struct TrafficEstimates {
    pub prompt_bytes: MovingAverage<256>,
    pub uncached_bytes: MovingAverage<256>,
    pub output_tokens: MovingAverage<256>,
    /// Seconds from the end of a request to the next request that uses its prompt.
    pub pause: MovingAverage<256>,
    /// The share of the fleet's load that others sent.
    pub others_share: MovingAverage<256>,
    /// Seconds from a request's placement to its last byte.
    pub duration: MovingAverage<256>,
}

impl TrafficEstimates {
    /// Whether this much free KV cache rules out a full cache as the reason why requests wait.
    pub fn has_ample(&self, room: f32) -> bool {
        room > AMPLE_PROMPTS * self.prompt_bytes.get().unwrap_or(0.0)
    }

    /// How many later requests follow a prompt to its upstream, judged by how much is found cached.
    pub fn follow_ups(&self) -> f32 {
        let (Some(prompt), Some(uncached)) = (self.prompt_bytes.get(), self.uncached_bytes.get())
        else {
            return 0.0;
        };
        (prompt / uncached.max(prompt / 16.0) - 1.0).max(0.0)
    }
}
