//! A client's request and the ways in which reading it fails, in any version of HTTP.

use std::time::Duration;

use bytes::Bytes;
use pingora::http::RequestHeader;
use pingora::protocols::http::v1::server::HttpSession;

use super::memory::Reservation;

pub(super) const MAX_HEAD_BYTES: usize = 64 << 10;

/// The state of the server at a request's first byte.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    pub is_draining: bool,
    /// There are too few file descriptors left to give this request an upstream connection.
    pub is_over_connection_limit: bool,
}

/// A request's method, target and headers. It holds the parser's buffers, so drop it early.
pub enum RequestHead {
    Http1(Box<HttpSession>),
    Http2(Box<RequestHeader>),
}

impl std::ops::Deref for RequestHead {
    type Target = RequestHeader;

    fn deref(&self) -> &RequestHeader {
        match self {
            Self::Http1(session) => session.req_header(),
            Self::Http2(header) => header,
        }
    }
}

/// A whole request body, which counts against the memory limit until it is dropped.
pub struct RequestBody<'m> {
    pub bytes: Bytes,
    pub(super) reservation: Reservation<'m>,
}

impl RequestBody<'_> {
    /// Makes room for `bytes` in all that are kept for as long as the body is, if there is room.
    pub fn reserve_beside(&mut self, bytes: usize) -> bool {
        self.reservation.grow_to(self.bytes.len() + bytes, 0)
    }
}

pub struct UploadLimits {
    pub max_bytes: usize,
    /// The limit on all bodies in memory together.
    pub max_buffered_bytes: usize,
    /// The longest pause in an upload.
    pub read_timeout: Duration,
    /// How long the client may take to accept `100 Continue`.
    pub write_timeout: Duration,
}

/// The client has disconnected, or has stopped reading.
#[derive(Debug)]
pub struct ClientGone;

/// Why a wait ended before its work did.
#[derive(Debug)]
pub enum WaitError {
    ClientGone,
    TimedOut,
}

/// Why a request could not be read. The messages are for the client, and never quote the request,
/// whose headers may hold a key.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ReadError {
    #[error("The client closed the connection.")]
    ClientGone,
    #[error("This port speaks plain HTTP, not TLS.")]
    UnexpectedTls,
    #[error("The request is not valid HTTP/1.1.")]
    MalformedHead,
    #[error("The chunked body is malformed.")]
    MalformedBody,
    #[error("The request arrived too slowly.")]
    TooSlow,
    #[error("The request's headers exceed {MAX_HEAD_BYTES} bytes.")]
    HeadTooLarge,
    #[error("The request body exceeds the limit of {limit} bytes.")]
    BodyTooLarge { limit: usize },
    #[error("The proxy holds too many request bodies to take this one now.")]
    MemoryFull,
}

impl From<ClientGone> for ReadError {
    fn from(ClientGone: ClientGone) -> Self {
        Self::ClientGone
    }
}
