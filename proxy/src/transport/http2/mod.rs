//! One HTTP/2 connection from a client: its limits, its idle timeout and its graceful close.

mod goaway;
mod resets;
mod socket;
mod stream;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse};
use h2::Reason;
use h2::server::{Builder, Connection};
use pingora::protocols::Stream;
use pingora::server::ShutdownWatch;
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::count::{CountGuard, OpenCount};
use super::handler::Handler;
use super::request::MAX_HEAD_BYTES;
use goaway::{GoawayTiming, Phase};
use resets::ResetAllowance;
use socket::Http2Socket;
pub use stream::Http2Stream;

/// Many clients keep to one connection and queue what does not fit, and streams last for minutes.
const MAX_STREAMS: u32 = 1024;
/// What a client may upload ahead of our reading, on one stream and on all.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 4 << 20;
/// What one stream may have waiting for the socket.
const MAX_SEND_BUFFER: usize = 32 << 10;
/// How long a closing connection waits for a request that may be on its way.
const LAST_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a client may take over its last bytes.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Http2Connection<'s, H> {
    connection: Connection<Http2Socket, Bytes>,
    handler: &'s H,
    /// One for each open stream. Each gives whether the client reset its stream.
    tasks: JoinSet<bool>,
    resets: ResetAllowance,
    has_reset_too_many: bool,
    /// `None` until the first request.
    timing: Option<GoawayTiming>,
    phase: Phase,
    is_write_blocked: Arc<AtomicBool>,
    handed_over: Fuse<BoxFuture<'static, ()>>,
    /// Runs while no stream has a task.
    idle: Option<Pin<Box<Sleep>>>,
    /// Responses that are not yet written. The process does not exit while there are any.
    unwritten: &'s OpenCount,
    unwritten_guard: Option<CountGuard<'s>>,
}

impl<'s, H: Handler> Http2Connection<'s, H> {
    /// `None` if the handshake fails or takes longer than `limit`.
    pub async fn accept(
        (stream, read_ahead): (Stream, BytesMut),
        limit: Duration,
        handler: &'s H,
        unwritten: &'s OpenCount,
        mut handed_over: ShutdownWatch,
    ) -> Option<Self> {
        let is_write_blocked = Arc::<AtomicBool>::default();
        let handshake = Builder::new()
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buffer_size(MAX_SEND_BUFFER)
            .handshake(Http2Socket::new(stream, read_ahead, is_write_blocked.clone()));
        let handed_over = async move { drop(handed_over.wait_for(|&is_over| is_over).await) };
        Some(Self {
            connection: timeout(limit, handshake).await.ok()?.ok()?,
            handler,
            tasks: JoinSet::new(),
            resets: ResetAllowance::new(Instant::now()),
            has_reset_too_many: false,
            timing: None,
            phase: Phase::Open,
            is_write_blocked,
            handed_over: handed_over.boxed().fuse(),
            idle: None,
            unwritten,
            unwritten_guard: None,
        })
    }

    /// Drives the connection until the client opens a stream. `None` once it is time to close.
    pub fn next_stream(&mut self) -> impl Future<Output = Option<Http2Stream>> {
        poll_fn(move |cx| {
            self.collect_tasks(cx);
            if self.handed_over.poll_unpin(cx).is_ready() {
                self.close_when_idle();
            }
            if self.phase == Phase::Closing && self.timing == Some(GoawayTiming::AtOnce) {
                self.advance(Phase::GoingAway);
            }
            let stream = self.poll_stream(cx);
            if self.phase != Phase::Open || !self.tasks.is_empty() || self.is_writing() {
                self.unwritten_guard.get_or_insert_with(|| self.unwritten.enter());
            } else {
                self.unwritten_guard = None;
            }
            if stream.is_pending() { self.poll_idle(cx).map(|()| None) } else { stream }
        })
    }

    /// Runs a stream's `task`, which gives whether the client reset the stream.
    pub fn spawn(&mut self, task: impl Future<Output = bool> + Send + 'static) {
        if self.phase == Phase::Closing && !self.tasks.is_empty() {
            self.advance(Phase::GoingAway);
        }
        self.tasks.spawn(task);
        self.idle = None;
    }

    pub fn close_when_idle(&mut self) {
        self.advance(Phase::Closing);
    }

    /// Writes what is left, and a `GOAWAY` that names the last stream that was served. Clients send
    /// any later one again.
    pub async fn close(mut self) {
        if self.connection.has_streams() {
            self.connection.graceful_shutdown();
        } else {
            self.connection.abrupt_shutdown(Reason::NO_ERROR);
        }
        let closing = async {
            while let Some(Ok((_, mut respond))) = self.connection.accept().await {
                respond.send_reset(Reason::REFUSED_STREAM);
            }
        };
        let _ = timeout(CLOSE_TIMEOUT, closing).await;
    }

    fn advance(&mut self, phase: Phase) {
        if phase > self.phase {
            (self.phase, self.idle) = (phase, None);
            if phase == Phase::GoingAway {
                self.connection.graceful_shutdown();
            }
        }
    }

    fn is_writing(&self) -> bool {
        self.connection.has_streams() || self.is_write_blocked.load(Relaxed)
    }

    fn collect_tasks(&mut self, cx: &mut Context) {
        while let Poll::Ready(Some(was_reset)) = self.tasks.poll_join_next(cx) {
            if was_reset.unwrap_or(false) && !self.resets.spend(Instant::now()) {
                self.has_reset_too_many = true;
                self.advance(Phase::GoingAway);
            } else if self.tasks.is_empty() && self.handler.is_draining() {
                self.close_when_idle();
            }
        }
    }

    /// Ready once the connection has had no request for as long as its phase allows.
    fn poll_idle(&mut self, cx: &mut Context) -> Poll<()> {
        if !self.tasks.is_empty() {
            return Poll::Pending;
        }
        if self.phase == Phase::Closing && self.timing.is_some() && !self.connection.has_streams() {
            return Poll::Ready(());
        }
        let limit = || match self.phase {
            Phase::Open => self.handler.idle_timeout(),
            Phase::Closing | Phase::GoingAway => LAST_REQUEST_TIMEOUT,
        };
        self.idle.get_or_insert_with(|| Box::pin(sleep(limit()))).as_mut().poll(cx)
    }

    fn poll_stream(&mut self, cx: &mut Context) -> Poll<Option<Http2Stream>> {
        while let Some(Ok((request, mut respond))) = ready!(self.connection.poll_accept(cx)) {
            self.timing.get_or_insert_with(|| GoawayTiming::of(request.headers()));
            // The number of tasks is checked too, since a reset frees a place before its task ends.
            if !self.has_reset_too_many && self.tasks.len() < 2 * MAX_STREAMS as usize {
                return Poll::Ready(Some(Http2Stream::new(request, respond)));
            }
            // A client may safely send a refused request again.
            respond.send_reset(Reason::REFUSED_STREAM);
        }
        Poll::Ready(None)
    }
}

impl<H> Drop for Http2Connection<'_, H> {
    /// Each task is left to find its client gone, so that its request is recorded.
    fn drop(&mut self) {
        self.tasks.detach_all();
    }
}
