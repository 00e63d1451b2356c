//! A client's socket as `h2` needs it.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use pingora::protocols::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use crate::transport::response::LINGER;

pub struct Http2Socket {
    stream: Stream,
    /// What was read to tell the version of HTTP. It is read again first.
    read_ahead: BytesMut,
    /// The last write has not finished. `h2` does not say whether it holds unwritten bytes.
    is_blocked: Arc<AtomicBool>,
    /// Runs from the shutdown of our side, and starts over with each read.
    linger: Option<Pin<Box<Sleep>>>,
}

impl Http2Socket {
    pub fn new(stream: Stream, read_ahead: BytesMut, is_blocked: Arc<AtomicBool>) -> Self {
        Self { stream, read_ahead, is_blocked, linger: None }
    }

    fn note<T>(&self, write: Poll<T>) -> Poll<T> {
        self.is_blocked.store(write.is_pending(), Relaxed);
        write
    }
}

impl AsyncRead for Http2Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.read_ahead.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buffer);
        }
        let count = self.read_ahead.len().min(buffer.remaining());
        buffer.put_slice(&self.read_ahead.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Http2Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.note(write)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let flush = Pin::new(&mut self.stream).poll_flush(cx);
        self.note(flush)
    }

    /// Reads on until the client closes or falls silent. A client sends frames as it reads, and a
    /// closed socket would answer them with a TCP reset, which destroys what it has yet to read.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, linger, .. } = &mut *self;
        if linger.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(cx))?;
        }
        let linger = linger.get_or_insert_with(|| Box::pin(sleep(LINGER)));
        loop {
            let mut space = [std::mem::MaybeUninit::uninit(); 4096];
            let mut read = ReadBuf::uninit(&mut space);
            match Pin::new(&mut *stream).poll_read(cx, &mut read) {
                Poll::Pending => return linger.as_mut().poll(cx).map(Ok),
                Poll::Ready(Ok(())) if !read.filled().is_empty() => {
                    linger.as_mut().reset(Instant::now() + LINGER);
                }
                Poll::Ready(_) => return Poll::Ready(Ok(())),
            }
        }
    }
}
