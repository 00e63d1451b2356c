//! One HTTP/1 connection from a client: its buffers, keep-alive, and the watch for a disconnect.

mod body;
#[cfg(test)]
mod fuzz;
mod head;
mod write;

use std::io::Cursor;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use pingora::protocols::Stream;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::time::error::Elapsed;
use tokio::time::{Instant, Sleep, sleep_until, timeout};

use super::request::{Arrival, ReadError};
use super::response::LINGER;

/// Once a client has pipelined this much, its disconnect is noticed only when a write fails.
const MAX_READ_AHEAD: usize = 64 << 10;

pub struct Http1Connection {
    stream: Stream,
    /// Bytes that have been read and not yet parsed.
    input: BytesMut,
    /// Bytes that have been queued and not yet flushed.
    output: Vec<u8>,
    /// How much of `output` the stream has taken.
    written: usize,
    /// When the client must have taken more of it. An interrupted flush does not put that off.
    write_deadline: Option<Instant>,
    /// The timer of `Exchange::wait`.
    pub timer: Pin<Box<Sleep>>,
    request: RequestState,
    /// `None` until the head of the current response is queued.
    framing: Option<Framing>,
}

/// What the current request means for its response and for the connection.
#[derive(Default)]
struct RequestState {
    arrival: Arrival,
    /// The server closes the connection after this request, whatever the client asks for.
    is_last: bool,
    keep_alive: bool,
    is_http_11: bool,
    is_head: bool,
    /// Part of the request is unread, so the start of the next one cannot be found.
    has_unread_bytes: bool,
}

/// How the client finds the end of a response's body (RFC 9112, section 6.3).
#[derive(Clone, Copy, PartialEq)]
enum Framing {
    NoBody,
    Length,
    Chunked,
    /// HTTP/1.0 has no chunks, so the body ends when the connection closes.
    UntilClose,
}

impl Http1Connection {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            input: BytesMut::new(),
            output: Vec::new(),
            written: 0,
            write_deadline: None,
            timer: Box::pin(sleep_until(Instant::now())),
            request: RequestState::default(),
            framing: None,
        }
    }

    /// The socket, and what has been read from it.
    pub fn into_parts(self) -> (Stream, BytesMut) {
        (self.stream, self.input)
    }

    /// Starts a request, once [`Self::await_request`] has seen its first byte.
    pub fn begin(&mut self, arrival: Arrival, is_last: bool) {
        self.request = RequestState { arrival, is_last, ..RequestState::default() };
        self.framing = None;
    }

    pub fn arrival(&self) -> Arrival {
        self.request.arrival
    }

    /// Only a read shows that the client has left. What it reads is kept for the next request.
    pub fn poll_disconnect(&mut self, cx: &mut Context) -> Poll<()> {
        while self.input.len() < MAX_READ_AHEAD {
            let mut space = [std::mem::MaybeUninit::uninit(); 512];
            let mut read = ReadBuf::uninit(&mut space);
            let result = ready!(Pin::new(&mut self.stream).poll_read(cx, &mut read));
            if result.is_err() || read.filled().is_empty() {
                self.request.keep_alive = false;
                return Poll::Ready(());
            }
            self.input.extend_from_slice(read.filled());
        }
        Poll::Pending
    }

    pub fn disable_keep_alive(&mut self) {
        self.request.keep_alive = false;
    }

    pub fn is_reusable(&self) -> bool {
        self.request.keep_alive && !self.request.has_unread_bytes
    }

    pub async fn close(&mut self) {
        let closing = async {
            AsyncWriteExt::shutdown(&mut self.stream).await.ok()?;
            while self.request.has_unread_bytes {
                self.input.clear();
                self.input.reserve(MAX_READ_AHEAD);
                self.request.has_unread_bytes =
                    self.stream.read_buf(&mut self.input).await.ok()? > 0;
            }
            Some(())
        };
        let _ = timeout(LINGER, closing).await;
    }
}

/// Turns a read that timed out, failed or met the end of the stream into an error.
fn check_read(read: Result<std::io::Result<usize>, Elapsed>) -> Result<(), ReadError> {
    match read.map_err(|_| ReadError::TooSlow)? {
        Ok(1..) => Ok(()),
        _ => Err(ReadError::ClientGone),
    }
}

/// Stands in for the socket where pingora needs a stream and must not read from the real one.
fn empty_stream() -> Stream {
    Box::new(Cursor::new(Vec::new()))
}
