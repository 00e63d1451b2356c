//! What becomes of each event: it passes through the stream's way and its tracker, and is then
//! queued for the client or held back.

use plimsoll_protocol::resume::{DRAINING_EVENT, ResumePoint};
use plimsoll_protocol::sse;

use super::moves::Movable;
use super::opening::HeldOpening;
use super::stream::ClientStream;
use super::verdict;
use crate::dialect::{Interruption, UsageFilter, is_keep_alive};
use crate::engine::StreamUsage;
use crate::pipeline::attempt::UpstreamAttempt;
use crate::pipeline::deadline::Deadline;
use crate::pipeline::error::AttemptError;
use crate::pipeline::request::ClientRequest;
use crate::pipeline::responder::Responder;
use crate::pipeline::stored::StoredResponses;

/// Passes on one upstream's part of a client's stream.
pub struct EventForwarder<'r, 'a> {
    pub attempt: &'r UpstreamAttempt<'r, 'a>,
    request: &'r mut ClientRequest<'a>,
    pub stream: &'r mut ClientStream,
    pub responder: &'r mut Responder<'a>,
    stored: &'r StoredResponses,
    /// `None` once the stream has begun.
    held: Option<HeldOpening>,
    stream_usage: StreamUsage,
    /// This upstream has produced output.
    has_output: bool,
    /// When the upstream's present silence becomes too long. A keep-alive does not end a silence.
    deadline: Option<Deadline>,
}

/// The client's events for what arrived together.
#[derive(Default)]
struct EventBatch {
    bytes: Vec<u8>,
    /// How many of the bytes may be sent.
    accepted: usize,
    /// Some of those are not keep-alives.
    has_events: bool,
    output_events: u32,
}

impl<'r, 'a> EventForwarder<'r, 'a> {
    pub fn new(
        attempt: &'r UpstreamAttempt<'r, 'a>,
        stored: &'r StoredResponses,
        request: &'r mut ClientRequest<'a>,
        stream: &'r mut ClientStream,
        responder: &'r mut Responder<'a>,
        held: Option<HeldOpening>,
    ) -> Self {
        Self {
            attempt,
            request,
            stream,
            responder,
            stored,
            held,
            stream_usage: attempt.engine().stream_usage,
            has_output: false,
            deadline: None,
        }
    }

    pub fn movable(&mut self) -> (Movable<'_, 'a>, &mut Responder<'a>) {
        let Self { attempt, request, stream, responder, .. } = self;
        (Movable { attempt, request, stream: Some(stream) }, responder)
    }

    pub fn deadline(&mut self) -> Deadline {
        let timeouts = &self.attempt.config.timeouts;
        let timeout = if self.has_output { timeouts.idle } else { timeouts.first_byte };
        *self.deadline.get_or_insert_with(|| Deadline::after(timeout))
    }

    /// Notes that the upstream has sent something other than a keep-alive.
    pub fn note_progress(&mut self) {
        self.deadline = None;
        self.attempt.lease.progress(0);
    }

    pub fn note_tokens(&mut self) {
        self.stream.note_tokens(self.request, &mut self.responder.record);
    }

    /// Whether events that end a choice wait for the one with the usage.
    pub fn awaits_usage(&self) -> bool {
        self.stream.usage_filter.as_ref().is_some_and(UsageFilter::is_holding)
    }

    /// Queues those events without it.
    pub fn stop_awaiting_usage(&mut self) {
        if let Some(filter) = self.stream.usage_filter.as_mut().filter(|it| it.is_holding()) {
            let events = filter.release();
            let events = self.stream.renamed(&events);
            self.queue_or_hold(&events, true);
        }
    }

    /// Passes on the upstream's whole `events`, up to the first that must not be sent.
    pub fn forward(&mut self, events: &[u8]) -> Result<(), AttemptError> {
        let mut batch =
            EventBatch { bytes: Vec::with_capacity(events.len()), ..Default::default() };
        let result = sse::events(events).try_for_each(|event| self.translate(event, &mut batch));
        self.deliver(batch, result)
    }

    /// As [`Self::forward`], for events that the way has already written.
    pub fn forward_translated(&mut self, events: Vec<u8>) -> Result<(), AttemptError> {
        let mut batch = EventBatch { bytes: events, ..Default::default() };
        let result = self.accept(&mut batch);
        self.deliver(batch, result)
    }

    fn translate(&mut self, event: &[u8], batch: &mut EventBatch) -> Result<(), AttemptError> {
        let has_points = self.stream.has_resume_points();
        match ResumePoint::parse(event).filter(|_| has_points) {
            // A point with no token follows a keep-alive.
            Some(point) if point.log.is_empty() => {}
            None if has_points && event == DRAINING_EVENT => {
                self.attempt.lease.upstream_is_stopping();
                return Ok(());
            }
            None if is_keep_alive(event) => {
                batch.bytes.extend_from_slice(event);
                batch.accepted = batch.bytes.len();
                return Ok(());
            }
            _ => self.note_progress(),
        }
        match &mut self.stream.way {
            Ok(way) => way.translate(event, &mut batch.bytes)?,
            Err(_) => batch.bytes.extend_from_slice(event),
        }
        self.accept(batch)
    }

    /// Has the tracker judge each new event of the batch, and the way record it.
    fn accept(&mut self, batch: &mut EventBatch) -> Result<(), AttemptError> {
        let can_go_elsewhere = self.held.is_some() || self.stream.has_way();
        let ClientStream { tracker, way, renamer, .. } = self.stream;
        for event in sse::events(&batch.bytes[batch.accepted..]) {
            let outputs = tracker.outputs();
            match (tracker.follow(event), &mut *way) {
                (Ok(text), Ok(way)) => way.record(event, text),
                (Ok(_), Err(_)) => {}
                (Err(Interruption::Broken(failure)), _) => return Err(failure.into()),
                (Err(Interruption::Error(cause)), _) => {
                    let can_retry =
                        !self.has_output && batch.output_events == 0 && can_go_elsewhere;
                    if let Some(failure) = verdict::error_event_failure(cause).filter(|_| can_retry)
                    {
                        if let Some(held) = &self.held {
                            let renamed = renamer.as_mut().map(|it| it.rename_with_error(event));
                            let event = renamed.as_deref().unwrap_or(event);
                            let error = held.with_error(event, cause, self.attempt.memory);
                            self.responder.saved_error = Some(Box::new(error));
                        }
                        return Err(failure.into());
                    }
                    tracker.close_with_error(cause);
                }
            }
            batch.accepted += event.len();
            batch.has_events = true;
            batch.output_events += u32::from(tracker.outputs() != outputs);
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        batch: EventBatch,
        result: Result<(), AttemptError>,
    ) -> Result<(), AttemptError> {
        if result.is_err() && self.held.is_some() {
            return result;
        }
        if batch.has_events && self.stream.tracker.is_closed() {
            self.note_tokens();
        }
        if batch.accepted > 0 {
            let (events, stream) = (&batch.bytes[..batch.accepted], &mut *self.stream);
            let events = match &mut stream.usage_filter {
                Some(filter) => filter.apply(events, &stream.tracker, self.stream_usage),
                None => events.into(),
            };
            let events = stream.renamed(&events);
            self.queue_or_hold(&events, batch.has_events);
        }
        self.stream.limit_memory(self.request);
        if batch.output_events > 0 {
            if !std::mem::replace(&mut self.has_output, true) {
                self.attempt.lease.first_token();
                self.responder.record.first_token_arrived();
            }
            self.attempt.lease.progress(batch.output_events);
            self.responder.record.count_events(batch.output_events);
        }
        if let Some(charge) = &mut self.responder.charge {
            charge.note_output(&self.responder.record);
            // A client sends its next request on seeing the last event, before the upstream's body ends.
            if self.stream.tracker.is_closed() {
                self.responder.settle();
            }
        }
        result
    }

    fn queue_or_hold(&mut self, events: &[u8], has_events: bool) {
        if let Some(held) = &mut self.held {
            let must_keep_alive =
                !has_events && HeldOpening::is_client_owed_keep_alives(self.responder);
            if self.stream.tracker.is_empty() && held.can_hold(events) && !must_keep_alive {
                return held.events.extend_from_slice(events);
            }
            held.queue_head(self.request.dialect, self.responder);
        }
        // A keep-alive passes the opening events, so that the request can still be sent again.
        if let Some(held) = self.held.take_if(|_| has_events) {
            self.responder.exchange.queue_body(&held.events);
            self.stream.has_begun = true;
            self.stream.note_holder(self.attempt, self.stored, self.request);
        }
        self.responder.exchange.queue_body(events);
    }
}
