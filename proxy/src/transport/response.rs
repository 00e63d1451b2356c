//! What writing a response has in common in every version of HTTP.

use std::time::Duration;

use http::StatusCode;

/// How long input is read and discarded after a response, so that a reset does not destroy it.
pub const LINGER: Duration = Duration::from_secs(5);
/// A larger output buffer is freed after each flush, so that open streams stay small.
const MAX_KEPT_OUTPUT: usize = 2048;

pub fn status_code(status: u16) -> StatusCode {
    StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY)
}

/// The response to `HEAD`, a 204 and a 304 end with their head.
pub fn has_no_body(is_head_request: bool, status: u16) -> bool {
    is_head_request || matches!(status, 204 | 304)
}

pub fn clear_output(output: &mut Vec<u8>) {
    output.clear();
    if output.capacity() > MAX_KEPT_OUTPUT {
        *output = Vec::new();
    }
}
