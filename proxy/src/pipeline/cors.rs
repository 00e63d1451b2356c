//! The CORS stage, by the Fetch standard. It comes before the key is checked, since a preflight has
//! no key, and a page must be able to read a 401.
//!
//! Cookies are never allowed: a page sends its key in a header.

use http::Method;
use http::header::{ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, ORIGIN};
use plimsoll_protocol::ApiError;

use super::responder::Responder;
use crate::config::ProxyConfig;
use crate::transport::{HeaderLines, RequestHead};

/// Chromium keeps a preflight's answer for no longer than this.
const MAX_AGE_SECONDS: u32 = 7200;

/// Gives the responder the headers for the request's origin. Queues the response and returns `true`
/// if the request is a preflight.
pub fn respond(
    config: &ProxyConfig,
    head: &RequestHead,
    responder: &mut Responder,
) -> Result<bool, ApiError> {
    let is_preflight =
        head.method == Method::OPTIONS && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD);
    if !config.cors_origins.is_empty() {
        responder.added_headers.push("vary", b"origin");
    }
    let Some(origin) = allowed_origin(config, head) else {
        let message =
            "Pages from this origin may not call the proxy. Add it to `origins` in [cors].";
        let refusal = || ApiError::new(403, message).with_code("origin_not_allowed");
        return if is_preflight { Err(refusal()) } else { Ok(false) };
    };
    responder.added_headers.push("access-control-allow-origin", origin);
    if !is_preflight {
        responder.added_headers.push("access-control-expose-headers", b"*");
        return Ok(false);
    }
    let mut headers = HeaderLines::of("access-control-max-age", MAX_AGE_SECONDS);
    // What was asked for is repeated, since `*` would not cover `Authorization`.
    for (asked, granted) in [
        (ACCESS_CONTROL_REQUEST_METHOD, "access-control-allow-methods"),
        (ACCESS_CONTROL_REQUEST_HEADERS, "access-control-allow-headers"),
    ] {
        head.headers
            .get_all(asked)
            .iter()
            .for_each(|value| headers.push(granted, value.as_bytes()));
    }
    responder.queue_head(204, headers, None);
    Ok(true)
}

pub fn allowed_origin<'h>(config: &ProxyConfig, head: &'h RequestHead) -> Option<&'h [u8]> {
    if config.cors_origins.is_empty() {
        return None;
    }
    let origin = head.headers.get(ORIGIN)?.as_bytes();
    config.cors_origins.iter().any(|allowed| allowed.matches(origin)).then_some(origin)
}
