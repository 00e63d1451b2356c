//! The prefill that an upstream has been sent and has not finished, as estimated from outside.
//!
//! Under overload the backlog is long and is read at every event, so it keeps running sums.

use std::collections::{BTreeSet, VecDeque};

use super::cost::Demand;
use crate::Seconds;

/// A first token takes the rest of the step under way, and a step of its own.
pub(super) const STEPS_TO_FIRST_TOKEN: f32 = 1.5;

/// A request's position in the order in which requests were sent to the upstream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PrefillSerial(u64);

#[derive(Debug)]
struct PendingPrefill {
    serial: PrefillSerial,
    demand: Demand,
    /// Added to `work_sent`, this is the latest time for the request's first token. The time moves
    /// as more is sent, since later prompts may share the request's step.
    due_less_work: Seconds,
    /// When the prefill is taken to be done, for a request that is not streamed and so shows no
    /// first token.
    expires: Option<Seconds>,
}

#[derive(Debug, Default)]
pub(super) struct PrefillBacklog {
    /// The prefills in the order sent, which is the order in which engines run them.
    pending: VecDeque<PendingPrefill>,
    /// Each `expires` as bits. Times are never negative, so their bits sort as they do.
    expiries: BTreeSet<(u64, PrefillSerial)>,
    last_serial: PrefillSerial,
    /// The sums of the pending demands.
    work: f64,
    short_work: f64,
    bytes: f64,
    long_prompts: usize,
    free_at: Seconds,
    work_sent: Seconds,
}

impl PrefillBacklog {
    pub fn push(
        &mut self,
        demand: Demand,
        streamed: bool,
        step: f32,
        now: Seconds,
    ) -> PrefillSerial {
        self.free_at =
            self.free_at.max(now + f64::from(STEPS_TO_FIRST_TOKEN * step)) + f64::from(demand.work);
        self.work_sent += f64::from(demand.work);
        self.work += f64::from(demand.work);
        self.short_work += f64::from(demand.short_work);
        self.long_prompts += usize::from(demand.is_long());
        self.bytes += f64::from(demand.bytes);
        self.last_serial.0 += 1;
        let (serial, due_less_work, expires) =
            (self.last_serial, self.free_at - self.work_sent, (!streamed).then_some(self.free_at));
        if let Some(expires) = expires {
            self.expiries.insert((expires.to_bits(), serial));
        }
        self.pending.push_back(PendingPrefill { serial, demand, due_less_work, expires });
        serial
    }

    /// The request's prefill is over, and so is that of every unstreamed request sent before it.
    pub fn prefilled(&mut self, serial: PrefillSerial, step: f32, now: Seconds) {
        let Some(index) = self.position(serial) else { return };
        self.remove(index);
        for earlier in (0..index).rev() {
            if self.pending[earlier].expires.is_some() {
                self.remove(earlier);
            }
        }
        self.expire(now);
        self.free_at =
            if self.pending.is_empty() { now } else { now + f64::from(step + self.work()) };
    }

    /// The request has ended. Unless it `was_prefilled`, its work never counts as done.
    pub fn withdraw(&mut self, serial: PrefillSerial, was_prefilled: bool, now: Seconds) {
        let Some(index) = self.position(serial) else { return };
        let work = self.remove(index);
        if !was_prefilled {
            self.work_sent -= (self.free_at - now).clamp(0.0, work);
        }
        self.free_at -= work;
    }

    pub fn expire(&mut self, now: Seconds) {
        while let Some(&(expires, serial)) = self.expiries.first()
            && f64::from_bits(expires) <= now
            && let Some(index) = self.position(serial)
        {
            self.remove(index);
        }
    }

    pub fn requests(&self) -> u32 {
        self.pending.len() as u32
    }

    pub fn free_at(&self) -> Seconds {
        self.free_at
    }

    pub fn work(&self) -> f32 {
        self.work as f32
    }

    /// The work of the short prompts, if the backlog also has a long one.
    pub fn work_beside_long(&self) -> Option<f32> {
        (self.long_prompts > 0).then_some(self.short_work as f32)
    }

    /// The seconds of prefill that the upstream should have done in all.
    pub fn work_done(&self, now: Seconds) -> Seconds {
        self.work_sent - (self.free_at - now).max(0.0)
    }

    /// The bytes of KV cache that the newest `count` requests need.
    pub fn bytes_of_newest(&self, count: usize) -> f32 {
        let older = self.pending.len().saturating_sub(count);
        let bytes = |pending: &PendingPrefill| f64::from(pending.demand.bytes);
        if count < older {
            self.pending.range(older..).map(bytes).sum::<f64>() as f32
        } else {
            (self.bytes - self.pending.range(..older).map(bytes).sum::<f64>()) as f32
        }
    }

    /// When the next first token should have come, if one is awaited.
    pub fn next_due(&self) -> Option<Seconds> {
        if self.pending.len() == self.expiries.len() {
            return None;
        }
        let oldest = self.pending.iter().find(|pending| pending.expires.is_none())?;
        Some(self.free_at.min(oldest.due_less_work + self.work_sent))
    }

    fn position(&self, serial: PrefillSerial) -> Option<usize> {
        self.pending.binary_search_by_key(&serial, |pending| pending.serial).ok()
    }

    /// Returns the removed prefill's work.
    fn remove(&mut self, index: usize) -> Seconds {
        let PendingPrefill { serial, demand, expires, .. } =
            self.pending.remove(index).expect("the place is in the backlog");
        if let Some(expires) = expires {
            self.expiries.remove(&(expires.to_bits(), serial));
        }
        self.long_prompts -= usize::from(demand.is_long());
        self.work = (self.work - f64::from(demand.work)).max(0.0);
        self.short_work -= f64::from(demand.short_work);
        self.bytes -= f64::from(demand.bytes);
        if self.pending.is_empty() {
            // Starting afresh keeps rounding errors from adding up.
            (self.work, self.short_work, self.bytes) = (0.0, 0.0, 0.0);
        }
        demand.work.into()
    }
}
