//! One `[[upstream]]`: a replica, or a name that stands for several.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use plimsoll_settings::{Secret, Table};
use url::Url;

use super::Authority;

#[derive(Debug, Clone, PartialEq)]
pub struct UpstreamConfig {
    pub url: BaseUrl,
    pub name: Option<String>,
    pub weight: f64,
    pub max_in_flight: Option<u32>,
    pub api_key: Option<Secret>,
    /// Replaces the list that the upstream gives, unless it is `["*"]`, which adds to that list.
    pub models: Option<Vec<String>>,
    pub authority: Option<Authority>,
    pub discovery: Discovery,
}

/// How the URL's host becomes addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Discovery {
    Dns,
    /// The host is `SERVICE` or `SERVICE.NAMESPACE`, perhaps followed by the cluster's domain.
    Kubernetes,
}

impl UpstreamConfig {
    pub fn new(url: BaseUrl) -> Self {
        Self {
            url,
            name: None,
            weight: 1.0,
            max_in_flight: None,
            api_key: None,
            models: None,
            authority: None,
            discovery: Discovery::Dns,
        }
    }

    pub(super) fn read(table: &mut Table) -> Option<Self> {
        table.expect("url");
        let url = table.parse("url", BaseUrl::from_str);
        let name = table.parse("name", plain_name);
        let weight = table.check("weight", |weight: f64| match weight {
            0.001..=1e6 => Ok(weight),
            _ => Err("must be from 0.001 to 1000000; to send it nothing, use `plimsoll drain`"),
        });
        let max_in_flight = table.check("max_in_flight", |cap: u32| match cap {
            0 => Err("must be at least 1; leave it out for no limit"),
            _ => Ok(cap),
        });
        let api_key = table.secret("api_key");
        let models = table.check("models", |models: Vec<String>| match models.len() {
            0 => Err("is empty; leave it out to use the upstream's own list"),
            _ => Ok(models),
        });
        let authority = table.file("ca_file", Authority::read);
        let ways = [("dns", Discovery::Dns), ("kubernetes", Discovery::Kubernetes)];
        let discovery = table.choice("discovery", &ways);

        let defaults = Self::new(url?);
        if authority.is_some() && !defaults.url.tls {
            table.mistake("ca_file", "has no effect unless `url` starts with https://");
        }
        if discovery == Some(Discovery::Kubernetes) && defaults.url.address().is_some() {
            table.mistake("url", "must name a Service, as in http://SERVICE.NAMESPACE:8000");
        }
        Some(Self {
            name,
            weight: weight.unwrap_or(defaults.weight),
            max_in_flight,
            api_key,
            models,
            authority,
            discovery: discovery.unwrap_or(defaults.discovery),
            url: defaults.url,
        })
    }
}

/// A name goes into headers, logs and metric labels.
fn plain_name(name: &str) -> Result<String, &'static str> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if name.len() <= 63 && name.bytes().all(is_plain) {
        Ok(name.to_owned())
    } else {
        Err("must be at most 63 ASCII letters, digits, dots, dashes and underscores")
    }
}

/// Where an upstream's routes start. Every way of writing the same place gives an equal value.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct BaseUrl {
    pub tls: bool,
    /// A lower-case name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
    /// Empty, or a prefix such as `/team-a`.
    pub path: String,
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
        // These two do not echo the text, which may hold a secret.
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
        if let Some((_, route)) = path.split_once("/v1/") {
            return Err(wrong(&format!("ends in the route /v1/{route}")));
        }
        Ok(Self {
            tls: url.scheme() == "https",
            host: host.to_owned(),
            port: port.ok_or_else(|| wrong("has port 0"))?,
            path: path.strip_suffix("/v1").unwrap_or(path).to_owned(),
        })
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls { "https" } else { "http" };
        write!(f, "{scheme}://{}{}", self.authority(), self.path)
    }
}
