//! Takes client connections from pingora's listener, and serves each one's requests in turn.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use async_trait::async_trait;
use pingora::apps::ServerApp;
use pingora::protocols::Stream;
use pingora::server::ShutdownWatch;

use super::connection_limit::{self, ConnectionLoad};
use super::exchange::Exchange;
use super::http1::Http1Connection;
use super::request::Arrival;

/// How long a connection that is over the limit may take to start its one request.
const OVER_LIMIT_TIMEOUT: Duration = Duration::from_secs(1);

/// What an [`HttpServer`] serves.
pub trait Handler: Send + Sync + 'static {
    /// Responds to one request, whose first byte has arrived.
    fn handle(&self, exchange: Exchange<'_>) -> impl Future<Output = ()> + Send;

    /// How long a connection may stay open with no request.
    fn idle_timeout(&self) -> Duration;

    /// Whether the process is shutting down, so that clients should take their next request elsewhere.
    fn is_draining(&self) -> bool;
}

pub struct HttpServer<H> {
    handler: H,
    open_requests: AtomicUsize,
    open_connections: AtomicUsize,
}

impl<H: Handler> HttpServer<H> {
    pub fn new(handler: H) -> Self {
        Self { handler, open_requests: AtomicUsize::new(0), open_connections: AtomicUsize::new(0) }
    }

    pub fn handler(&self) -> &H {
        &self.handler
    }

    /// A request is open from its first byte to the last byte of its response.
    pub fn open_requests(&self) -> usize {
        self.open_requests.load(SeqCst)
    }

    async fn serve(self: Arc<Self>, mut connection: Http1Connection, handed_over: ShutdownWatch) {
        let is_over_limit = match connection_limit::check(self.open_connections.load(SeqCst)) {
            ConnectionLoad::FarOver => return,
            load => load == ConnectionLoad::Over,
        };
        let _open_connection = CountGuard::new(&self.open_connections);
        loop {
            let timeout =
                if is_over_limit { OVER_LIMIT_TIMEOUT } else { self.handler.idle_timeout() };
            if connection.await_request(timeout).await.is_err() {
                break;
            }
            // Counted before draining is checked, so that the process cannot exit under a request
            // that it has accepted.
            let _open_request = CountGuard::new(&self.open_requests);
            let is_draining = self.handler.is_draining();
            let is_last = is_over_limit || is_draining || *handed_over.borrow();
            connection
                .begin(Arrival { is_draining, is_over_connection_limit: is_over_limit }, is_last);
            self.handler.handle(Exchange::new(&mut connection)).await;
            if !connection.is_reusable() {
                break;
            }
        }
        connection.close().await;
    }
}

/// An [`HttpServer`] as an application of pingora's listening service.
pub struct ListenerApp<H>(pub Arc<HttpServer<H>>);

#[async_trait]
impl<H: Handler> ServerApp for ListenerApp<H> {
    async fn process_new(
        self: &Arc<Self>,
        stream: Stream,
        handed_over: &ShutdownWatch,
    ) -> Option<Stream> {
        // pingora's own task has room for a TLS handshake, which would stay allocated as long as
        // the connection.
        tokio::spawn(self.0.clone().serve(Http1Connection::new(stream), handed_over.clone()));
        None
    }
}

/// Adds one to a count until it is dropped.
struct CountGuard<'a>(&'a AtomicUsize);

impl<'a> CountGuard<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for CountGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
