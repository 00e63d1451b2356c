//! The answer to `GET /load`.

use serde::{Deserialize, Serialize};

/// Only `server_load` is common to all engines; the rest comes from Plimsoll's replica.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadReport {
    /// Inference requests accepted and not yet finished. Signed, since other engines' counts can
    /// drift below zero and the reader must be able to say so.
    pub server_load: i64,
    /// In a pushed report, the part of `server_load` that the asking proxy sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_load: Option<u64>,
    /// The unfinished sequences of those requests, beyond one for each.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra_sequences: Option<u64>,
    /// A short prompt does not wait there for a long one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shares_steps: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_tokens_used: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_tokens_total: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_tokens_waiting: Option<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_count_is_read_and_written_as_vllm_does() {
        let text = r#"{"server_load":-3}"#;
        let report: LoadReport = serde_json::from_str(text).unwrap();
        assert_eq!(report, LoadReport { server_load: -3, ..LoadReport::default() });
        assert_eq!(serde_json::to_string(&report).unwrap(), text);
    }
}
