//! Sends one request to one replica and reads the head of its answer.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Buf;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use nix::errno::Errno;
use pingora::protocols::http::v1::client::HttpSession;
use pingora::protocols::http::v1::common::header_value_content_length;
use pingora::protocols::{Stream, TcpKeepalive};
use pingora::{Error, ErrorType};
use plimsoll_protocol::sse;
use plimsoll_routing::{Failure, Fault};
use tokio::io::AsyncWriteExt;

use super::Gateway;
use super::headers::put_inbound;
use crate::fleet::Upstream;

/// A host that loses power sends no reset, and a long answer is silent until it is whole.
const KEEPALIVE: TcpKeepalive = TcpKeepalive {
    idle: Duration::from_secs(15),
    interval: Duration::from_secs(5),
    count: 3,
    #[cfg(target_os = "linux")]
    user_timeout: Duration::ZERO,
};

/// The longest that a request and the closing of its idle connection can take to cross.
const CROSSING: Duration = Duration::from_secs(2);

/// Up to this size, copying a body behind its head costs less than a vectored write.
const MOST_JOINED: usize = 4096;

/// What an answer's head says that its body is.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Json,
    Events,
    Html,
    /// Compressed, so that the proxy cannot read it.
    Encoded,
    Other,
}

/// A replica's answer, with its head read.
pub struct Answer(Box<HttpSession>);

impl Answer {
    pub fn status(&self) -> u16 {
        self.0.get_status().map_or(0, u16::from)
    }

    pub fn length(&self) -> Option<usize> {
        header_value_content_length(self.0.get_header(CONTENT_LENGTH))
    }

    pub fn format(&self) -> Format {
        if self.0.get_header(CONTENT_ENCODING).is_some() {
            return Format::Encoded;
        }
        let given = self.0.get_header_bytes(CONTENT_TYPE);
        let given = given.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
        let known = [
            ("application/json", Format::Json),
            (sse::CONTENT_TYPE, Format::Events),
            ("text/html", Format::Html),
        ];
        let found = known.into_iter().find(|(name, _)| given.eq_ignore_ascii_case(name.as_bytes()));
        found.map_or(Format::Other, |(_, format)| format)
    }

    pub fn is_event_stream(&self) -> bool {
        self.status() == 200 && self.format() == Format::Events
    }

    /// The headers that go on to the client.
    pub fn header_lines(&self) -> Vec<u8> {
        let mut lines = Vec::with_capacity(512);
        self.0.resp_header().inspect(|head| put_inbound(&mut lines, &head.headers));
        lines
    }

    /// Has Linux acknowledge every other small packet, not each one, until the replica next pauses
    /// for 40 ms. A replica that uses Nagle's algorithm would hold a token for that long.
    pub fn delay_acknowledgements(&self) {
        #[cfg(target_os = "linux")]
        {
            // SAFETY: pingora's id is the socket's descriptor, which the session keeps open.
            let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(self.0.stream().id()) };
            socket2::SockRef::from(&socket).set_tcp_quickack(false).ok();
        }
    }

    /// Whether the body has ended, well or badly.
    pub fn is_done(&mut self) -> bool {
        self.0.is_body_done()
    }

    /// The next piece of the body, perhaps empty.
    pub async fn read(&mut self) -> Result<&[u8], Failure> {
        self.0.read_body_ref().await.map(Option::unwrap_or_default).map_err(|error| broken(&error))
    }
}

impl Gateway {
    pub(super) async fn exchange(
        &self,
        upstream: &Arc<Upstream>,
        head: &[u8],
        body: &[u8],
    ) -> Result<Answer, Failure> {
        let mut lost = None;
        if let Some(stream) = self.pool.take(upstream) {
            let sent = Instant::now();
            match send(stream, head, body).await {
                Ok(answer) => return Ok(answer),
                // The replica may have closed it as idle just as the request set out.
                Err(error) if is_hang_up(&error) && sent.elapsed() < CROSSING => {
                    lost = Some(broken(&error))
                }
                Err(error) => return Err(broken(&error)),
            }
        }
        let connecting = Box::pin(self.connect(upstream));
        let stream = connecting.await.map_err(|refused| lost.unwrap_or(refused))?;
        send(stream, head, body).await.map_err(|error| broken(&error))
    }

    /// Keeps the connection of an answer that has been read to its end.
    pub(super) async fn release(&self, upstream: &Arc<Upstream>, Answer(mut answer): Answer) {
        answer.respect_keepalive();
        if answer.will_keepalive()
            && let Some(stream) = answer.reuse().await
        {
            self.pool.put(upstream, stream);
        }
    }

    async fn connect(&self, upstream: &Upstream) -> Result<Stream, Failure> {
        let mut peer = upstream.peer.clone();
        peer.options.total_connection_timeout = Some(self.fleet.config().timeouts.connect);
        peer.options.tcp_keepalive = Some(KEEPALIVE);
        self.fleet.connector().new_stream(&peer).await.map_err(|error| {
            let errno =
                io_cause(&error).and_then(|cause| cause.raw_os_error()).map(Errno::from_raw);
            // The proxy's own shortage says nothing of the replica's health.
            let fault = match errno {
                Some(Errno::EMFILE | Errno::ENFILE) => Fault::Busy,
                _ => Fault::Connect,
            };
            Failure::new(fault, format!("could not connect ({})", cause(&error)))
        })
    }
}

async fn send(mut stream: Stream, head: &[u8], body: &[u8]) -> pingora::Result<Answer> {
    // A replica may answer and close before it has read the body, so even a failed write is
    // followed by a read.
    let written = if body.len() <= MOST_JOINED {
        stream.write_all(&[head, body].concat()).await
    } else {
        stream.write_all_buf(&mut head.chain(body)).await
    };
    if written.is_ok() {
        let _ = stream.flush().await;
    }
    let mut answer = Box::new(HttpSession::new(stream));
    loop {
        answer.read_response().await?;
        if answer.get_status().is_some_and(|status| !status.is_informational()) {
            return Ok(Answer(answer));
        }
    }
}

fn broken(error: &Error) -> Failure {
    match error.etype() {
        ErrorType::ConnectionClosed | ErrorType::ReadError => {
            Failure::new(Fault::Died, format!("the connection broke ({})", cause(error)))
        }
        _ => Failure::new(Fault::Error, format!("the answer was not HTTP ({})", cause(error))),
    }
}

fn is_hang_up(error: &Error) -> bool {
    let kind = io_cause(error).map(std::io::Error::kind);
    *error.etype() == ErrorType::ConnectionClosed
        || matches!(kind, Some(ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof))
}

/// Clients may read this, so it leaves out pingora's context: addresses and quoted bytes.
fn cause(error: &Error) -> String {
    match (io_cause(error), error.etype()) {
        (Some(io), _) => io.kind().to_string(),
        (None, ErrorType::ConnectionClosed) => "closed by the replica".to_owned(),
        (None, ErrorType::ConnectTimedout) => "timed out".to_owned(),
        (None, other) => other.as_str().to_owned(),
    }
}

fn io_cause(error: &Error) -> Option<&std::io::Error> {
    error.root_cause().downcast_ref()
}
