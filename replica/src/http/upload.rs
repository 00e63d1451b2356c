//! Reads a request's body, within limits on its size, its pauses and the memory of all bodies.

use std::time::Duration;

use futures::future::poll_fn;
use hyper::body::{Body, Frame, Incoming};
use plimsoll_protocol::ApiError;
use plimsoll_settings::ByteSize;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::ServerState;

const MAX_BODY_BYTES: usize = 32 << 20;
pub const MAX_BUFFERED_BYTES: usize = 256 << 20;
/// Bodies up to this size are outside the budget, so that large uploads cannot shut them out.
const UNBUDGETED_BYTES: usize = 64 << 10;
/// How long [`discard`] reads on.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct BufferedBody {
    bytes: Vec<u8>,
    budget: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for BufferedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// The first `state_bytes` are a resume state, which has a limit of its own.
pub async fn read(
    server: &ServerState,
    body: &mut Incoming,
    state_bytes: usize,
) -> Result<BufferedBody, ApiError> {
    let mut upload = BufferedBody::default();
    loop {
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        if upload.bytes.len().saturating_add(announced) > state_bytes + MAX_BODY_BYTES {
            let limit = ByteSize(MAX_BODY_BYTES);
            return Err(ApiError::new(413, format!("The request's body is over {limit}.")));
        }
        if body.is_end_stream() {
            return Ok(upload);
        }
        let frame = timeout(server.client_timeout, next_frame(body)).await;
        let frame =
            frame.map_err(|_| ApiError::new(408, "The request's body stopped arriving."))?;
        let Some(frame) = frame else { return Ok(upload) };
        let frame = frame.map_err(|_| ApiError::new(400, "The request's body broke off."))?;
        if let Some(data) = frame.data_ref() {
            upload.append(server, data)?;
        }
    }
}

impl BufferedBody {
    fn append(&mut self, server: &ServerState, data: &[u8]) -> Result<(), ApiError> {
        if self.bytes.len() + data.len() > UNBUDGETED_BYTES {
            let more = server.buffer_budget.clone().try_acquire_many_owned(data.len() as u32);
            let more = more.map_err(|_| {
                ApiError::new(429, "Too many large requests are arriving at once. Try again.")
            })?;
            match &mut self.budget {
                Some(held) => held.merge(more),
                None => self.budget = Some(more),
            }
        }
        self.bytes.extend_from_slice(data);
        Ok(())
    }
}

/// Reads on for a moment after a refusal. Closing with bytes unread would reset the connection, and
/// a client that is still sending would lose the answer.
pub fn discard(mut body: Incoming) {
    if !body.is_end_stream() {
        let read_all = async move { while let Some(Ok(_)) = next_frame(&mut body).await {} };
        tokio::spawn(timeout(LINGER, read_all));
    }
}

async fn next_frame(body: &mut Incoming) -> Option<hyper::Result<Frame<bytes::Bytes>>> {
    poll_fn(|context| std::pin::Pin::new(&mut *body).poll_frame(context)).await
}
