//! One request and its response, apart from the connection that carries them.
//!
//! This is all that a handler sees of a client. The version of HTTP, keep-alive, framing and the
//! socket stay behind it.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use futures::future::Either;
use tokio::time::Instant;

use super::headers::HeaderLines;
use super::http1::Http1Connection;
use super::http2::Http2Stream;
use super::memory::BodyMemory;
use super::request::{
    Arrival, ClientGone, ReadError, RequestBody, RequestHead, UploadLimits, WaitError,
};

/// Read the head, then the body if it is wanted, then respond. The response is queued in pieces,
/// and [`Self::flush`] writes them together.
pub enum Exchange<'c> {
    Http1(&'c mut Http1Connection),
    Http2(&'c mut Http2Stream),
}

/// Evaluates `$call` with `$client` bound to whichever version carries the exchange.
macro_rules! either {
    ($exchange:expr, $client:ident => $call:expr) => {
        match $exchange {
            Exchange::Http1($client) => $call,
            Exchange::Http2($client) => $call,
        }
    };
}

impl Exchange<'_> {
    pub fn arrival(&self) -> Arrival {
        either!(self, client => client.arrival())
    }

    pub fn read_head(
        &mut self,
        deadline: Instant,
    ) -> impl Future<Output = Result<RequestHead, ReadError>> {
        match self {
            Self::Http1(connection) => Either::Left(connection.read_head(deadline)),
            Self::Http2(stream) => Either::Right(std::future::ready(stream.take_head())),
        }
    }

    pub fn read_body<'m>(
        &mut self,
        head: &RequestHead,
        memory: &'m BodyMemory,
        limits: &UploadLimits,
    ) -> impl Future<Output = Result<RequestBody<'m>, ReadError>> {
        match self {
            Self::Http1(connection) => Either::Left(connection.read_body(head, memory, limits)),
            Self::Http2(stream) => Either::Right(stream.read_body(head, memory, limits)),
        }
    }

    /// Runs `work` until it is done, the client leaves or the deadline passes.
    pub fn wait<F: Future + Unpin>(
        &mut self,
        deadline: Option<Instant>,
        mut work: F,
    ) -> impl Future<Output = Result<F::Output, WaitError>> {
        poll_fn(move |cx| {
            if let Poll::Ready(output) = Pin::new(&mut work).poll(cx) {
                return Poll::Ready(Ok(output));
            }
            if either!(self, client => client.poll_disconnect(cx)).is_ready() {
                return Poll::Ready(Err(WaitError::ClientGone));
            }
            let Some(deadline) = deadline else { return Poll::Pending };
            // Moving a `Sleep` later takes no lock, whereas a new one for each event would take the
            // runtime's timer lock, which all threads share.
            let timer = either!(self, client => &mut client.timer);
            if timer.deadline() != deadline {
                timer.as_mut().reset(deadline);
            }
            timer.as_mut().poll(cx).map(|()| Err(WaitError::TimedOut))
        })
    }

    /// Whether a response head has been queued, after which no other response can be given.
    pub fn has_responded(&self) -> bool {
        either!(self, client => client.has_responded())
    }

    /// Without a `length`, [`Self::end_body`] or [`Self::abort`] must follow.
    pub fn queue_head(&mut self, status: u16, headers: &HeaderLines, length: Option<usize>) {
        either!(self, client => client.queue_head(status, headers, length));
    }

    pub fn queue_body(&mut self, bytes: &[u8]) {
        either!(self, client => client.queue_body(bytes));
    }

    pub fn end_body(&mut self) {
        either!(self, client => client.end_body());
    }

    /// Leaves the response unfinished, in a way that the client can detect.
    pub fn abort(&mut self) {
        match self {
            Self::Http1(connection) => connection.disable_keep_alive(),
            // Closing a stream resets it unless its response has ended.
            Self::Http2(_) => {}
        }
    }

    pub fn queued_bytes(&self) -> usize {
        either!(self, client => client.queued_bytes())
    }

    /// Writes what is queued. A client that takes nothing for `timeout` counts as gone.
    pub fn flush(&mut self, timeout: Duration) -> impl Future<Output = Result<(), ClientGone>> {
        match self {
            Self::Http1(connection) => Either::Left(connection.flush(timeout)),
            Self::Http2(stream) => Either::Right(stream.flush(timeout)),
        }
    }
}
