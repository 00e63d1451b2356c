//! The data path: each client connection, from its first byte to its last.
//!
//! pingora listens, speaks TLS, connects and parses HTTP. The loop between is ours, because
//! pingora's own cannot send a large body twice.

mod alarm;
mod budget;
mod call;
mod client;
mod continuation;
mod crowding;
mod doze;
mod engine_error;
mod exchange;
mod forward;
mod headers;
mod json;
mod pool;
mod response_id;
mod routes;
mod stored;
mod summary;
mod transcript;
mod usage;
mod visit;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use async_trait::async_trait;
use pingora::apps::ServerApp;
use pingora::protocols::Stream;
use pingora::server::ShutdownWatch;

use crate::fleet::Fleet;
use client::Client;
use crowding::Welcome;
pub use stored::SavedResponse;
use visit::Visit;

/// How long a connection that will only be refused may stay silent.
const SURPLUS_PATIENCE: Duration = Duration::from_secs(1);

/// What all connections share.
pub struct Gateway {
    fleet: Arc<Fleet>,
    pool: pool::Pool,
    budget: budget::Budget,
    stored: stored::StoredResponses,
    open_requests: AtomicUsize,
    open_connections: AtomicUsize,
}

impl Gateway {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        Self {
            fleet,
            pool: pool::Pool::default(),
            budget: budget::Budget::default(),
            stored: stored::StoredResponses::new(),
            open_requests: AtomicUsize::new(0),
            open_connections: AtomicUsize::new(0),
        }
    }

    /// Requests from their first byte to the last of their answer.
    pub fn open_requests(&self) -> usize {
        self.open_requests.load(SeqCst)
    }

    /// The stored responses that it knows of, for its successor.
    pub fn save_responses(&self) -> Vec<SavedResponse> {
        let upstreams = self.fleet.balancer().snapshot().upstreams.into_iter();
        self.stored.save(&upstreams.map(|it| (it.id, it.upstream.url.clone())).collect())
    }

    pub fn restore_responses(&self, saved: Vec<SavedResponse>) {
        let upstreams = self.fleet.balancer().snapshot().upstreams.into_iter();
        self.stored.restore(saved, &upstreams.map(|it| (it.upstream.url.clone(), it.id)).collect());
    }

    /// Closes idle connections to replicas, for as long as it is polled.
    pub async fn tidy(&self) {
        self.pool.sweep().await
    }

    /// Serves one connection's requests in turn.
    async fn converse(self: Arc<Self>, mut client: Client, handed_over: ShutdownWatch) {
        let is_surplus = match crowding::welcome(self.open_connections.load(SeqCst)) {
            Welcome::Close => return,
            welcome => welcome == Welcome::Refuse,
        };
        let _connection = Open::new(&self.open_connections);
        loop {
            let patience =
                if is_surplus { SURPLUS_PATIENCE } else { self.fleet.config().timeouts.keep_alive };
            if client.await_request(patience).await.is_err() {
                break;
            }
            let _open = Open::new(&self.open_requests);
            let is_last = is_surplus || *handed_over.borrow() || self.fleet.is_draining();
            Visit::new(&self, &mut client).serve(is_last, is_surplus).await;
            if !client.is_reusable() {
                break;
            }
        }
        client.close().await;
    }
}

/// The gateway as a pingora application.
pub struct App(pub Arc<Gateway>);

#[async_trait]
impl ServerApp for App {
    async fn process_new(
        self: &Arc<Self>,
        stream: Stream,
        handed_over: &ShutdownWatch,
    ) -> Option<Stream> {
        // pingora's task has room for a TLS handshake, which would stay allocated beside each stream.
        tokio::spawn(self.0.clone().converse(Client::new(stream), handed_over.clone()));
        None
    }
}

struct Open<'a>(&'a AtomicUsize);

impl<'a> Open<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
