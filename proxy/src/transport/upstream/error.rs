//! Why a request to an upstream failed, in words for the client and in words for the operator.
//!
//! Neither uses pingora's own text, which repeats the upstream's address and may quote its bytes.

use std::error::Error;
use std::{fmt, io};

use nix::errno::Errno;
use pingora::ErrorType;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UpstreamErrorKind {
    /// The proxy has no file descriptor for a connection, which says nothing about the upstream.
    OutOfFiles,
    ConnectTimedOut,
    ConnectFailed,
    /// The connection broke after the request was sent.
    Broken,
    NotHttp,
}

/// Its `Display` is fit for a client.
#[derive(Debug)]
pub struct UpstreamError {
    kind: UpstreamErrorKind,
    source: Box<pingora::Error>,
}

impl UpstreamError {
    pub(super) fn connecting(source: Box<pingora::Error>) -> Self {
        let errno = io_cause(&source).and_then(io::Error::raw_os_error).map(Errno::from_raw);
        let kind = match (errno, source.etype()) {
            (Some(Errno::EMFILE | Errno::ENFILE), _) => UpstreamErrorKind::OutOfFiles,
            (_, ErrorType::ConnectTimedout) => UpstreamErrorKind::ConnectTimedOut,
            _ => UpstreamErrorKind::ConnectFailed,
        };
        Self { kind, source }
    }

    pub(super) fn reading(source: Box<pingora::Error>) -> Self {
        let kind = match source.etype() {
            ErrorType::ConnectionClosed | ErrorType::ReadError => UpstreamErrorKind::Broken,
            _ => UpstreamErrorKind::NotHttp,
        };
        Self { kind, source }
    }

    pub fn kind(&self) -> UpstreamErrorKind {
        self.kind
    }

    /// Whether the upstream closed or reset the connection.
    pub(super) fn is_hang_up(&self) -> bool {
        let kind = io_cause(&self.source).map(io::Error::kind);
        *self.source.etype() == ErrorType::ConnectionClosed
            || matches!(kind, Some(io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof))
    }

    /// The cause for an operator, with the likely fix where there is one.
    pub fn diagnosis(&self) -> String {
        match self.source.root_etype() {
            ErrorType::ConnectRefused => "connection refused".into(),
            ErrorType::ConnectionClosed => "the connection closed without an answer".into(),
            ErrorType::InvalidHTTPHeader => "the answer is not HTTP; does it need https://?".into(),
            ErrorType::TLSHandshakeFailure | ErrorType::InvalidCert => {
                tls_diagnosis(&self.source.to_string())
            }
            other => {
                let root: &dyn Error = self.source.root_cause();
                let mut causes = std::iter::successors(Some(root), |&cause| cause.source());
                let system = causes.find_map(|cause| cause.downcast_ref::<io::Error>());
                system.map_or(other.as_str().to_owned(), |cause| cause.to_string())
            }
        }
    }
}

impl fmt::Display for UpstreamError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            UpstreamErrorKind::Broken => "the connection broke",
            UpstreamErrorKind::NotHttp => "the answer was not HTTP",
            _ => "could not connect",
        };
        match (io_cause(&self.source), self.source.etype()) {
            (Some(io), _) => write!(f, "{what} ({})", io.kind()),
            (None, ErrorType::ConnectionClosed) => write!(f, "{what} (closed by the replica)"),
            (None, ErrorType::ConnectTimedout) => write!(f, "{what} (timed out)"),
            (None, other) => write!(f, "{what} ({})", other.as_str()),
        }
    }
}

impl Error for UpstreamError {}

fn io_cause(error: &pingora::Error) -> Option<&io::Error> {
    error.root_cause().downcast_ref()
}

/// pingora passes on rustls's reason only as text, between its own words.
fn tls_diagnosis(text: &str) -> String {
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
