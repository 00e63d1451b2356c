//! The router's state, for operators.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::UpstreamId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UpstreamState {
    /// It has never been ready.
    Starting,
    Warming,
    Ready,
    /// At `max_in_flight`, or it just answered 429 or 503.
    Busy,
    /// Its probes stall or its last requests failed, so others are preferred.
    Suspect,
    /// Real requests failed or froze. It serves only if no other is healthy.
    Ejected,
    Down,
    Draining,
}

impl UpstreamState {
    pub const ALL: [Self; 8] = [
        Self::Starting,
        Self::Warming,
        Self::Ready,
        Self::Busy,
        Self::Suspect,
        Self::Ejected,
        Self::Down,
        Self::Draining,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Warming => "warming",
            Self::Ready => "ready",
            Self::Busy => "busy",
            Self::Suspect => "suspect",
            Self::Ejected => "ejected",
            Self::Down => "down",
            Self::Draining => "draining",
        }
    }

    pub fn is_healthy(self) -> bool {
        matches!(self, Self::Ready | Self::Warming | Self::Busy)
    }

    /// Whether a request could be sent to it, if only as a last resort.
    pub fn can_serve(self) -> bool {
        !matches!(self, Self::Starting | Self::Down | Self::Draining)
    }
}

#[derive(Debug)]
pub struct FleetSnapshot<T> {
    pub in_flight: usize,
    pub queued: usize,
    /// In the order they joined, with removed ones that still hold requests.
    pub upstreams: Vec<UpstreamStatus<T>>,
}

#[derive(Debug)]
pub struct UpstreamStatus<T> {
    pub id: UpstreamId,
    pub upstream: Arc<T>,
    pub state: UpstreamState,
    pub reason: String,
    /// If the operator has drained it, the state and the reason that it would otherwise have.
    pub undrained: Option<(UpstreamState, String)>,
    pub in_flight: u32,
    /// `None` when there is no report or it is not used; `report_note` then says why.
    pub reported_load: Option<u32>,
    pub report_note: Option<String>,
    /// The work that others are taken to have sent it.
    pub others: f64,
    /// Attempts ever placed on it, and those that failed.
    pub requests: u64,
    pub failures: u64,
    /// Only under `least_delay`, once a request has been timed.
    pub learned: Option<UpstreamEstimates>,
}

/// What `least_delay` takes a replica to be like.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct UpstreamEstimates {
    pub prefill_tokens_per_s: f32,
    /// For one stream alone.
    pub decode_tokens_per_s: f32,
    pub bytes_per_token: f32,
    /// The KV cache's size, in bytes of prompt.
    pub cache_bytes: Option<f32>,
    pub max_running: Option<u32>,
}
