//! Reading a request, within limits of size and time.
//!
//! pingora parses and validates the head, and decodes a chunked body. Its session is gone before
//! the answer starts, so that an open stream holds none of its buffers.

use std::io::Cursor;
use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{Method, Version};
use memchr::memchr_iter;
use pingora::http::RequestHeader;
use pingora::protocols::Stream;
use pingora::protocols::http::v1::common::is_expect_continue_req;
use pingora::protocols::http::v1::server::HttpSession;
use plimsoll_protocol::ApiError;
use tokio::io::AsyncReadExt;
use tokio::time::Instant;

use super::{Client, Gone, Terms};
use crate::config::{Config, Timeouts};
use crate::gateway::budget::{Budget, Reservation};

const MAX_HEAD_BYTES: usize = 64 << 10;
/// Enough for a short request to arrive in one read.
const READ_SIZE: usize = 4096;
/// A buffer starts at this size at most, and grows by this factor, whatever length was announced.
/// Its unwritten pages take no memory, so a large factor only saves copies.
const FIRST_BUFFER: usize = 256 << 10;
const BUFFER_GROWTH: usize = 64;
/// Bytes a second that an upload must average, since it holds a share of the budget.
const SLOWEST_UPLOAD: f64 = 4096.0;

pub struct Head(Box<HttpSession>);

impl std::ops::Deref for Head {
    type Target = RequestHeader;

    fn deref(&self) -> &RequestHeader {
        self.0.req_header()
    }
}

impl Head {
    /// `None` for a chunked body.
    fn body_length(&self) -> Option<usize> {
        if self.headers.contains_key(TRANSFER_ENCODING) {
            return None;
        }
        // pingora has checked that all values are numbers, and the same one.
        let digits = self.headers.get(CONTENT_LENGTH).map_or(&[][..], |value| value.as_bytes());
        let digits = digits.iter().skip_while(|byte| !byte.is_ascii_digit());
        Some(digits.take_while(|byte| byte.is_ascii_digit()).fold(0, |length: usize, digit| {
            length.saturating_mul(10).saturating_add(usize::from(digit - b'0'))
        }))
    }
}

pub struct Body<'a> {
    pub bytes: Bytes,
    _reservation: Reservation<'a>,
}

/// Why there is no request to serve.
pub enum Unread {
    Gone,
    Refused(ApiError),
}

impl From<Gone> for Unread {
    fn from(Gone: Gone) -> Self {
        Self::Gone
    }
}

impl From<ApiError> for Unread {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

impl Client {
    /// Waits for the first byte of a request.
    pub async fn await_request(&mut self, patience: Duration) -> Result<(), Gone> {
        (self.terms, self.framing) = (Terms::default(), None);
        self.lookout.rouse();
        let deadline = Instant::now() + patience;
        loop {
            // Some clients send a line break after their body.
            self.input.advance(self.input.len() - self.input.trim_ascii_start().len());
            if !self.input.is_empty() {
                return Ok(());
            }
            self.read_more(deadline).await.map_err(|_| Gone)?;
        }
    }

    pub async fn read_head(&mut self, deadline: Instant) -> Result<Head, Unread> {
        self.terms.unread = true;
        // What a TLS handshake starts with. It would otherwise wait here for its timeout.
        if self.input.first() == Some(&0x16) {
            return Err(ApiError::new(400, "This port speaks plain HTTP, not TLS.").into());
        }
        let mut searched = 0;
        let length = loop {
            let allowed = &self.input[..self.input.len().min(MAX_HEAD_BYTES)];
            if let Some(length) = head_length(allowed, searched) {
                break length;
            }
            searched = allowed.len();
            if searched == MAX_HEAD_BYTES {
                let message = format!("The request's headers exceed {MAX_HEAD_BYTES} bytes.");
                return Err(ApiError::new(431, message).into());
            }
            self.read_more(deadline).await?;
        };
        let head = Head(parse(self.input.split_to(length)).await?);
        self.terms = Terms {
            keep_alive: head.0.will_keepalive(),
            chunked: head.version == Version::HTTP_11,
            head_only: head.method == Method::HEAD,
            unread: head.body_length() != Some(0),
        };
        Ok(head)
    }

    pub async fn read_body<'a>(
        &mut self,
        head: &Head,
        budget: &'a Budget,
        config: &Config,
    ) -> Result<Body<'a>, Unread> {
        let length = head.body_length();
        let mut upload = Upload {
            announced: length.unwrap_or(0),
            reservation: budget.share(config.limits.max_buffered_bytes),
            most: config.limits.max_body_bytes,
            timeouts: &config.timeouts,
            started: Instant::now(),
        };
        upload.check_announced()?;
        if self.terms.unread && self.terms.chunked && is_expect_continue_req(head) {
            self.output.extend_from_slice(b"HTTP/1.1 100 Continue\r\n\r\n");
            self.flush(config.timeouts.client_write).await?;
        }
        let bytes = match length {
            Some(length) if length <= self.input.len() => self.input.split_to(length).freeze(),
            Some(length) => self.read_sized(length, &mut upload).await?,
            None => Box::pin(self.read_chunked(head, &mut upload)).await?,
        };
        upload.make_room(bytes.len())?;
        self.terms.unread = false;
        Ok(Body { bytes, _reservation: upload.reservation })
    }

    async fn read_more(&mut self, deadline: Instant) -> Result<(), Unread> {
        self.input.reserve(READ_SIZE);
        received(self.alarm.limit(deadline, pin!(self.stream.read_buf(&mut self.input))).await)
    }

    async fn read_sized(
        &mut self,
        length: usize,
        upload: &mut Upload<'_, '_>,
    ) -> Result<Bytes, Unread> {
        // The spare byte makes the last read short, which saves a call to learn that it was last.
        let mut body = Vec::with_capacity(FIRST_BUFFER.min(length + 1));
        body.put(&mut self.input);
        while body.len() < length {
            upload.make_room(body.len())?;
            if body.len() == body.capacity() {
                body.reserve_exact((BUFFER_GROWTH * body.len()).min(length + 1) - body.len());
            }
            let deadline = upload.deadline(body.len());
            received(self.alarm.limit(deadline, pin!(self.stream.read_buf(&mut body))).await)?;
        }
        self.input = BytesMut::from(&body[length..]);
        body.truncate(length);
        Ok(body.into())
    }

    async fn read_chunked(
        &mut self,
        head: &Head,
        upload: &mut Upload<'_, '_>,
    ) -> Result<Bytes, Unread> {
        let mut so_far = BytesMut::from(&head.0.get_headers_raw_bytes()[..]);
        so_far.put(&mut self.input);
        let mut session = HttpSession::new(std::mem::replace(&mut self.stream, no_stream()));
        session.set_pipelining_enabled(true);
        session.set_pipelined_prefix(so_far);
        session.set_read_timeout(None);
        let decoding = async {
            let malformed = |_| ApiError::new(400, "The chunked body is malformed.");
            session.read_request().await.map_err(malformed)?;
            let mut body = Vec::new();
            loop {
                let reading = pin!(session.read_body_bytes());
                let read = self.alarm.limit(upload.deadline(body.len()), reading).await;
                let Some(piece) = read.ok_or_else(too_slow)?.map_err(malformed)? else {
                    return Ok(Bytes::from(body.into_boxed_slice()));
                };
                upload.make_room(body.len() + piece.len())?;
                body.extend_from_slice(&piece);
            }
        };
        let body = decoding.await;
        if body.is_ok() && session.will_keepalive() {
            let (stream, ahead) = session.reuse().await.ok().flatten().ok_or(Gone)?.into_parts();
            self.stream = stream;
            self.input.extend_from_slice(&ahead.unwrap_or_default());
        } else {
            self.stream = session.into_inner();
        }
        body
    }
}

/// The limits on one body while it arrives. Only bytes that have come count against the budget, or
/// a client could use it up with announcements.
struct Upload<'a, 'c> {
    announced: usize,
    reservation: Reservation<'a>,
    most: usize,
    timeouts: &'c Timeouts,
    started: Instant,
}

impl Upload<'_, '_> {
    /// Spares the client an upload that could not be taken as things stand.
    fn check_announced(&self) -> Result<(), ApiError> {
        self.check_size(self.announced)?;
        self.reservation.could_grow_to(self.announced).then_some(()).ok_or_else(buffer_full)
    }

    fn make_room(&mut self, bytes: usize) -> Result<(), ApiError> {
        self.check_size(bytes)?;
        self.reservation.grow_to(bytes, self.announced).then_some(()).ok_or_else(buffer_full)
    }

    fn check_size(&self, bytes: usize) -> Result<(), ApiError> {
        if bytes > self.most {
            let message = format!("The request body exceeds the limit of {} bytes.", self.most);
            return Err(ApiError::new(413, message).with_code("request_too_large"));
        }
        Ok(())
    }

    fn deadline(&self, received: usize) -> Instant {
        let earned = self.started + Duration::from_secs_f64(received as f64 / SLOWEST_UPLOAD);
        earned.min(Instant::now()) + self.timeouts.client_body
    }
}

fn received(read: Option<std::io::Result<usize>>) -> Result<(), Unread> {
    match read.ok_or_else(too_slow)? {
        Ok(1..) => Ok(()),
        _ => Err(Unread::Gone),
    }
}

fn buffer_full() -> ApiError {
    ApiError::new(429, "The proxy holds too many request bodies to take this one now.")
        .with_code("buffer_full")
}

fn too_slow() -> ApiError {
    ApiError::new(408, "The request arrived too slowly.")
}

/// The offset after the first empty line that ends at or after `from`.
fn head_length(bytes: &[u8], from: usize) -> Option<usize> {
    let mut line_ends = memchr_iter(b'\n', &bytes[from..]).map(|at| from + at);
    line_ends.find(|&at| matches!(bytes[..at], [.., b'\n'] | [.., b'\n', b'\r'])).map(|at| at + 1)
}

async fn parse(head: BytesMut) -> Result<Box<HttpSession>, ApiError> {
    let mut session = Box::new(HttpSession::new(no_stream()));
    session.set_pipelined_prefix(head);
    match session.read_request().await {
        Ok(Some(_)) => Ok(session),
        // pingora's error quotes the headers, which may hold a key.
        _ => Err(ApiError::new(400, "The request is not valid HTTP/1.1.")),
    }
}

fn no_stream() -> Stream {
    Box::new(Cursor::new(Vec::new()))
}
