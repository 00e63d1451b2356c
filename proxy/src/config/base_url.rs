//! An upstream's URL, read as people write it and kept in one normal form.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use plimsoll_protocol::Route;
use url::Url;

/// Where an upstream's routes start. Every way of writing the same place gives an equal value.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct BaseUrl {
    pub tls: bool,
    /// A lower-case name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
    /// Empty, or a prefix such as `/team-a`.
    pub path: String,
    /// The path has a version other than a final `/v1`, as `/v1beta/openai` does. A hosted API's
    /// routes follow such a path directly.
    pub has_own_version: bool,
}

impl BaseUrl {
    /// The address, if the host is one and needs no lookup.
    pub fn address(&self) -> Option<SocketAddr> {
        Some((self.host.parse::<IpAddr>().ok()?, self.port).into())
    }

    /// The same URL at one of the host's addresses.
    pub fn at(&self, address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port(), ..self.clone() }
    }

    /// The value of a `Host` header.
    pub fn authority(&self) -> String {
        let host = match self.host.contains(':') {
            true => format!("[{}]", self.host),
            false => self.host.clone(),
        };
        match (self.tls, self.port) {
            (false, 80) | (true, 443) => host,
            (_, port) => format!("{host}:{port}"),
        }
    }
}

impl FromStr for BaseUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // These two errors do not echo the text, which may hold a secret.
        if text.contains('@') {
            return Err("must not hold a user name or password; use `api_key`".into());
        }
        if text.contains(['?', '#']) {
            return Err("must not hold a query or a fragment".into());
        }
        let wrong = |why: &str| format!(r#"{text:?} {why}; write it like "http://10.0.0.5:8000""#);
        if text.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(wrong("has no host"));
        }
        let full = match text.contains("://") {
            true => text.to_owned(),
            false => format!("http://{text}"),
        };
        let url = Url::parse(&full).map_err(|why| wrong(&format!("is not a URL ({why})")))?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
        if !matches!(url.scheme(), "http" | "https") || matches!(host, "http" | "https") {
            return Err(wrong("does not start with http:// or https://"));
        }
        if !host.bytes().all(is_plain) {
            return Err(wrong("has a host that is neither a name nor an address"));
        }
        let port = url.port_or_known_default().filter(|port| *port != 0);
        let path = url.path().trim_end_matches('/');
        let route = path.rfind("/v1/").map(|at| &path[at..]);
        let is_route = |it: &&str| Route::of("POST", it).or(Route::of("GET", it)).is_some();
        if let Some(route) = route.filter(|it| is_route(it) || *it == "/v1/chat") {
            return Err(wrong(&format!("ends in the route {route}")));
        }
        let is_version = |segment: &str| matches!(segment.as_bytes(), [b'v', b'0'..=b'9', ..]);
        Ok(Self {
            tls: url.scheme() == "https",
            host: host.to_owned(),
            port: port.ok_or_else(|| wrong("has port 0"))?,
            path: path.strip_suffix("/v1").unwrap_or(path).to_owned(),
            has_own_version: !path.ends_with("/v1") && path.split('/').any(is_version),
        })
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls { "https" } else { "http" };
        write!(f, "{scheme}://{}{}", self.authority(), self.path)
    }
}
