//! Errors in OpenAI's shape.

use std::fmt;

use bytes::Bytes;
use serde_json::json;

use crate::sse;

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

    /// The `type` field of the body.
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

    /// The JSON body of an error response.
    pub fn body(&self) -> Bytes {
        let error = json!({
            "message": self.message,
            "type": self.kind(),
            "param": self.param,
            "code": self.code,
        });
        json!({ "error": error }).to_string().into()
    }

    /// The error as an event, for a stream whose 200 has been sent. OpenAI's clients raise it.
    pub fn event(&self) -> Bytes {
        sse::encode(&self.body())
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
}
