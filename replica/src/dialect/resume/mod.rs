//! Resumes a stream that another replica began. [`plimsoll_protocol::resume`] has the framing.
//!
//! The state's log is a [`StateHeader`] and then each token. A replica plans the request with the
//! header's values, replays the tokens through its parsers and the API's encoder, and goes on only
//! if that arrives at the state's digest.

mod header;
mod log;
mod points;

use std::sync::Arc;

use plimsoll_protocol::ApiError;
use plimsoll_protocol::resume::ResumePoint;
use xxhash_rust::xxh3::xxh3_64;

pub use header::StateHeader;
pub use points::PointWriter;

use super::Payload;
use super::generate::ResponseEncoder;
use super::stream_writer::StreamWriter;
use crate::inference::{GenerationPlan, PlanDigests, Replay, ServedModel, cannot_resume};
use log::DigestText;

/// The part of a state that is read after the request has been planned.
pub struct RecordedStream {
    header_digest: u64,
    plan_digests: PlanDigests,
    tokens: Vec<u8>,
    digest: DigestText,
}

/// Splits a body that starts with `length` bytes of state, and gives the rest of it too.
pub fn parse_state(
    body: &[u8],
    length: usize,
) -> Result<(StateHeader, RecordedStream, &[u8]), ApiError> {
    let (state, rest) = body.split_at_checked(length).ok_or_else(damaged)?;
    let ResumePoint { log, digest } = ResumePoint::split(state).ok_or_else(damaged)?;
    let (header, tokens) = StateHeader::parse(log).ok_or_else(damaged)?;
    let recorded = RecordedStream {
        header_digest: xxh3_64(&log[..log.len() - tokens.len()]),
        plan_digests: header.digests,
        tokens: tokens.to_vec(),
        digest: digest.try_into().map_err(|_| damaged())?,
    };
    Ok((header, recorded, rest))
}

/// The first replica accepted the request, so the fault is with one that does not. The error's own
/// message may quote the request, and the proxy logs this one.
pub fn blame_replica(error: ApiError) -> ApiError {
    if !matches!(error.status, 400 | 404) {
        return error;
    }
    let field = error.param.map(|field| format!("'s `{field}`")).unwrap_or_default();
    let code = error.code.map(|code| format!(" ({code})")).unwrap_or_default();
    cannot_resume(format!("it does not accept the request{field}{code}"))
}

impl RecordedStream {
    /// Returns once the choices are queued, without waiting for their prefill.
    pub async fn resume(
        self,
        model: &Arc<ServedModel>,
        plan: GenerationPlan,
        mut encoder: impl ResponseEncoder,
        repeats_logprobs: bool,
    ) -> Result<Payload, ApiError> {
        let mut points = PointWriter::resume(model, &plan, self.header_digest);
        let shared = model.clone();
        let replaying = move |mut replay: Replay| {
            // An encoder that repeats log-probabilities gets its events once the engine has those.
            let early_encoder = Some(&mut encoder).filter(|_| !repeats_logprobs);
            let events = self.replay(&mut replay, &mut points, early_encoder)?;
            if repeats_logprobs {
                replay.rewind();
            }
            let mut writer = StreamWriter::new(&shared, replay.resume()?, encoder, Some(points));
            writer.skip(if repeats_logprobs { events } else { 0 });
            Ok(Payload::Events(writer.into_stream(), None))
        };
        plan.replay(model, replaying).await.map_err(blame_replica)
    }

    pub fn check(&self, model: &ServedModel, plan: &GenerationPlan) -> Result<(), ApiError> {
        if !plan.output().stream {
            return Err(cannot_resume("the request does not ask for one"));
        }
        plan.digests(model).check(self.plan_digests)
    }

    /// Returns the number of events.
    fn replay(
        &self,
        replay: &mut Replay,
        points: &mut PointWriter,
        mut encoder: Option<&mut impl ResponseEncoder>,
    ) -> Result<usize, ApiError> {
        let (mut tokens, mut discarded, mut events) = (&self.tokens[..], Vec::new(), 0);
        while !tokens.is_empty() {
            let event = replay.push(points.format().read(&mut tokens).ok_or_else(damaged)?)?;
            points.write_event(event, &mut discarded, |event, out| {
                if let Some(encoder) = &mut encoder {
                    encoder.write_event(event, out);
                }
            });
            points.forget_log();
            discarded.clear();
            events += 1;
        }
        let reason = "it would have written something else for the same tokens";
        if points.digest() == self.digest { Ok(events) } else { Err(cannot_resume(reason)) }
    }
}

fn damaged() -> ApiError {
    cannot_resume("the state is damaged")
}
