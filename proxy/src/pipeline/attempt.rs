//! The attempt stage: sends a request to the leased upstream, and waits on that upstream while
//! watching the client, the clock and the upstream's health.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures::future::{Either, select};
use humantime::format_duration;
use pingora::upstreams::peer::HttpPeer;
use plimsoll_protocol::header;
use plimsoll_routing::{Failure, Fault, Lease};
use tokio::time::{Instant, sleep};

use super::error::AttemptError;
use super::request::ClientRequest;
use super::resolve::RoutingTarget;
use super::responder::Responder;
use crate::config::ProxyConfig;
use crate::dialect::ResponseId;
use crate::engine::EngineProfile;
use crate::fleet::{Fleet, Upstream};
use crate::transport::{
    BodyMemory, ClientGone, Exchange, UpstreamClient, UpstreamError, UpstreamHead,
    UpstreamResponse, WaitError,
};

/// A client that takes nothing for this long has paused its reading.
const PAUSED_AFTER: Duration = Duration::from_secs(1);

impl AsRef<HttpPeer> for Upstream {
    fn as_ref(&self) -> &HttpPeer {
        &self.peer
    }
}

/// One try of a request on one upstream.
pub struct UpstreamAttempt<'t, 'm> {
    pub lease: &'t Lease<Upstream>,
    pub config: &'t ProxyConfig,
    /// Limits the responses that are buffered.
    pub memory: &'m BodyMemory,
    /// Another upstream may hold the stored response, if this one does not.
    pub has_other_holder: bool,
    client: &'t UpstreamClient<Upstream>,
    proxy_id: &'t [u8],
}

impl<'t, 'm> UpstreamAttempt<'t, 'm> {
    pub fn new(
        lease: &'t Lease<Upstream>,
        target: &RoutingTarget,
        fleet: &'t Fleet,
        client: &'t UpstreamClient<Upstream>,
        memory: &'m BodyMemory,
        config: &'t ProxyConfig,
    ) -> Self {
        let (has_other_holder, proxy_id) = (target.has_other_holder(), fleet.proxy_id().as_bytes());
        Self { lease, config, memory, has_other_holder, client, proxy_id }
    }

    pub fn engine(&self) -> &'static EngineProfile {
        self.lease.upstream().engine().profile()
    }

    /// How long the upstream may stay silent before its response to `request`.
    pub fn response_timeout(&self, request: &ClientRequest) -> Duration {
        let timeouts = &self.config.timeouts;
        if request.summary.streamed { timeouts.first_byte } else { timeouts.response }
    }

    /// Whether the upstream gets the client's own credentials.
    pub fn passes_credentials(&self, request: &ClientRequest) -> bool {
        !request.identity.is_authenticated && self.lease.upstream().authorization.is_none()
    }

    /// Sends the client's request, and reads the head of the response.
    pub async fn send(
        &self,
        request: &ClientRequest<'_>,
        responder: &mut Responder<'_>,
    ) -> Result<UpstreamResponse, AttemptError> {
        let edited = self.edit_body(request);
        let body = edited.as_deref().unwrap_or(request.body());
        let timeout = self.response_timeout(request);
        self.send_as(request, &request.path_and_query, body, timeout, responder).await
    }

    /// The body for this upstream, where it differs from the client's.
    fn edit_body(&self, request: &ClientRequest) -> Option<Vec<u8>> {
        if !(request.summary.stored_ids.needs_id() && self.engine().accepts_response_id) {
            return None;
        }
        ResponseId::add_to(request.body(), request.identity.owner(), &self.lease.upstream().url)
    }

    /// Sends any path and body with the method and headers of `request`.
    pub async fn send_as(
        &self,
        request: &ClientRequest<'_>,
        path: &str,
        body: &[u8],
        timeout: Duration,
        responder: &mut Responder<'_>,
    ) -> Result<UpstreamResponse, AttemptError> {
        let head = self.head(request, &responder.record.id, path, body.len());
        let connect_timeout = &self.config.timeouts.connect;
        let sending = pin!(self.client.send(self.lease.upstream(), connect_timeout, &head, body));
        self.wait(&mut responder.exchange, timeout, sending).await
    }

    fn head(&self, request: &ClientRequest, id: &str, path: &str, length: usize) -> UpstreamHead {
        let upstream = self.lease.upstream();
        let (host, shared) = (upstream.host.as_bytes(), &request.headers.always);
        let target = [&upstream.base_path, path];
        UpstreamHead::new(&request.method, target, host, shared, Some(length), |headers| {
            headers.push(header::REQUEST_ID, id.as_bytes());
            headers.push(header::PROXY, self.proxy_id);
            if let Some(authorization) = &upstream.authorization {
                headers.push("authorization", authorization.as_bytes());
            }
            if self.passes_credentials(request) {
                headers.append(&request.headers.credentials);
            } else if let Some(tenant) = request.identity.tenant {
                headers.push_display(header::TENANT, format_args!("{tenant:016x}"));
            }
        })
    }

    /// Runs one `step` of I/O with the upstream, unless the client leaves, `timeout` passes or the
    /// balancer finds the upstream frozen.
    pub async fn wait<T>(
        &self,
        exchange: &mut Exchange<'_>,
        timeout: Duration,
        step: impl Future<Output = Result<T, UpstreamError>> + Unpin,
    ) -> Result<T, AttemptError> {
        let evicted = pin!(self.lease.evicted());
        match exchange.wait(Some(Instant::now() + timeout), select(step, evicted)).await {
            Ok(Either::Left((result, _))) => Ok(result?),
            Ok(Either::Right(_)) => Err(Failure::new(Fault::Frozen, "it froze").into()),
            Err(WaitError::TimedOut) => {
                let detail = format!("it sent nothing for {}", format_duration(timeout));
                Err(Failure::new(Fault::Timeout, detail).into())
            }
            Err(WaitError::ClientGone) => Err(AttemptError::ClientGone),
        }
    }

    /// Writes what is queued for the client. The upstream is not read while the client is slow, so
    /// the lease is marked as paused, or the balancer would take the upstream for frozen.
    pub async fn flush(&self, responder: &mut Responder<'_>) -> Result<(), ClientGone> {
        let mut flushing = pin!(responder.flush());
        if let Poll::Ready(flushed) = futures::poll!(&mut flushing) {
            return flushed;
        }
        match select(flushing, Box::pin(sleep(PAUSED_AFTER))).await {
            Either::Left((flushed, _)) => flushed,
            Either::Right(((), flushing)) => {
                self.lease.set_paused(true);
                let flushed = flushing.await;
                self.lease.set_paused(false);
                flushed
            }
        }
    }

    /// Pools the connection of a response that has been read to its end.
    pub fn release(&self, response: UpstreamResponse) -> impl Future<Output = ()> {
        self.client.release(self.lease.upstream(), response)
    }
}
