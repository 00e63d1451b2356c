//! Serves any generating API: decodes and plans the request, then feeds its events to the API's
//! encoder, for a stream or for a whole response.

use std::sync::Arc;

use plimsoll_protocol::ApiError;

use super::context::DecodeContext;
use super::fields::BodyFields;
use super::identity::ResponseIdentity;
use super::resume::{PointWriter, RecordedStream, StateHeader, blame_replica, parse_state};
use super::stream_writer::StreamWriter;
use super::{BodyBytes, Payload, SMALL_BODY_BYTES, parse_body};
use crate::inference::{Caller, GenerationEvent, GenerationPlan, GenerationRequest};
use crate::inference::{GenerationUsage, RequestOrigin, ServedModel};

/// Encoding more log-probabilities than this at once would delay the thread's other streams.
pub const MAX_INLINE_LOGPROBS: usize = 64;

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
    /// A short body may name a long stored conversation, which takes as long to plan as a long body.
    const READS_STORE: bool = false;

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

/// How the response begins.
enum ResponseStart {
    /// It has resume points if there is a writer for them.
    New(Option<PointWriter>),
    Resumed {
        recorded: RecordedStream,
        repeats_logprobs: bool,
    },
}

type Planned<E> = Result<(GenerationPlan, E, ResponseStart), ApiError>;

pub async fn generate<E: ResponseEncoder>(
    model: &Arc<ServedModel>,
    body: impl BodyBytes,
    caller: Caller,
    decode: DecodeFn<E>,
) -> Result<Payload, ApiError> {
    let is_large = E::READS_STORE || body.as_ref().len() > SMALL_BODY_BYTES;
    let shared = model.clone();
    let planning = move || match caller.state_bytes {
        None => plan_new(&shared, body.as_ref(), caller, decode),
        Some(length) => {
            plan_resumed(&shared, body.as_ref(), length, caller, decode).map_err(blame_replica)
        }
    };
    let (plan, mut encoder, start) = model.text_workers.run_if(is_large, planning).await?;
    let points = match start {
        ResponseStart::New(points) => points,
        ResponseStart::Resumed { recorded, repeats_logprobs } => {
            return Box::pin(recorded.resume(model, plan, encoder, repeats_logprobs)).await;
        }
    };
    let output = plan.output();
    let mut events = plan.start(model).await?;
    if output.stream {
        return StreamWriter::new(model, events, encoder, points).respond().await;
    }
    while !events.is_finished() {
        let token = events.next_token().await?;
        if let Some(event) = events.event(token) {
            encode(event, |event| encoder.accumulate(event));
        }
    }
    let (usage, is_large) = (events.usage(), output.logprobs.is_some());
    Ok(model.text_workers.run_if(is_large, move || encoder.into_whole(usage)).await)
}

fn plan_new<E>(
    model: &ServedModel,
    body: &[u8],
    caller: Caller,
    decode: DecodeFn<E>,
) -> Planned<E> {
    let mut context = DecodeContext::new(caller, ResponseIdentity::new(), None);
    let origin = RequestOrigin::here();
    let (plan, encoder) = decode_and_plan(model, body, &mut context, &origin, decode)?;
    let points = (caller.wants_points && plan.output().stream).then(|| {
        let carried = context.carry.map(|carry| carry()).unwrap_or_default();
        let (identity, digests) = (context.identity, plan.digests(model));
        let header = StateHeader { identity, origin, digests, carried };
        PointWriter::begin(model, &plan, header.to_log())
    });
    Ok((plan, encoder, ResponseStart::New(points)))
}

fn plan_resumed<E>(
    model: &ServedModel,
    body: &[u8],
    state_bytes: usize,
    caller: Caller,
    decode: DecodeFn<E>,
) -> Planned<E> {
    let (header, recorded, body) = parse_state(body, state_bytes)?;
    let mut context = DecodeContext::new(caller, header.identity, Some(header.carried));
    let (plan, encoder) = decode_and_plan(model, body, &mut context, &header.origin, decode)?;
    recorded.check(model, &plan)?;
    let repeats_logprobs = context.repeats_logprobs && plan.output().logprobs.is_some();
    Ok((plan, encoder, ResponseStart::Resumed { recorded, repeats_logprobs }))
}

fn decode_and_plan<E>(
    model: &ServedModel,
    body: &[u8],
    context: &mut DecodeContext,
    origin: &RequestOrigin,
    decode: DecodeFn<E>,
) -> Result<(GenerationPlan, E), ApiError> {
    let fields = parse_body(model, body)?;
    // A model that cannot generate says so, whatever else is wrong with the request.
    model.generator()?;
    context.caller.priority = context.caller.priority.or(fields.get("priority")?);
    let (request, encoder) = decode(model, &fields, context)?;
    Ok((GenerationPlan::new(model, request, context.caller, origin)?, encoder))
}

/// Calls `encoder`, and first moves the thread's other tasks away if the event is a large one.
pub fn encode(event: GenerationEvent, encoder: impl FnOnce(GenerationEvent)) {
    let prompt_logprobs = event.start.as_ref().and_then(|start| start.prompt_logprobs.as_ref());
    if prompt_logprobs.is_some_and(|scores| scores.len() > MAX_INLINE_LOGPROBS) {
        tokio::task::block_in_place(|| encoder(event));
    } else {
        encoder(event);
    }
}
