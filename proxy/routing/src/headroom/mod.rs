//! Keeps room in every upstream for requests of the highest priority.
//!
//! Engines serve first come, first served, so a request can be put first only while the others are
//! still in the proxy. One below the top priority is therefore *held* in the queue until an upstream
//! can start it at once and still has room to spare. `first_tokens` and `pacing` bound the prefill
//! that waits there, and `ceiling`, `plateau` and `outputs` learn how much it runs at once.
//! `upstream` feeds them with events, and `room` decides.
//!
//! A long prompt, or a try at a higher ceiling, still *obstructs* its upstream for a while. Higher
//! priorities avoid such an upstream, and some upstreams are always kept clear for them.

mod ceiling;
mod first_tokens;
mod outputs;
mod pacing;
mod plateau;
mod room;
mod upstream;

use plimsoll_protocol::Priority;
use room::Room;
use upstream::{RequestSize, SentRequest, UpstreamHeadroom};

use crate::policy::prefill_bytes;
use crate::tracked::TrackedRequest;
use crate::upstream::UpstreamEntry;
use crate::{EngineGauges, RequestId, RoutingRequest, Seconds, TokenUsage};

/// A larger body is mostly images or sound, whose bytes say little about their cost.
const MAX_PROMPT_BYTES: u64 = 512 << 10;
/// No request costs less than a prompt of this size.
const MIN_PROMPT_BYTES: u64 = 64;
/// A request that is not held avoids upstreams that would keep it this much longer than the quickest.
const MAX_EXTRA_DELAY: Seconds = 0.15;
/// One upstream in this many is kept clear.
const CLEAR_ONE_IN: usize = 8;
/// For this long after a request of higher priority, that share is rounded up.
const RECENT: Seconds = 600.0;

/// A condition on the candidates of one request.
#[derive(Debug, Clone, Copy)]
pub(crate) enum HeadroomFilter {
    /// Upstreams with room for a held request. Of the `clear` ones, `kept` must stay unobstructed.
    /// The model has `all` that are healthy, and `first` is the lowest of their slots.
    HasRoom { all: usize, first: usize, clear: usize, kept: usize, now: Seconds },
    /// Upstreams that would start a request about as soon as the quickest.
    IsClear { quickest: Seconds, now: Seconds },
}

/// It exists only once a request below the top priority has come, so one priority costs nothing.
#[derive(Debug)]
pub(crate) struct Headroom {
    top: Priority,
    upstreams: Vec<UpstreamHeadroom>,
    /// The attempts in flight and their slots, by [`RequestId::index`].
    attempts: Vec<Option<(usize, SentRequest)>>,
    /// When a request of each priority was last placed.
    placed_at: [Option<Seconds>; 3],
}

impl Headroom {
    pub fn new(top: Priority) -> Self {
        Self { top, upstreams: Vec::new(), attempts: Vec::new(), placed_at: [None; 3] }
    }

    /// A continuation is never held, since its client is in the middle of reading.
    pub fn holds(&self, tracked: &TrackedRequest) -> bool {
        let request = &tracked.request;
        request.priority > self.top && request.counted && tracked.continuation.is_none()
    }

    /// Must follow every change to an upstream. `load` includes what others sent it.
    pub fn read_upstream(&mut self, entry: &UpstreamEntry, load: f32) {
        let slot = entry.id.slot;
        if slot >= self.upstreams.len() {
            self.upstreams.resize_with(slot + 1, UpstreamHeadroom::default);
        }
        self.upstreams[slot].read(entry, load);
    }

    pub fn upstream_removed(&mut self, slot: usize) {
        self.upstreams[slot] = UpstreamHeadroom::default();
    }

    pub fn gauges_read(&mut self, slot: usize, gauges: &EngineGauges, now: Seconds) {
        self.upstreams[slot].gauges_read(gauges, now);
    }

    /// `cached_share` is how much of the prompt the policy expects the upstream to have.
    pub fn attempt_started(
        &mut self,
        id: RequestId,
        request: &RoutingRequest,
        slot: usize,
        cached_share: f32,
        now: Seconds,
    ) {
        if id.index() >= self.attempts.len() {
            self.attempts.resize(id.index() + 1, None);
        }
        let sent = self.upstreams[slot].sent(request.priority, size(request, cached_share), now);
        self.attempts[id.index()] = Some((slot, sent));
        self.placed_at[request.priority as usize] = Some(now);
    }

    pub fn first_token(&mut self, id: RequestId, now: Seconds) {
        if let Some(Some((slot, sent))) = self.attempts.get(id.index()) {
            self.upstreams[*slot].first_token(sent, now);
        }
    }

    pub fn response_measured(
        &mut self,
        id: RequestId,
        events: u32,
        usage: Option<TokenUsage>,
        now: Seconds,
    ) {
        if let Some(Some((slot, sent))) = self.attempts.get(id.index()) {
            let tokens = usage.map_or(events.into(), |usage| usage.completion_tokens).max(1);
            self.upstreams[*slot].responded(sent, tokens as f64, now);
        }
    }

    pub fn attempt_ended(&mut self, id: RequestId, has_responded: bool, now: Seconds) {
        if let Some((slot, sent)) = self.attempts.get_mut(id.index()).and_then(Option::take) {
            self.upstreams[slot].ended(&sent, has_responded, now);
        }
    }

    /// The filter for a held request, whose model has the `healthy` upstreams.
    pub fn room_filter(
        &self,
        priority: Priority,
        healthy: impl Iterator<Item = usize>,
        now: Seconds,
    ) -> HeadroomFilter {
        let (mut all, mut first, mut clear) = (0_usize, usize::MAX, 0);
        for slot in healthy {
            (all, first) = (all + 1, first.min(slot));
            clear += usize::from(!self.upstreams[slot].is_obstructed(self.top, now));
        }
        let mut higher = self.placed_at[..priority as usize].iter().flatten();
        let is_contended = all > 1 && higher.any(|at| now - at < RECENT);
        let kept = if is_contended { all.div_ceil(CLEAR_ONE_IN) } else { all / CLEAR_ONE_IN };
        HeadroomFilter::HasRoom { all, first, clear, kept, now }
    }

    /// The filter for a request that is not held, and could go to the `open` upstreams.
    /// `None` if they have nothing of lower priority.
    pub fn clear_filter(
        &self,
        request: &RoutingRequest,
        open: impl Iterator<Item = usize>,
        now: Seconds,
    ) -> Option<HeadroomFilter> {
        let (bytes, mut has_lower) = (size(request, 0.0).bytes, false);
        let delays = open.map(|slot| {
            has_lower |= self.upstreams[slot].has_below(request.priority);
            self.upstreams[slot].worst_delay(bytes, now)
        });
        let quickest = delays.fold(Seconds::INFINITY, Seconds::min);
        has_lower.then_some(HeadroomFilter::IsClear { quickest, now })
    }

    pub fn passes(&self, filter: HeadroomFilter, slot: usize, request: &RoutingRequest) -> bool {
        let upstream = &self.upstreams[slot];
        match filter {
            HeadroomFilter::HasRoom { all, first, clear, kept, now } => {
                let leaves_clear = |kept: usize| {
                    kept == 0 || clear >= kept + usize::from(!upstream.is_obstructed(self.top, now))
                };
                match upstream.room(
                    request.priority,
                    size(request, 0.0),
                    rounding(slot, first),
                    now,
                ) {
                    Room::None => false,
                    Room::Risky => leaves_clear(kept),
                    // A probe can wait its turn at no cost, so some upstream is always kept clear.
                    Room::Probe => leaves_clear(kept.max(usize::from(all > 1))),
                    Room::Ample => true,
                }
            }
            HeadroomFilter::IsClear { quickest, now } => {
                upstream.worst_delay(size(request, 0.0).bytes, now) <= quickest + MAX_EXTRA_DELAY
            }
        }
    }

    /// Whether an upstream has room for the smallest request of this priority. `first` is the
    /// lowest healthy slot of the request's model.
    pub fn has_opening(&self, slot: usize, first: usize, priority: Priority, now: Seconds) -> bool {
        let smallest =
            RequestSize { bytes: 0.0, work: 0.0, assumed_output_tokens: 0.0, is_streamed: true };
        self.upstreams[slot].room(priority, smallest, rounding(slot, first), now) != Room::None
    }
}

/// Spread evenly over a model's upstreams, so that shares of small limits round fairly. The `first`
/// rounds down, and so always keeps a place free.
fn rounding(slot: usize, first: usize) -> f64 {
    (slot.saturating_sub(first) as f64 * std::f64::consts::GOLDEN_RATIO).fract()
}

fn size(request: &RoutingRequest, cached_share: f32) -> RequestSize {
    let bytes = request.prompt.as_ref().map_or(request.body_bytes, |it| it.length().into());
    let bytes = bytes.clamp(MIN_PROMPT_BYTES, MAX_PROMPT_BYTES) as f32;
    let work = prefill_bytes(bytes, bytes * cached_share).max(MIN_PROMPT_BYTES as f32);
    RequestSize {
        bytes: bytes.into(),
        work: work.round().into(),
        assumed_output_tokens: outputs::assumed_tokens(request.max_tokens),
        is_streamed: request.streamed,
    }
}
