//! Which headers cross the proxy, in each direction.

use http::HeaderMap;
use http::header::CONNECTION;
use plimsoll_protocol::{bearer_token, header};

/// Where Anthropic's clients put their key.
const API_KEY: &str = "x-api-key";
const MAX_REQUEST_ID: usize = 128;

pub fn put(lines: &mut Vec<u8>, name: &str, value: &[u8]) {
    for piece in [name.as_bytes(), b": ", value, b"\r\n"] {
        lines.extend_from_slice(piece);
    }
}

/// The keys that a client presents.
pub fn presented_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer =
        headers.get(http::header::AUTHORIZATION).and_then(|value| bearer_token(value.as_bytes()));
    bearer.into_iter().chain(headers.get(API_KEY).map(|value| value.as_bytes()))
}

/// What tells one client from another where no key is checked, in any scheme.
pub fn credential(headers: &HeaderMap) -> Option<&[u8]> {
    let authorization = || Some(headers.get(http::header::AUTHORIZATION)?.as_bytes());
    presented_keys(headers).next().or_else(authorization)
}

/// The client's own id if it is fit for a log line, or else a new one.
pub fn request_id(headers: Option<&HeaderMap>) -> String {
    let given = headers.and_then(|headers| headers.get(header::REQUEST_ID)?.to_str().ok());
    let is_fit = |id: &&str| {
        (1..=MAX_REQUEST_ID).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic())
    };
    given.filter(is_fit).map_or_else(|| format!("{:032x}", rand::random::<u128>()), str::to_owned)
}

/// A request's headers as they go upstream.
#[derive(Default)]
pub struct Outbound {
    pub common: Vec<u8>,
    /// The client's credentials and tenant, for a proxy that checks no keys.
    pub identity: Vec<u8>,
}

impl Outbound {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut outbound = Self { common: Vec::with_capacity(512), ..Self::default() };
        for (name, value) in end_to_end(headers) {
            match name {
                // The answer must come uncompressed for its events to be read.
                "host" | "expect" | "accept-encoding" | header::PROXY => {}
                "authorization" | API_KEY | header::TENANT => {
                    put(&mut outbound.identity, name, value)
                }
                _ => put(&mut outbound.common, name, value),
            }
        }
        outbound
    }
}

/// An answer's headers as they go to the client.
pub fn put_inbound(lines: &mut Vec<u8>, headers: &HeaderMap) {
    for (name, value) in end_to_end(headers) {
        if !matches!(name, header::UPSTREAM | "x-accel-buffering") {
            put(lines, name, value);
        }
    }
}

/// Leaves out what describes one connection, and the request id, which the proxy sets both ways.
fn end_to_end(headers: &HeaderMap) -> impl Iterator<Item = (&str, &[u8])> {
    let connection = headers.get_all(CONNECTION);
    let all = headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    all.filter(move |(name, _)| {
        let mut listed =
            connection.iter().flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
        !matches!(
            *name,
            "connection"
                | "keep-alive"
                | "proxy-connection"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "te"
                | "trailer"
                | "transfer-encoding"
                | "upgrade"
                | "content-length"
                | header::REQUEST_ID
        ) && !listed.any(|token| token.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
    })
}
