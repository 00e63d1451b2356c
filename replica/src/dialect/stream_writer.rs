//! Writes a response as a stream: its events, their resume points, keep-alives during a silence,
//! and the notice that the replica is draining.

use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use futures::future::OptionFuture;
use futures::{StreamExt, stream};
use plimsoll_protocol::ApiError;
use plimsoll_protocol::resume::{DRAINING_EVENT, ResumePoint};
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::generate::{ResponseEncoder, encode};
use super::resume::PointWriter;
use super::{Payload, SseStream};
use crate::engine::OutputToken;
use crate::inference::{EventStream, GenerationEvent, ServedModel};

/// Events that are ready together share a write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;
const KEEP_ALIVE_AFTER: Duration = Duration::from_secs(10);

pub struct StreamWriter<E> {
    events: EventStream,
    encoder: E,
    /// `None` unless the stream is resumable.
    points: Option<PointWriter>,
    /// The events still to come that the client already has.
    skipped: usize,
    /// `None` unless the stream is resumable and has yet to say that the replica is draining.
    draining: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
    /// It is moved on only when it fires, which is cheaper than at each write.
    keep_alive: Pin<Box<Sleep>>,
    silent_since: Instant,
    has_head: bool,
    is_closed: bool,
}

impl<E: ResponseEncoder> StreamWriter<E> {
    /// Boxed, so that each write moves a pointer through the stream's state.
    pub fn new(
        model: &ServedModel,
        events: EventStream,
        encoder: E,
        points: Option<PointWriter>,
    ) -> Box<Self> {
        // Each poll locks the token, so streams do not share one.
        let draining = || Box::pin(model.draining.child_token().cancelled_owned());
        Box::new(Self {
            events,
            encoder,
            draining: points.is_some().then(draining),
            points,
            skipped: 0,
            keep_alive: Box::pin(sleep(KEEP_ALIVE_AFTER)),
            silent_since: Instant::now(),
            has_head: false,
            is_closed: false,
        })
    }

    /// The encoder is given the first `events` events, and what it writes for them is dropped.
    pub fn skip(&mut self, events: usize) {
        self.skipped = events;
    }

    /// The head waits for the first write, so that until then a failure is an ordinary error response.
    pub async fn respond(mut self: Box<Self>) -> Result<Payload, ApiError> {
        let first = self.next_write().await?;
        let usage = self.events.usage();
        Ok(Payload::Events(
            stream::iter([Ok(first)]).chain(self.into_stream()).boxed(),
            Some(usage),
        ))
    }

    pub fn into_stream(mut self: Box<Self>) -> SseStream {
        self.has_head = true;
        let writes = stream::try_unfold(self, |mut writer| async move {
            if writer.is_closed { Ok(None) } else { Ok(Some((writer.next_write().await?, writer))) }
        });
        writes.boxed()
    }

    /// Waits until there is something to send, and adds the other events that are ready by then.
    async fn next_write(&mut self) -> Result<Bytes, ApiError> {
        let mut out = Vec::with_capacity(512);
        while !self.is_closed
            && (out.is_empty() || out.len() < WRITE_BYTES && self.events.is_ready())
        {
            tokio::select! {
                biased;
                Some(()) = OptionFuture::from(self.draining.as_mut()), if out.is_empty() => {
                    self.draining = None;
                    out.extend_from_slice(DRAINING_EVENT);
                }
                token = self.events.next_token() => match token {
                    Ok(token) => self.write_token(token, &mut out),
                    Err(error) => self.write_error(error, &mut out)?,
                },
                () = &mut self.keep_alive => self.write_keep_alive(&mut out),
            }
        }
        self.silent_since = Instant::now();
        Ok(out.into())
    }

    /// The closing events are in the last token's group, so a cut stream has a choice to resume.
    fn write_token(&mut self, token: OutputToken, out: &mut Vec<u8>) {
        let Some(event) = self.events.event(token) else { return };
        if self.skipped > 0 {
            self.skipped -= 1;
            return self.encoder.write_event(event, &mut Vec::new());
        }
        self.is_closed = event.is_last;
        let mut write = |event: GenerationEvent, out: &mut Vec<u8>| {
            let closing = event.is_last.then_some(event.usage);
            encode(event, |event| self.encoder.write_event(event, out));
            if let Some(usage) = closing {
                self.encoder.write_end(usage, out);
            }
        };
        match &mut self.points {
            Some(points) => points.write_event(event, out, write),
            None => write(event, out),
        }
    }

    fn write_error(&mut self, error: ApiError, out: &mut Vec<u8>) -> Result<(), ApiError> {
        // A broken connection makes the proxy continue the stream on another replica. That helps if
        // this replica has failed, and not if the request is at fault.
        if error.status >= 500 || !self.has_head {
            return Err(error);
        }
        self.is_closed = true;
        self.write_without_token(out, |encoder, out| encoder.write_error(&error, out));
        Ok(())
    }

    fn write_keep_alive(&mut self, out: &mut Vec<u8>) {
        if self.silent_since.elapsed() >= KEEP_ALIVE_AFTER {
            self.silent_since = Instant::now();
            self.write_without_token(out, |encoder, out| encoder.write_keep_alive(out));
        }
        self.keep_alive.as_mut().reset(self.silent_since + KEEP_ALIVE_AFTER);
    }

    /// The point after such a group leaves the state as it was.
    fn write_without_token(&mut self, out: &mut Vec<u8>, write: impl FnOnce(&mut E, &mut Vec<u8>)) {
        let start = out.len();
        write(&mut self.encoder, out);
        if self.points.is_some() && out.len() > start {
            ResumePoint::default().write(out);
        }
    }
}
