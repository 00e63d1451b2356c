//! Which headers cross the proxy, in each direction.

use http::HeaderMap;
use plimsoll_protocol::{header, resume};

use crate::transport::{HeaderLines, end_to_end};

/// Where Anthropic's clients put their key.
pub const API_KEY: &str = "x-api-key";
/// Set to `no`, it stops nginx in front of the proxy from buffering a stream.
pub const ACCEL_BUFFERING: &str = "x-accel-buffering";
const MAX_REQUEST_ID: usize = 128;
/// Enough for the headers of most messages.
const USUAL_BYTES: usize = 512;

/// The client's own id if it is fit for a log line, or else a new one.
pub fn request_id(headers: Option<&HeaderMap>) -> String {
    let given = headers.and_then(|headers| headers.get(header::REQUEST_ID)?.to_str().ok());
    let is_fit = |id: &&str| {
        (1..=MAX_REQUEST_ID).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic())
    };
    given.filter(is_fit).map_or_else(|| format!("{:032x}", rand::random::<u128>()), str::to_owned)
}

/// The headers of a client's request that may go upstream.
pub struct ForwardedHeaders {
    pub always: HeaderLines,
    /// The client's credentials and tenant, which go on only where the proxy uses no keys itself.
    pub credentials: HeaderLines,
    /// Names the current attempt's span, in place of the client's header.
    pub trace_parent: Option<String>,
}

impl ForwardedHeaders {
    /// `is_consumed` names the headers that the proxy has acted on, and that go no further.
    pub fn of(headers: &HeaderMap, is_consumed: impl Fn(&str) -> bool) -> Self {
        let mut always = HeaderLines::with_capacity(USUAL_BYTES);
        let mut credentials = HeaderLines::default();
        for (name, value) in end_to_end(headers) {
            match name {
                "host" | "expect" | header::PROXY | header::REQUEST_ID => {}
                header::RESUMABLE | header::RESUME => {}
                // The response must come uncompressed for the proxy to read it.
                "accept-encoding" => {}
                "authorization" | API_KEY | header::TENANT => credentials.push(name, value),
                _ if is_consumed(name) => {}
                _ => always.push(name, value),
            }
        }
        Self { always, credentials, trace_parent: None }
    }
}

/// The headers of an upstream's response that go on to the client.
pub fn relayed(headers: &HeaderMap) -> HeaderLines {
    let mut lines = HeaderLines::with_capacity(USUAL_BYTES);
    for (name, value) in end_to_end(headers) {
        match name {
            header::REQUEST_ID | header::ANTHROPIC_REQUEST_ID => {}
            header::UPSTREAM | header::RESUMABLE | ACCEL_BUFFERING => {}
            // vLLM lets any web page read its answers. Only `[cors]` may do that here.
            _ if name.starts_with("access-control-") => {}
            _ => lines.push(name, value),
        }
    }
    lines
}

/// Whether a response says that its upstream speaks the proxy's version of resume points.
pub fn has_resume_points(headers: &HeaderMap) -> bool {
    headers.get(header::RESUMABLE).is_some_and(|version| version == resume::VERSION)
}
