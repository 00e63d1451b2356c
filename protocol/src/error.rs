//! Errors, which are written in OpenAI's shape or in Anthropic's.

use std::fmt;

use bytes::Bytes;
use serde_json::json;

use crate::sse;

/// How an API writes its errors.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ErrorShape {
    #[default]
    OpenAi,
    Anthropic,
}

impl ErrorShape {
    /// The shape that a client of `path` expects, whether or not there is a route there.
    #[inline]
    pub fn of_path(path: &str) -> Self {
        match path.strip_prefix("/v1/messages").map(str::as_bytes) {
            Some([] | [b'/', ..]) => Self::Anthropic,
            _ => Self::OpenAi,
        }
    }
}

/// A refusal or failure, as the client will see it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ApiError {
    pub status: u16,
    pub message: String,
    /// The request field at fault.
    pub param: Option<String>,
    /// A stable name for programs to match on.
    pub code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    /// A 400 that blames one field of the request.
    pub fn invalid(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(400, message).with_param(param)
    }

    pub fn with_param(mut self, param: impl Into<String>) -> Self {
        self.param = Some(param.into());
        self
    }

    pub fn with_code(mut self, code: &'static str) -> Self {
        self.code = Some(code);
        self
    }

    /// The error's `type`, in OpenAI's terms.
    pub fn kind(&self) -> &'static str {
        match self.status {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            429 => "rate_limit_error",
            400..=499 => "invalid_request_error",
            _ => "server_error",
        }
    }

    fn anthropic_kind(&self) -> &'static str {
        match self.status {
            413 => "request_too_large",
            400..=499 => self.kind(),
            503 => "overloaded_error",
            504 => "timeout_error",
            _ => "api_error",
        }
    }

    /// The JSON body of an error response.
    pub fn body_in(&self, shape: ErrorShape) -> Bytes {
        let Self { message, param, code, .. } = self;
        let mut error =
            json!({"message": message, "type": self.kind(), "param": param, "code": code});
        if shape == ErrorShape::OpenAi {
            return json!({"error": error}).to_string().into();
        }
        // Anthropic's clients look for a code in `details`, and the proxy looks in `code`.
        error["type"] = self.anthropic_kind().into();
        if code.is_some() {
            error["details"] = json!({"error_code": code});
        }
        json!({"type": "error", "error": error}).to_string().into()
    }

    /// The error as an event, for a stream whose 200 has been sent. The API's clients raise it.
    pub fn event_in(&self, shape: ErrorShape) -> Bytes {
        let event = sse::encode(&self.body_in(shape));
        match shape {
            ErrorShape::OpenAi => event,
            // Anthropic's clients ignore an event that has no name.
            ErrorShape::Anthropic => [b"event: error\n", &event[..]].concat().into(),
        }
    }

    /// The body in OpenAI's shape.
    pub fn body(&self) -> Bytes {
        self.body_in(ErrorShape::OpenAi)
    }

    /// The event in OpenAI's shape.
    pub fn event(&self) -> Bytes {
        self.event_in(ErrorShape::OpenAi)
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_a_client_stays_inside_one_event() {
        let event = ApiError::invalid("model", "no \"a\n\nb\"").with_code("bad").event();
        let expected = r#"data: {"error":{"message":"no \"a\n\nb\"","type":"invalid_request_error","param":"model","code":"bad"}}"#;
        assert_eq!(event, format!("{expected}\n\n"));
    }

    #[test]
    fn the_messages_api_has_its_own_shape_and_types() {
        assert_eq!(ErrorShape::of_path("/v1/messagesx"), ErrorShape::OpenAi);
        let shape = ErrorShape::of_path("/v1/messages/count_tokens");
        let event = ApiError::new(503, "Down").with_code("engine_failed").event_in(shape);
        let expected = r#"{"type":"error","error":{"message":"Down","type":"overloaded_error","param":null,"code":"engine_failed","details":{"error_code":"engine_failed"}}}"#;
        assert_eq!(event, format!("event: error\ndata: {expected}\n\n"));
    }
}
