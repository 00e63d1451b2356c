//! GET requests to one upstream. They use the data path's connector and peer, so that a probe
//! passes only where a request's connection and TLS would.

use std::{error::Error, sync::Arc, time::Duration};

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST};
use parking_lot::Mutex;
use pingora::{
    ErrorType,
    http::RequestHeader,
    protocols::{Stream, http::v1::client::HttpSession},
};
use plimsoll_protocol::{header, sse};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::fleet::{context::FleetContext, upstream::Upstream};

/// SGLang's `/health` generates a token and takes over a second.
pub const TIMEOUT: Duration = Duration::from_secs(3);
/// Room for the metrics of a large data-parallel engine.
const MAX_BODY_BYTES: usize = 8 << 20;
const MAX_QUOTED_CHARS: usize = 160;

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("{0}")]
    Unreachable(String),
    /// It is there, and gave no usable answer.
    #[error("{0}")]
    Stalled(String),
}

pub struct ProbeResponse {
    pub status: u16,
    pub body: Vec<u8>,
}

impl ProbeResponse {
    /// Whether asking again is pointless: the route is absent, turned off or closed to us.
    pub fn lacks_route(&self) -> bool {
        matches!(self.status, 300..=405 | 410 | 501)
    }

    /// The status and the upstream's own explanation, fit for one line of a terminal.
    pub fn describe(&self, path: &str) -> String {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let message = match self.status {
            // An upstream may quote the key that it refused.
            401 | 403 => Some("check this upstream's `api_key`"),
            _ => body["error"]["message"].as_str(),
        };
        let printable = message.unwrap_or("").chars().filter(|c| !c.is_control());
        let message: String = printable.take(MAX_QUOTED_CHARS).collect();
        let separator = if message.is_empty() { "" } else { ": " };
        format!("{path} answers {}{separator}{message}", self.status)
    }
}

/// A response whose head has arrived.
pub struct OpenResponse<'a> {
    client: &'a ProbeClient,
    session: HttpSession,
    path: &'static str,
    deadline: Instant,
}

pub struct ProbeClient {
    context: Arc<FleetContext>,
    upstream: Arc<Upstream>,
    /// One is enough, and llama.cpp spends a thread on each open connection.
    idle: Mutex<Option<Stream>>,
}

impl ProbeClient {
    pub fn new(context: Arc<FleetContext>, upstream: Arc<Upstream>) -> Self {
        Self { context, upstream, idle: Mutex::default() }
    }

    pub async fn get(&self, path: &'static str) -> Result<ProbeResponse, ProbeError> {
        self.open(path, "*/*").await?.finish().await
    }

    pub async fn open(
        &self,
        path: &'static str,
        accept: &'static str,
    ) -> Result<OpenResponse<'_>, ProbeError> {
        let idle = self.idle.lock().take();
        if let Some(stream) = idle {
            match self.send(stream, path, accept).await {
                // The upstream may have closed the connection while it lay idle.
                Err(ProbeError::Unreachable(_)) => {}
                responded => return responded,
            }
        }
        let limit = self.context.config.load().timeouts.connect;
        let connecting = self.context.connector.new_stream(&self.upstream.peer);
        let stream = tokio::time::timeout(limit, Box::pin(connecting))
            .await
            .map_err(|_| ProbeError::Unreachable(format!("no connection within {limit:?}")))?;
        self.send(stream?, path, accept).await
    }

    async fn send(
        &self,
        stream: Stream,
        path: &'static str,
        accept: &'static str,
    ) -> Result<OpenResponse<'_>, ProbeError> {
        let target = format!("{}{path}", self.upstream.base_path);
        let mut request = RequestHeader::build_no_case("GET", target.as_bytes(), Some(4))?;
        request.insert_header(HOST, &self.upstream.host)?;
        request.insert_header(ACCEPT, http::HeaderValue::from_static(accept))?;
        request.insert_header(header::PROXY, &self.context.proxy_id)?;
        if let Some(authorization) = &self.upstream.authorization {
            request.insert_header(AUTHORIZATION, authorization)?;
        }
        let mut session = HttpSession::new(stream);
        let deadline = Instant::now() + TIMEOUT;
        let exchange = async {
            session.write_request_header(Box::new(request)).await?;
            session.read_response().await
        };
        timeout_at(deadline, exchange).await.map_err(|_| timed_out(path))??;
        Ok(OpenResponse { client: self, session, path, deadline })
    }
}

impl OpenResponse<'_> {
    pub fn is_event_stream(&self) -> bool {
        let kind = self.session.get_header_bytes(CONTENT_TYPE);
        self.status() == 200 && kind.starts_with(sse::CONTENT_TYPE.as_bytes())
    }

    /// The next piece of a body that has no deadline of its own.
    pub async fn next_piece(&mut self) -> Result<Option<Bytes>, ProbeError> {
        let piece = tokio::time::timeout(TIMEOUT, self.session.read_body_bytes()).await;
        Ok(piece.map_err(|_| timed_out(self.path))??)
    }

    pub async fn finish(mut self) -> Result<ProbeResponse, ProbeError> {
        let (status, path, mut body) = (self.status(), self.path, Vec::new());
        let reading = async {
            while let Some(piece) = self.session.read_body_ref().await? {
                if body.len() + piece.len() > MAX_BODY_BYTES {
                    return Err(ProbeError::Stalled(format!("{path} answers over 8 MiB")));
                }
                body.extend_from_slice(piece);
            }
            Ok(())
        };
        timeout_at(self.deadline, reading).await.map_err(|_| timed_out(path))??;
        self.session.respect_keepalive();
        if let Some(stream) = self.session.reuse().await {
            *self.client.idle.lock() = Some(stream);
        }
        Ok(ProbeResponse { status, body })
    }

    fn status(&self) -> u16 {
        self.session.get_status().map_or(0, u16::from)
    }
}

fn timed_out(path: &str) -> ProbeError {
    ProbeError::Stalled(format!("{path} gives no answer within {TIMEOUT:?}"))
}

/// pingora's own text repeats the whole peer, and may quote what the upstream sent.
impl From<Box<pingora::Error>> for ProbeError {
    fn from(error: Box<pingora::Error>) -> Self {
        Self::Unreachable(match error.root_etype() {
            ErrorType::ConnectRefused => "connection refused".into(),
            ErrorType::ConnectionClosed => "the connection closed without an answer".into(),
            ErrorType::InvalidHTTPHeader => "the answer is not HTTP; does it need https://?".into(),
            ErrorType::TLSHandshakeFailure | ErrorType::InvalidCert => {
                tls_error(&error.to_string())
            }
            other => {
                let root: &dyn Error = error.root_cause();
                let mut causes = std::iter::successors(Some(root), |&cause| cause.source());
                let system = causes.find_map(|cause| cause.downcast_ref::<std::io::Error>());
                system.map_or(other.as_str().to_owned(), |cause| cause.to_string())
            }
        })
    }
}

/// pingora passes on rustls's reason only as text, between its own words.
fn tls_error(text: &str) -> String {
    let reason = text.rsplit(" context: ").next().unwrap_or(text);
    let reason = reason.split(", SNI: ").next().unwrap_or(reason);
    let reason = reason.split(" cause: ").last().unwrap_or(reason);
    let advice = [
        ("UnknownIssuer", "; set `ca_file` to the certificate that signed it"),
        ("CaUsedAsEndEntity", "; make it again with basicConstraints=CA:FALSE"),
        ("InvalidContentType", "; does it need http://?"),
    ];
    let advice = advice.iter().find(|(sign, _)| reason.contains(sign));
    format!("TLS failed: {reason}{}", advice.map_or("", |(_, advice)| advice))
}
