//! One `[[upstream]]`: a server, or a host name that stands for several.

use std::str::FromStr;

use plimsoll_settings::{Secret, Table};

use super::{base_url::BaseUrl, tls::CaCertificates};

#[derive(Debug, Clone, PartialEq)]
pub struct UpstreamConfig {
    pub url: BaseUrl,
    pub name: Option<String>,
    pub weight: f64,
    pub max_in_flight: Option<u32>,
    pub api_key: Option<Secret>,
    /// Replaces the list that the upstream gives, unless it is `["*"]`, which adds to that list.
    pub models: Option<Vec<String>>,
    /// Whether it is a third party's API. Unless this says, probes tell.
    pub hosted: Option<bool>,
    pub ca_certificates: Option<CaCertificates>,
    pub discovery: DiscoveryKind,
}

/// How the URL's host becomes addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiscoveryKind {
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
            hosted: None,
            ca_certificates: None,
            discovery: DiscoveryKind::Dns,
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
        let hosted = table.get("hosted");
        let ca_certificates = table.file("ca_file", CaCertificates::read);
        let kinds = [("dns", DiscoveryKind::Dns), ("kubernetes", DiscoveryKind::Kubernetes)];
        let discovery = table.choice("discovery", &kinds);

        let defaults = Self::new(url?);
        if ca_certificates.is_some() && !defaults.url.tls {
            table.mistake("ca_file", "has no effect unless `url` starts with https://");
        }
        if discovery == Some(DiscoveryKind::Kubernetes) && defaults.url.address().is_some() {
            table.mistake("url", "must name a Service, as in http://SERVICE.NAMESPACE:8000");
        }
        Some(Self {
            name,
            weight: weight.unwrap_or(defaults.weight),
            max_in_flight,
            api_key,
            models,
            hosted,
            ca_certificates,
            discovery: discovery.unwrap_or(defaults.discovery),
            url: defaults.url,
        })
    }
}

/// The name of an upstream or a key goes into headers, logs and metric labels.
pub(super) fn plain_name(name: &str) -> Result<String, &'static str> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if name.len() <= 63 && name.bytes().all(is_plain) {
        Ok(name.to_owned())
    } else {
        Err("must be at most 63 ASCII letters, digits, dots, dashes and underscores")
    }
}
