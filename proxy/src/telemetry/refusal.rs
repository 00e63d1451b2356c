//! Why the proxy turns a request away, as the log, the metrics and the usage name it.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalReason {
    RequestsPerMinute,
    TokensPerMinute,
    MaxInFlight,
    /// It is larger than a minute's tokens, or than any body may be.
    TooLarge,
    ModelNotAllowed,
    QueueFull,
    QueueTimeout,
    /// The proxy has no room for another body or connection.
    ProxyFull,
}

impl RefusalReason {
    /// The reason behind the `code` of an error of the proxy's own. A key's three limits share a
    /// code, so the stage that applies them gives the reason itself.
    pub fn of_code(code: &str) -> Option<Self> {
        Some(match code {
            "request_exceeds_limit" | "request_too_large" => Self::TooLarge,
            "model_not_allowed" | "model_required" | "model_ambiguous" => Self::ModelNotAllowed,
            "queue_full" => Self::QueueFull,
            "queue_timeout" => Self::QueueTimeout,
            "buffer_full" | "too_many_connections" => Self::ProxyFull,
            _ => return None,
        })
    }

    /// Such a refusal says nothing of the fleet's health.
    pub(super) fn is_key_limit(self) -> bool {
        matches!(self, Self::RequestsPerMinute | Self::TokensPerMinute | Self::MaxInFlight)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::RequestsPerMinute => "requests_per_minute",
            Self::TokensPerMinute => "tokens_per_minute",
            Self::MaxInFlight => "max_in_flight",
            Self::TooLarge => "too_large",
            Self::ModelNotAllowed => "model_not_allowed",
            Self::QueueFull => "queue_full",
            Self::QueueTimeout => "queue_timeout",
            Self::ProxyFull => "proxy_full",
        }
    }
}
