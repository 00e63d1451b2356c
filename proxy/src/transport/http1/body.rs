//! Reads the body of an HTTP/1 request into memory, within limits of size and time.
//!
//! A body of known length is read straight into its buffer, and pingora decodes a chunked one.

use bytes::{BufMut, Bytes, BytesMut};
use pingora::protocols::http::v1::common::is_expect_continue_req;
use pingora::protocols::http::v1::server::HttpSession;
use tokio::io::AsyncReadExt;
use tokio::time::timeout_at;

use super::head::body_length;
use super::{Http1Connection, check_read, empty_stream};
use crate::transport::memory::BodyMemory;
use crate::transport::request::{ClientGone, ReadError, RequestBody, RequestHead, UploadLimits};
use crate::transport::upload::UploadMeter;

/// The factor by which a full buffer grows. Unwritten pages take no memory, so a large factor
/// costs nothing and saves copies.
const BUFFER_GROWTH: usize = 64;

impl Http1Connection {
    pub async fn read_body<'m>(
        &mut self,
        head: &RequestHead,
        memory: &'m BodyMemory,
        limits: &UploadLimits,
    ) -> Result<RequestBody<'m>, ReadError> {
        let length = body_length(head);
        let mut upload = UploadMeter::start(length, memory, limits)?;
        if self.request.has_unread_bytes && self.request.is_http_11 && is_expect_continue_req(head)
        {
            self.output.extend_from_slice(b"HTTP/1.1 100 Continue\r\n\r\n");
            self.flush(limits.write_timeout).await?;
        }
        let bytes = match length {
            Some(length) if length <= self.input.len() => self.input.split_to(length).freeze(),
            Some(length) => self.read_sized(length, &mut upload).await?,
            None => Box::pin(self.read_chunked(head, &mut upload)).await?,
        };
        let body = upload.finish(bytes)?;
        self.request.has_unread_bytes = false;
        Ok(body)
    }

    async fn read_sized(
        &mut self,
        length: usize,
        upload: &mut UploadMeter<'_, '_>,
    ) -> Result<Bytes, ReadError> {
        let mut body = upload.buffer();
        body.put(&mut self.input);
        while body.len() < length {
            upload.reserve(body.len())?;
            if body.len() == body.capacity() {
                body.reserve_exact((BUFFER_GROWTH * body.len()).min(length + 1) - body.len());
            }
            let deadline = upload.deadline(body.len());
            check_read(timeout_at(deadline, self.stream.read_buf(&mut body)).await)?;
        }
        self.input = BytesMut::from(&body[length..]);
        body.truncate(length);
        Ok(body.into())
    }

    /// pingora's decoder is private to its session, so a new session reads the head again first.
    async fn read_chunked(
        &mut self,
        head: &RequestHead,
        upload: &mut UploadMeter<'_, '_>,
    ) -> Result<Bytes, ReadError> {
        let RequestHead::Http1(parsed) = head else {
            unreachable!("this connection read the head")
        };
        let mut buffered = BytesMut::from(&parsed.get_headers_raw_bytes()[..]);
        buffered.put(&mut self.input);
        let mut session = HttpSession::new(std::mem::replace(&mut self.stream, empty_stream()));
        session.set_pipelining_enabled(true);
        session.set_pipelined_prefix(buffered);
        session.set_read_timeout(None);
        let decoding = async {
            let malformed = |_| ReadError::MalformedBody;
            session.read_request().await.map_err(malformed)?;
            let mut body = Vec::new();
            loop {
                let read = timeout_at(upload.deadline(body.len()), session.read_body_bytes()).await;
                let Some(piece) = read.map_err(|_| ReadError::TooSlow)?.map_err(malformed)? else {
                    return Ok(Bytes::from(body.into_boxed_slice()));
                };
                upload.reserve(body.len() + piece.len())?;
                body.extend_from_slice(&piece);
            }
        };
        let body = decoding.await;
        if body.is_ok() && session.will_keepalive() {
            let reused = session.reuse().await.ok().flatten().ok_or(ClientGone)?;
            let (stream, ahead) = reused.into_parts();
            self.stream = stream;
            self.input.extend_from_slice(&ahead.unwrap_or_default());
        } else {
            self.stream = session.into_inner();
        }
        body
    }
}
