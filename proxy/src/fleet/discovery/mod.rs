//! Finds the addresses that an `[[upstream]]` stands for.

mod dns;
mod kubernetes;

use std::net::SocketAddr;

use super::pacing::Pacing;
use crate::config::{BaseUrl, DiscoveryKind};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// Why the endpoint must get no new requests and no probes, if discovery says so.
    pub withheld: Option<String>,
    /// The pod's name, in Kubernetes.
    pub name: Option<String>,
}

impl Endpoint {
    pub fn at(address: SocketAddr) -> Self {
        Self { address, withheld: None, name: None }
    }
}

/// The endpoints in order, or why they cannot be known, in which case the last ones stay.
pub type DiscoveryResult = Result<Vec<Endpoint>, String>;

/// Calls `report` with what `url` stands for, at first and whenever that may have changed.
pub async fn watch(
    pacing: &Pacing,
    url: &BaseUrl,
    kind: DiscoveryKind,
    report: impl Fn(DiscoveryResult),
) {
    match kind {
        DiscoveryKind::Dns => dns::watch(pacing, url, report).await,
        DiscoveryKind::Kubernetes => kubernetes::watch(url, report).await,
    }
}
