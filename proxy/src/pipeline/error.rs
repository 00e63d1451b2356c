//! The ways in which a request, or one attempt at it, stops short.

use plimsoll_protocol::ApiError;
use plimsoll_routing::{Failure, Fault};

use super::relay::Handover;
use crate::dialect::ContinuationError;
use crate::transport::{ClientGone, ReadError, UpstreamError, UpstreamErrorKind};

/// Why a request ended without a response from an upstream, or with its client gone.
pub enum RequestError {
    ClientGone,
    /// The proxy answers with this error. Nothing else has been sent.
    Refused(ApiError),
}

impl From<ClientGone> for RequestError {
    fn from(ClientGone: ClientGone) -> Self {
        Self::ClientGone
    }
}

impl From<ApiError> for RequestError {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

impl From<ReadError> for RequestError {
    fn from(error: ReadError) -> Self {
        let with_status = |status| ApiError::new(status, error.to_string());
        Self::Refused(match error {
            ReadError::ClientGone => return Self::ClientGone,
            ReadError::TooSlow => with_status(408),
            ReadError::HeadTooLarge => with_status(431),
            ReadError::BodyTooLarge { .. } => with_status(413).with_code("request_too_large"),
            ReadError::MemoryFull => with_status(429).with_code("buffer_full"),
            ReadError::UnexpectedTls | ReadError::MalformedHead | ReadError::MalformedBody => {
                with_status(400)
            }
        })
    }
}

/// Why an attempt did not relay a response to its end.
pub enum AttemptError {
    ClientGone,
    Failed(Failure),
    /// This upstream does not hold the stored response that the request names, and another may.
    NotHeld,
    /// Another upstream has taken the request over, on purpose.
    Moved(Box<Handover>),
}

impl From<ClientGone> for AttemptError {
    fn from(ClientGone: ClientGone) -> Self {
        Self::ClientGone
    }
}

impl From<Failure> for AttemptError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<ContinuationError> for AttemptError {
    fn from(error: ContinuationError) -> Self {
        Self::Failed(error.into())
    }
}

impl From<ContinuationError> for Failure {
    fn from(error: ContinuationError) -> Self {
        match error {
            ContinuationError::Unfit(reason) => Self::new(Fault::Unfit, reason),
            ContinuationError::Failed(failure) => failure,
        }
    }
}

impl From<UpstreamError> for AttemptError {
    fn from(error: UpstreamError) -> Self {
        Self::Failed(error.into())
    }
}

impl From<UpstreamError> for Failure {
    fn from(error: UpstreamError) -> Self {
        let fault = match error.kind() {
            // `Busy` moves the request without counting against the upstream's health.
            UpstreamErrorKind::OutOfFiles => Fault::Busy,
            UpstreamErrorKind::ConnectTimedOut | UpstreamErrorKind::ConnectFailed => Fault::Connect,
            UpstreamErrorKind::Broken => Fault::Disconnected,
            UpstreamErrorKind::NotHttp => Fault::Error,
        };
        Self::new(fault, error.to_string())
    }
}
