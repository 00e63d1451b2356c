//! One request and its response, apart from the connection that carries them.
//!
//! This is all that a handler sees of a client. Keep-alive, framing and the socket stay behind it,
//! so another version of HTTP changes this type's inside and no handler.

use std::time::Duration;

use tokio::time::Instant;

use super::headers::HeaderLines;
use super::http1::Http1Connection;
use super::memory::BodyMemory;
use super::request::{
    Arrival, ClientGone, ReadError, RequestBody, RequestHead, UploadLimits, WaitError,
};

/// Read the head, then the body if it is wanted, then respond. The response is queued in pieces,
/// and [`Self::flush`] writes them with one system call.
pub struct Exchange<'c> {
    connection: &'c mut Http1Connection,
}

impl<'c> Exchange<'c> {
    pub(super) fn new(connection: &'c mut Http1Connection) -> Self {
        Self { connection }
    }

    pub fn arrival(&self) -> Arrival {
        self.connection.arrival()
    }

    pub fn read_head(
        &mut self,
        deadline: Instant,
    ) -> impl Future<Output = Result<RequestHead, ReadError>> {
        self.connection.read_head(deadline)
    }

    pub fn read_body<'m>(
        &mut self,
        head: &RequestHead,
        memory: &'m BodyMemory,
        limits: &UploadLimits,
    ) -> impl Future<Output = Result<RequestBody<'m>, ReadError>> {
        self.connection.read_body(head, memory, limits)
    }

    /// Runs `work` until it is done, the client leaves or the deadline passes.
    pub fn wait<F: Future + Unpin>(
        &mut self,
        deadline: Option<Instant>,
        work: F,
    ) -> impl Future<Output = Result<F::Output, WaitError>> {
        self.connection.wait(deadline, work)
    }

    /// Whether a response head has been queued, after which no other response can be given.
    pub fn has_responded(&self) -> bool {
        self.connection.has_responded()
    }

    /// Without a `length`, [`Self::end_body`] or [`Self::abort`] must follow.
    pub fn queue_head(&mut self, status: u16, headers: &HeaderLines, length: Option<usize>) {
        self.connection.queue_head(status, headers, length);
    }

    pub fn queue_body(&mut self, bytes: &[u8]) {
        self.connection.queue_body(bytes);
    }

    pub fn end_body(&mut self) {
        self.connection.end_body();
    }

    /// Leaves the response unfinished, in a way that the client can detect.
    pub fn abort(&mut self) {
        self.connection.disable_keep_alive();
    }

    pub fn queued_bytes(&self) -> usize {
        self.connection.queued_bytes()
    }

    /// Writes what is queued. A client that takes nothing for `timeout` counts as gone.
    pub fn flush(&mut self, timeout: Duration) -> impl Future<Output = Result<(), ClientGone>> {
        self.connection.flush(timeout)
    }
}
