//! Whether an upstream is asked for the usage of a stream whose client did not ask.
//!
//! An engine that is not known may refuse the option. It then gets the client's own request at
//! once, within the same attempt.

use std::sync::atomic::Ordering::Relaxed;

use super::request::ClientRequest;
use crate::engine::StreamUsage;
use crate::fleet::Upstream;

#[derive(Clone, Copy, PartialEq)]
pub enum UsageOption {
    Absent,
    Added,
    /// It was added, and the upstream answered with this status.
    Withdrawn(u16),
}

impl UsageOption {
    pub fn choose(request: &ClientRequest, upstream: &Upstream) -> Self {
        if request.summary.options_with_usage.is_none() {
            return Self::Absent;
        }
        let habits = &upstream.habits;
        match upstream.engine().profile().stream_usage {
            StreamUsage::Always => Self::Absent,
            // A gateway may refuse it for some of its models only.
            StreamUsage::Unknown
                if habits.has_refused_usage_option.load(Relaxed)
                    && !habits.has_accepted_usage_option.load(Relaxed) =>
            {
                Self::Absent
            }
            _ => Self::Added,
        }
    }

    /// Takes the status of the upstream's answer, and says whether to ask again, without the option.
    pub fn withdraw_after(&mut self, status: u16, upstream: &Upstream) -> bool {
        if *self == Self::Absent || upstream.engine().profile().stream_usage != StreamUsage::Unknown
        {
            return false;
        }
        let habits = &upstream.habits;
        let may_be_refusal = matches!(status, 400 | 422)
            || (status == 500 && !habits.has_accepted_usage_option.load(Relaxed));
        match (*self, status) {
            (Self::Added, 200) => habits.has_accepted_usage_option.store(true, Relaxed),
            (Self::Added, _) if may_be_refusal => {
                *self = Self::Withdrawn(status);
                return true;
            }
            (Self::Withdrawn(400 | 422), 200) => {
                habits.has_refused_usage_option.store(true, Relaxed)
            }
            _ => {}
        }
        false
    }
}
