//! Opens TCP and TLS connections, with the system's root certificates read only if they are needed.

use std::sync::OnceLock;

use pingora::connectors::{ConnectorOptions, TransportConnector};
use pingora::protocols::Stream;
use pingora::tls::{RootCertStore, load_platform_certs_incl_env_into_store};
use pingora::upstreams::peer::{HttpPeer, Peer};

/// pingora reads the system's roots when a connector is made, and panics if it cannot. Most fleets
/// never need them, so they are read on first use.
pub struct Connector {
    without_roots: TransportConnector,
    with_system_roots: OnceLock<Option<TransportConnector>>,
}

impl Default for Connector {
    fn default() -> Self {
        let options =
            ConnectorOptions { ca_file: Some("/dev/null".into()), ..ConnectorOptions::new(1) };
        Self {
            without_roots: TransportConnector::new(Some(options)),
            with_system_roots: OnceLock::new(),
        }
    }
}

impl Connector {
    pub async fn new_stream(&self, peer: &HttpPeer) -> pingora::Result<Stream> {
        let needs_roots = peer.tls() && peer.get_ca().is_none();
        let with_roots = needs_roots.then(|| self.with_system_roots.get_or_init(with_system_roots));
        with_roots.and_then(Option::as_ref).unwrap_or(&self.without_roots).new_stream(peer).await
    }
}

fn with_system_roots() -> Option<TransportConnector> {
    let loaded = load_platform_certs_incl_env_into_store(&mut RootCertStore::empty());
    loaded
        .inspect_err(|why| tracing::error!("cannot read the system's certificates: {why}"))
        .ok()?;
    Some(TransportConnector::new(None))
}
