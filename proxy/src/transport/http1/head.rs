//! Reads the head of an HTTP/1 request, within limits of size and time.
//!
//! This module finds the empty line that ends the head, and pingora parses and validates it from a
//! buffer. Given the socket, pingora's session would buffer up to 1 MiB of head, with no setting to
//! lower that. It would also have to read the body, since it keeps the bytes that follow the head,
//! and copying the body out of it costs 25% more CPU for a 128 KB request (2% for 1 KB).

use std::time::Duration;

use bytes::{Buf, BytesMut};
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{Method, Version};
use memchr::memchr_iter;
use pingora::protocols::http::v1::server::HttpSession;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout_at};

use super::{Http1Connection, check_read, empty_stream};
use crate::transport::request::{ClientGone, MAX_HEAD_BYTES, ReadError, RequestHead};

/// Enough for a short request to arrive in one read.
const READ_SIZE: usize = 4096;
/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;
/// The start of HTTP/2's preface. No HTTP/1 request has this method (RFC 9113, section 3.4).
const HTTP2_PREFACE: &[u8] = b"PRI ";

impl Http1Connection {
    /// Waits for the first byte of a request.
    pub async fn await_request(&mut self, timeout: Duration) -> Result<(), ClientGone> {
        let deadline = Instant::now() + timeout;
        loop {
            // Some clients send a line break after their body.
            self.input.advance(self.input.len() - self.input.trim_ascii_start().len());
            if !self.input.is_empty() {
                return Ok(());
            }
            self.read_more(deadline).await.map_err(|_| ClientGone)?;
        }
    }

    /// Whether the connection opens with HTTP/2's preface, as it does after ALPN too.
    pub async fn opens_as_http2(&mut self, timeout: Duration) -> Result<bool, ClientGone> {
        let deadline = Instant::now() + timeout;
        while !self.input.starts_with(HTTP2_PREFACE) && HTTP2_PREFACE.starts_with(&self.input) {
            self.read_more(deadline).await.map_err(|_| ClientGone)?;
        }
        Ok(self.input.starts_with(HTTP2_PREFACE))
    }

    pub async fn read_head(&mut self, deadline: Instant) -> Result<RequestHead, ReadError> {
        self.request.has_unread_bytes = true;
        // A handshake has no empty line, so its client would otherwise wait for the deadline.
        if self.input.first() == Some(&TLS_HANDSHAKE) {
            return Err(ReadError::UnexpectedTls);
        }
        let mut searched = 0;
        let length = loop {
            let allowed = &self.input[..self.input.len().min(MAX_HEAD_BYTES)];
            if let Some(length) = head_length(allowed, searched) {
                break length;
            }
            searched = allowed.len();
            if searched == MAX_HEAD_BYTES {
                return Err(ReadError::HeadTooLarge);
            }
            self.read_more(deadline).await?;
        };
        let parsed = parse(self.input.split_to(length)).await?;
        self.request.keep_alive = parsed.will_keepalive() && !self.request.is_last;
        let head = RequestHead::Http1(parsed);
        self.request.is_http_11 = head.version == Version::HTTP_11;
        self.request.is_head = head.method == Method::HEAD;
        self.request.has_unread_bytes = body_length(&head) != Some(0);
        Ok(head)
    }

    async fn read_more(&mut self, deadline: Instant) -> Result<(), ReadError> {
        self.input.reserve(READ_SIZE);
        check_read(timeout_at(deadline, self.stream.read_buf(&mut self.input)).await)
    }
}

/// `None` for a chunked body.
pub(super) fn body_length(head: &RequestHead) -> Option<usize> {
    if head.headers.contains_key(TRANSFER_ENCODING) {
        return None;
    }
    // pingora has checked that all values are numbers, and the same one.
    let digits = head.headers.get(CONTENT_LENGTH).map_or(&[][..], |value| value.as_bytes());
    let digits = digits.iter().skip_while(|byte| !byte.is_ascii_digit());
    Some(digits.take_while(|byte| byte.is_ascii_digit()).fold(0, |length: usize, digit| {
        length.saturating_mul(10).saturating_add(usize::from(digit - b'0'))
    }))
}

/// The offset after the first empty line that ends at or after `from`.
fn head_length(bytes: &[u8], from: usize) -> Option<usize> {
    let mut line_ends = memchr_iter(b'\n', &bytes[from..]).map(|at| from + at);
    line_ends.find(|&at| matches!(bytes[..at], [.., b'\n'] | [.., b'\n', b'\r'])).map(|at| at + 1)
}

async fn parse(head: BytesMut) -> Result<Box<HttpSession>, ReadError> {
    let mut session = Box::new(HttpSession::new(empty_stream()));
    session.set_pipelined_prefix(head);
    match session.read_request().await {
        Ok(Some(_)) => Ok(session),
        _ => Err(ReadError::MalformedHead),
    }
}
