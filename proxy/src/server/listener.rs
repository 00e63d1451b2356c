//! The two listening sockets, and pingora's service on the public one.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use pingora::listeners::tls::TlsSettings;
use pingora::listeners::{L4BufferSettings, ListenerConfig};
use pingora::server::{Fds, ShutdownWatch};
use pingora::services::Service as _;
use pingora::services::listening::Service;
use plimsoll_settings::{bound_address, listen};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use super::handover::Takeover;
use crate::config::ProxyConfig;
use crate::fleet::Fleet;
use crate::pipeline::Pipeline;
use crate::transport::{HttpServer, ListenerApp};

pub struct Sockets {
    pub public: TcpListener,
    pub admin: TcpListener,
}

impl Sockets {
    /// Binds each port that the predecessor, if there is one, did not have.
    pub fn open(config: &ProxyConfig, mut takeover: Option<&mut Takeover>) -> anyhow::Result<Self> {
        let mut open = |address: SocketAddr, flag: &str| {
            let inherited = takeover
                .as_mut()
                .and_then(|takeover| takeover.take_listener(bound_address(address)));
            let listener = inherited.map_or_else(|| listen(address), Ok);
            let listener = listener.with_context(|| {
                format!("cannot listen on {address} (choose another with {flag})")
            })?;
            listener.set_nonblocking(true)?;
            anyhow::Ok(listener)
        };
        Ok(Self {
            public: open(config.listen, "--listen")?,
            admin: open(config.admin.listen, "--admin")?,
        })
    }

    /// Serves the public port. It stops accepting once `handed_over` is true.
    pub fn serve(
        &self,
        fleet: &Arc<Fleet>,
        server: Arc<HttpServer<Pipeline>>,
        handed_over: ShutdownWatch,
    ) -> anyhow::Result<impl Future<Output = ()> + use<>> {
        let address = self.public.local_addr()?.to_string();
        // The transport has buffers of its own, sized for many idle streams.
        let mut endpoint = ListenerConfig::tcp(&address).l4_buffer(L4BufferSettings::unbuffered());
        if fleet.config().tls.is_some() {
            let mut tls = TlsSettings::intermediate("", "")?;
            tls.enable_h2();
            tls.set_cert_resolver(Arc::new(CurrentCertificate(fleet.clone())));
            endpoint = endpoint.tls(tls);
        }
        let mut service = Service::new("gateway".to_owned(), ListenerApp(server.clone()));
        service.add_listener(endpoint);
        let mut bound = Fds::new();
        bound.add(address, self.public.try_clone()?.into_raw_fd());
        Ok(async move {
            let accepting =
                service.start_service(Some(Arc::new(Mutex::new(bound))), handed_over, 1);
            tokio::join!(accepting, server.handler().close_idle_connections());
        })
    }
}

/// Reads the configuration at each handshake, so that a reload brings a renewed certificate in.
struct CurrentCertificate(Arc<Fleet>);

impl ResolvesServerCert for CurrentCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.config().tls.as_ref().map(|tls| tls.certified.clone())
    }
}

impl fmt::Debug for CurrentCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CurrentCertificate")
    }
}
