//! Serves any generating API: decodes and plans the request, then feeds its events to the API's
//! encoder, for a stream or for a whole response.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, stream};
use plimsoll_protocol::ApiError;

use super::context::DecodeContext;
use super::fields::BodyFields;
use super::identity::ResponseIdentity;
use super::{BodyBytes, Payload, read_body};
use crate::inference::{Caller, EventStream, GenerationEvent, GenerationPlan, GenerationRequest};
use crate::inference::{GenerationUsage, ServedModel};

/// Events that are ready together share a write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;
/// Encoding more of a prompt's log-probabilities than this would delay the thread's other streams.
const MAX_INLINE_LOGPROBS: usize = 64;

/// The request half of a codec. It also sets up the encoder of that request's response.
pub type DecodeFn<E> =
    fn(&ServedModel, &BodyFields, &mut DecodeContext) -> Result<(GenerationRequest, E), ApiError>;

/// The response half of a codec. A stream uses the `write_` methods, and a whole response the others.
///
/// What an encoder writes must follow from the request, the [`ResponseIdentity`] and the events
/// alone, with no clock and no randomness. A replica resumes a stream by giving a new encoder the
/// same events, and refuses if that writes other bytes. Only [`Self::write_end`] and
/// [`Self::into_whole`] may act on anything outside the encoder, since they are never replayed.
pub trait ResponseEncoder: Send + 'static {
    /// Appends the server-sent events that tell of `event`, if any.
    fn write_event(&mut self, event: GenerationEvent, out: &mut Vec<u8>);

    /// Appends the server-sent events that close a stream after its last choice has ended.
    fn write_end(&mut self, usage: GenerationUsage, out: &mut Vec<u8>);

    /// Appends the server-sent event that closes a stream whose request has proved faulty.
    fn write_error(&mut self, error: &ApiError, out: &mut Vec<u8>);

    /// Appends what the API sends during a long silence, which may precede the first event.
    fn write_keep_alive(&self, _out: &mut Vec<u8>) {}

    /// Adds `event` to the whole response.
    fn accumulate(&mut self, event: GenerationEvent);

    fn into_whole(self, usage: GenerationUsage) -> Payload;
}

pub async fn generate<E: ResponseEncoder>(
    model: &Arc<ServedModel>,
    body: impl BodyBytes,
    caller: Caller,
    decode: DecodeFn<E>,
) -> Result<Payload, ApiError> {
    let planning = move |model: &ServedModel, fields: &BodyFields| {
        // A model that cannot generate says so, whatever else is wrong with the request.
        model.generator()?;
        let mut context = DecodeContext::new(caller, ResponseIdentity::new(), None);
        let (request, encoder) = decode(model, fields, &mut context)?;
        Ok((GenerationPlan::new(model, request, caller)?, encoder))
    };
    let (plan, mut encoder) = read_body(model, body, planning).await?;
    let output = plan.output();
    let mut events = plan.start(model).await?;
    if output.stream {
        return respond_streamed(events, encoder).await;
    }
    while !events.is_finished() {
        if let Some(event) = events.next().await? {
            encode(event, |event| encoder.accumulate(event));
        }
    }
    let (usage, is_large) = (events.usage(), output.logprobs.is_some());
    Ok(model.text_workers.run_if(is_large, move || encoder.into_whole(usage)).await)
}

async fn respond_streamed(
    mut events: EventStream,
    mut encoder: impl ResponseEncoder,
) -> Result<Payload, ApiError> {
    // The head waits for the first token, so that until then a failure is an ordinary error response.
    let first = next_write(&mut events, &mut encoder).await?;
    // Boxed, so that each write moves a pointer through the stream's state.
    let rest = stream::try_unfold(Some(Box::new((events, encoder))), |open| async move {
        let Some(mut open) = open.filter(|open| !open.0.is_finished()) else { return Ok(None) };
        let (events, encoder) = &mut *open;
        match next_write(events, encoder).await {
            Ok(bytes) => Ok(Some((bytes, Some(open)))),
            // A broken connection makes the proxy continue the stream on another replica. That
            // helps if this replica has failed, and not if the request is at fault.
            Err(error) if error.status >= 500 => Err(error),
            Err(error) => {
                let mut out = Vec::new();
                encoder.write_error(&error, &mut out);
                Ok(Some((out.into(), None)))
            }
        }
    });
    Ok(Payload::Events(stream::iter([Ok(first)]).chain(rest).boxed()))
}

/// Waits until there is something to send, and adds the other events that are ready by then.
async fn next_write(
    events: &mut EventStream,
    encoder: &mut impl ResponseEncoder,
) -> Result<Bytes, ApiError> {
    let mut out = Vec::with_capacity(512);
    while out.is_empty() || out.len() < WRITE_BYTES && events.is_ready() {
        if let Some(event) = events.next().await? {
            encode(event, |event| encoder.write_event(event, &mut out));
        }
        if events.is_finished() {
            encoder.write_end(events.usage(), &mut out);
            break;
        }
    }
    Ok(out.into())
}

/// Calls `encoder`, and first moves the thread's other tasks away if the event is a large one.
fn encode(event: GenerationEvent, encoder: impl FnOnce(GenerationEvent)) {
    let prompt_logprobs = event.start.as_ref().and_then(|start| start.prompt_logprobs.as_ref());
    if prompt_logprobs.is_some_and(|scores| scores.len() > MAX_INLINE_LOGPROBS) {
        tokio::task::block_in_place(|| encoder(event));
    } else {
        encoder(event);
    }
}
