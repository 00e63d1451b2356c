//! Reads an engine's own account of a failure, which its status code often contradicts.
//!
//! An HTTP server outlives its crashed engine by a moment, and answers with an error. A stream's
//! errors all come under a 200. And vLLM by default answers SIGTERM by ending each request in a 200
//! that says, in each API's way, that it was aborted.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use plimsoll_routing::{Failure, Fault};

use super::json;

/// How messages begin: vLLM's in two wordings.
const STOPPED: [&str; 2] =
    ["EngineCore encountered", "The server had an error while processing your request."];
/// TGI's.
const INVALID: &str = "Input validation error";
const OVERLOADED: &str = "Model is overloaded";
/// Within llama.cpp's 500 for an input that exceeds its batch size.
const TOO_LARGE: &str = "is too large to process";
/// vLLM's Messages API fails to parse its own chat error, and quotes the two ends of it.
const WRAPPED: &str = "validation errors for ChatCompletionStreamResponse";
const WRAPPED_STOPPED: &str = "{'message': 'En";
const WRAPPED_CODE: &str = "'code': ";

// Nearly every answer lacks it, and is not parsed.
static ABORT: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"\"abort\""));

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cause {
    Request,
    Busy,
    /// The engine has stopped.
    Stopped,
    Unknown,
}

/// `error` is the value of an answer's or an event's `error`.
pub fn cause(error: &[u8]) -> Cause {
    let field = |key| json::member(error, key);
    let message: String = json::parse(field("message").unwrap_or(error)).unwrap_or_default();
    let wrapped = message.split_once(WRAPPED).map_or("", |(_, quoted)| quoted);
    let wrapped_code = || wrapped.split_once(WRAPPED_CODE)?.1.get(..3)?.parse().ok();
    let code = field("code").and_then(json::parse::<u16>).or_else(wrapped_code);
    let kind = field("type").unwrap_or_default();
    if STOPPED.iter().any(|words| message.starts_with(words))
        || field("code") == Some(b"\"engine_failed\"")
        || (wrapped.contains(WRAPPED_STOPPED) && code == Some(500))
    {
        Cause::Stopped
    } else if matches!(code, Some(429 | 503))
        || matches!(kind, b"\"overloaded_error\"" | b"\"rate_limit_error\"")
        || message == OVERLOADED
    {
        Cause::Busy
    } else if matches!(code, Some(400..=499))
        || kind == b"\"invalid_request_error\""
        || message.starts_with(INVALID)
        || message.contains(TOO_LARGE)
    {
        Cause::Request
    } else {
        Cause::Unknown
    }
}

pub fn stopped() -> Failure {
    Failure::new(Fault::Died, "its engine stopped")
}

/// Whether the engine gave up on a chat or a completion, whole or one event of it.
pub fn is_aborted(answer: &[u8]) -> bool {
    let aborted = |choice| json::member(choice, "finish_reason") == Some(ABORT.needle());
    ABORT.find(answer).is_some()
        && json::member(answer, "choices").into_iter().flat_map(json::elements).any(aborted)
}

/// Whether the engine gave up on an object of the Responses API.
pub fn is_cancelled(response: &[u8]) -> bool {
    json::member(response, "status") == Some(b"\"cancelled\"")
}

/// Whether a message of the Messages API, or its `delta`, says why it ended. vLLM's abort does not.
pub fn has_stop_reason(message: &[u8]) -> bool {
    json::member(message, "stop_reason").is_some_and(json::is_set)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_that_writes_the_same_words_has_not_aborted() {
        for text in ["abort", r#"\"finish_reason\":\"abort\""#] {
            let data = format!(r#"{{"choices":[{{"text":"{text}","finish_reason":"stop"}}]}}"#);
            assert!(!is_aborted(data.as_bytes()), "{text}");
        }
    }

    #[test]
    fn an_error_that_quotes_the_client_is_the_requests() {
        let error = br#"{"message":"Invalid type: EngineCore encountered","code":400}"#;
        assert_eq!(cause(error), Cause::Request);
    }
}
