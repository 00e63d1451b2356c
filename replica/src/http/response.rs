//! Responses, and the body that carries a request's load guard to its last byte.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use hyper::body::{Frame, SizeHint};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use hyper::{Response, StatusCode};
use plimsoll_protocol::{ApiError, ErrorShape, header, sse};

use crate::dialect::{Payload, SseStream};
use crate::load::LoadGuard;

const JSON: &str = "application/json";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub enum ResponseBody {
    Whole(Option<Bytes>),
    Events { events: SseStream, _guard: Option<LoadGuard> },
}

/// Ties the load guard to a whole response's bytes. hyper drops the body as soon as it has queued
/// them, but keeps the bytes until they are sent.
struct GuardedBytes {
    bytes: Bytes,
    _guard: LoadGuard,
}

impl AsRef<[u8]> for GuardedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// The response to whatever `work` ends in: a payload, an error or a panic.
pub async fn to_response(
    work: impl Future<Output = Result<Payload, ApiError>>,
    error_shape: ErrorShape,
    guard: Option<LoadGuard>,
) -> Response<ResponseBody> {
    let outcome = AssertUnwindSafe(work).catch_unwind().await;
    let panicked = |_| Err(ApiError::new(500, "The replica failed while handling this request."));
    let (status, content_type, bytes) = match outcome.unwrap_or_else(panicked) {
        Ok(Payload::Json(bytes)) => (200, JSON, bytes),
        Ok(Payload::Metrics(text)) => (200, PROMETHEUS, text.into()),
        Err(error) => (error.status, JSON, error.body_in(error_shape)),
        Ok(Payload::Events(events, usage)) => {
            let mut response =
                build(200, sse::CONTENT_TYPE, ResponseBody::Events { events, _guard: guard });
            response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
            response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
            if let Some(usage) = usage {
                let counts = HeaderValue::try_from(format!("{} {}", usage.prompt, usage.cached));
                response.headers_mut().insert(header::PROMPT_TOKENS, counts.expect("digits"));
            }
            return response;
        }
    };
    let bytes = match guard {
        Some(guard) => Bytes::from_owner(GuardedBytes { bytes, _guard: guard }),
        None => bytes,
    };
    build(status, content_type, ResponseBody::Whole(Some(bytes)))
}

fn build(status: u16, content_type: &'static str, body: ResponseBody) -> Response<ResponseBody> {
    let mut response = Response::new(body);
    *response.status_mut() = StatusCode::from_u16(status).expect("our own statuses are valid");
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    match status {
        401 => headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
        429 | 503 => headers.insert(RETRY_AFTER, HeaderValue::from_static("1")),
        _ => None,
    };
    response
}

impl hyper::body::Body for ResponseBody {
    type Data = Bytes;
    type Error = ApiError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, ApiError>>> {
        let next = match self.get_mut() {
            Self::Whole(bytes) => Poll::Ready(bytes.take().map(Ok)),
            Self::Events { events, .. } => events.poll_next_unpin(context),
        };
        next.map_ok(Frame::data)
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(None))
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.as_ref().map_or(0, Bytes::len) as u64),
            Self::Events { .. } => SizeHint::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::load::LoadCounter;

    #[tokio::test]
    async fn a_panic_is_a_500_that_counts_until_its_bytes_are_gone() {
        let load = Arc::new(LoadCounter::default());
        let response =
            to_response(async { panic!("a bug") }, ErrorShape::OpenAi, Some(load.enter(None)))
                .await;
        assert_eq!(response.status(), 500);
        let ResponseBody::Whole(bytes) = response.into_body() else {
            panic!("an error is not a stream")
        };
        assert_eq!(load.read(None).0, 1);
        drop(bytes);
        assert_eq!(load.read(None).0, 0);
    }
}
