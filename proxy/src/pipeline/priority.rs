//! Where the proxy has a `[[key]]`, only the key sets a request's priority. What the client claims is removed.

use plimsoll_protocol::{ApiError, header, json};

use super::request::ClientRequest;
use crate::config::ProxyConfig;

/// `api_keys` alone give no priorities, and so leave those of the engines to the clients.
pub fn is_set_by_key(config: &ProxyConfig) -> bool {
    !config.keys.named().is_empty()
}

/// The headers that set a priority in Plimsoll's replica, vLLM and SGLang.
pub fn is_header(name: &str) -> bool {
    matches!(name, header::PRIORITY | "x-vllm-priority" | "x-override-priority")
}

/// Any value in the body is removed, since lower is sooner in vLLM and higher is sooner in SGLang.
pub fn remove_claim(config: &ProxyConfig, request: &mut ClientRequest) -> Result<(), ApiError> {
    if !is_set_by_key(config) {
        return Ok(());
    }
    if request.summary.is_model_unreadable && is_unreadable_object(request.body()) {
        return Err(ApiError::new(400, "The body is not a valid JSON object in UTF-8."));
    }
    if request.summary.has_priority {
        request.edits.remove("priority");
    }
    Ok(())
}

/// Whether an upstream might find fields in a body where the proxy finds none. Python also reads
/// UTF-16 and UTF-32, and names that are not valid Unicode.
fn is_unreadable_object(body: &[u8]) -> bool {
    let is_padding =
        |byte: u8| byte.is_ascii_whitespace() || b"\0\xef\xbb\xbf\xfe\xff".contains(&byte);
    body.iter().find(|&&byte| !is_padding(byte)) == Some(&b'{')
        && json::members(body, |_, _| {}).is_err()
}
