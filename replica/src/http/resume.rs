//! The headers with which a proxy asks for resume points, and resumes a stream.

use hyper::HeaderMap;
use plimsoll_protocol::{ApiError, header, resume};
use plimsoll_settings::ByteSize;

use crate::inference::cannot_resume;

/// Room for the most that a codec may carry, and for ten million tokens.
const MAX_STATE_BYTES: usize = 80 << 20;

pub fn wants_points(headers: &HeaderMap) -> bool {
    headers.get(header::RESUMABLE).is_some_and(|version| version == resume::VERSION)
}

/// The length of the state before the body, if the request resumes a stream.
pub fn state_bytes(headers: &HeaderMap) -> Result<Option<usize>, ApiError> {
    let Some(length) = headers.get(header::RESUME) else { return Ok(None) };
    if !wants_points(headers) {
        return Err(cannot_resume(format!("it reads only states of version {}", resume::VERSION)));
    }
    match length.to_str().ok().and_then(|length| length.parse().ok()) {
        Some(length @ ..=MAX_STATE_BYTES) => Ok(Some(length)),
        Some(_) => Err(cannot_resume(format!("the state is over {}", ByteSize(MAX_STATE_BYTES)))),
        None => Err(cannot_resume(format!("`{}` is not a number", header::RESUME))),
    }
}
