//! An engine's own account of a failure, which its status code often contradicts.
//!
//! An HTTP server outlives its crashed engine by a moment, and answers with an ordinary error. And
//! every error in a stream comes under status 200.

use plimsoll_protocol::json;

/// What an error blames. Where an error fits several causes, the greatest holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ErrorCause {
    Unknown,
    /// The request is at fault, and would fail anywhere.
    Request,
    Busy,
    EngineStopped,
}

impl ErrorCause {
    pub(super) fn of_status(status: Option<u16>) -> Self {
        match status {
            Some(429 | 503) => Self::Busy,
            Some(400..=499) => Self::Request,
            _ => Self::Unknown,
        }
    }

    /// This cause if `condition` holds, and otherwise `Unknown`.
    pub(super) fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::Unknown }
    }
}

/// The parts of an `error`, which is an object or a bare message.
pub(super) struct ErrorFields<'a> {
    pub message: String,
    /// The JSON text of `code`.
    pub code: &'a [u8],
    /// `code`, where it is an HTTP status.
    pub status: Option<u16>,
    /// The JSON text of `type`.
    kind: &'a [u8],
}

impl<'a> ErrorFields<'a> {
    pub fn read(error: &'a [u8]) -> Self {
        let field = |key| json::member(error, key);
        Self {
            message: json::parse(field("message").unwrap_or(error)).unwrap_or_default(),
            code: field("code").unwrap_or_default(),
            status: field("code").and_then(json::parse),
            kind: field("type").unwrap_or_default(),
        }
    }

    /// The cause by the status and the error types that all engines share.
    pub fn common_cause(&self) -> ErrorCause {
        let by_kind = match self.kind {
            b"\"overloaded_error\"" | b"\"rate_limit_error\"" => ErrorCause::Busy,
            b"\"invalid_request_error\"" => ErrorCause::Request,
            _ => ErrorCause::Unknown,
        };
        by_kind.max(ErrorCause::of_status(self.status))
    }
}
