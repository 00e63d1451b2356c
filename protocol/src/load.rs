//! The body of the response to `GET /load`.

use serde::{Deserialize, Serialize};

/// An upstream's load. Only Plimsoll's replica reports the fields other than `server_load`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadReport {
    /// Inference requests accepted and not yet finished. It is signed because other engines'
    /// counts can drift below zero, which the proxy must be able to detect.
    pub server_load: i64,
    /// In a pushed report, the part of `server_load` that the subscribed proxy sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_load: Option<u64>,
    /// The unfinished sequences of the requests in `server_load`, beyond one for each request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra_sequences: Option<u64>,
    /// Prompts share each step, so a short one does not wait for a long one to finish.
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
