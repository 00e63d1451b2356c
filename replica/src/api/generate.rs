//! What chat and completions share: queueing a job, then answering it whole or as a stream.
//! A whole answer is the same pieces as a streamed one, merged, so the two cannot differ.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures::{StreamExt, stream};
use plimsoll_protocol::{ApiError, sse};
use plimsoll_scheduler::BlockHash;
use serde::{Deserialize, Serialize};

use super::deltas::{Delta, Deltas, Reading, Usage};
use super::fields::Fields;
use super::prompts::{Fitter, Input, Side, too_long};
use super::structured::Constraint;
use super::{Caller, Model, Reply, new_id, sampling, unix_seconds};
use crate::engine::{Options, Prompt};

const MAX_CHOICES: usize = 128;
/// Prompts times choices, in one request.
pub const MAX_SEQUENCES: usize = 1024;
/// Echoed tokens and log-probabilities in one answer, each of which takes tens of bytes to write.
const MAX_LISTED_TOKENS: usize = 10_000_000;
/// Events that are ready together share a write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;
const FEW_SCORES: usize = 64;

/// How a route shows its choices.
pub trait Presenter: Send + 'static {
    type Choice: Serialize + Default + Send + 'static;
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// A piece that comes before a choice's first token.
    fn opening(&self, _index: usize) -> Option<Self::Choice> {
        None
    }

    /// The prompt's tokens, where they are returned beside the choices.
    fn prompt_token_ids(&self) -> Option<&[u32]> {
        None
    }

    fn present(&mut self, delta: Delta) -> Self::Choice;

    fn merge(whole: &mut Self::Choice, part: Self::Choice);
}

/// Merges one optional field of a piece into the whole.
pub fn append<T>(whole: &mut Option<T>, part: Option<T>, extend: impl FnOnce(&mut T, T)) {
    match (whole.as_mut(), part) {
        (Some(whole), Some(part)) => extend(whole, part),
        (None, part) => *whole = part,
        (Some(_), None) => {}
    }
}

/// The parts of a request that each route reads in its own way.
pub struct Ask {
    pub field: &'static str,
    pub inputs: Vec<Input>,
    pub max_tokens: Option<usize>,
    pub default_max_tokens: usize,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: bool,
    pub constraint: Option<Constraint>,
}

#[derive(Deserialize, Default, Clone, Copy)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

pub struct Job {
    prompts: Vec<Prompt>,
    options: Options,
    constraint: Option<Constraint>,
    reading: Reading,
    stream: Option<StreamOptions>,
    arrived: Instant,
}

impl Job {
    pub fn new(model: &Model, fields: &Fields, caller: Caller, ask: Ask) -> Result<Self, ApiError> {
        let n = fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        if ask.inputs.len() * n > MAX_SEQUENCES {
            let message = format!("The number of prompts times `n` is over {MAX_SEQUENCES}.");
            return Err(ApiError::invalid("n", message));
        }
        let stream_options = fields.get("stream_options")?.unwrap_or_default();
        let stream = fields.flag("stream", false)?.then_some(stream_options);
        let mut reading = Reading::new(fields, n)?;
        let options = Options {
            logprobs: ask.logprobs,
            prompt_logprobs: ask.prompt_logprobs,
            is_watched: stream.is_some() || reading.has_stops(),
            ..sampling::options(model, fields)?
        };
        reading.min_tokens = options.min_tokens;
        reading.counts_tokens = ask.max_tokens != Some(0);

        let limit = model.engine.max_tokens;
        let needed = ask.max_tokens.unwrap_or(1).max(1);
        let fitter =
            Fitter::new(model, fields, ask.field, limit.saturating_sub(needed), Side::Left)?;
        let cache_salt = fields.get::<String>("cache_salt")?.unwrap_or_default();
        let salt = BlockHash::salt([&caller.identity.to_le_bytes(), cache_salt.as_bytes()]);
        let repeats_prompt =
            fields.flag("echo", false)? || fields.flag("return_token_ids", false)?;
        let scores_per_token = ask.logprobs.map_or(0, |alternatives| alternatives + 1);
        let per_prompt_token =
            if ask.prompt_logprobs { scores_per_token } else { repeats_prompt.into() };
        let mut listed = 0;
        let prompts = ask.inputs.into_iter().map(|input| {
            let tokens = fitter.tokens(input)?;
            let room = limit - tokens.len();
            if needed > room {
                let size = format!("has {} tokens, and {needed} more were requested", tokens.len());
                return Err(too_long(model, ask.field, &size));
            }
            let max_tokens = ask.max_tokens.unwrap_or(ask.default_max_tokens).clamp(1, room);
            if options.min_tokens > max_tokens {
                let message = format!("`min_tokens` is over `max_tokens`, which is {max_tokens}.");
                return Err(ApiError::invalid("min_tokens", message));
            }
            listed += n * (tokens.len() * per_prompt_token + max_tokens * scores_per_token);
            if listed > MAX_LISTED_TOKENS {
                let message = format!(
                    "The answer could list over {MAX_LISTED_TOKENS} echoed tokens and log-probabilities. \
                     Lower `n`, `max_tokens` or the number of alternatives, or send fewer prompts."
                );
                return Err(ApiError::invalid("n", message));
            }
            Ok(model.generator()?.prompt(tokens, max_tokens, salt))
        });
        let prompts = prompts.collect::<Result<_, _>>()?;
        let (constraint, arrived) = (ask.constraint, caller.arrived);
        Ok(Self { prompts, options, constraint, reading, stream, arrived })
    }

    pub fn choices_per_prompt(&self) -> usize {
        self.reading.choices_per_prompt
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt()
    }

    pub fn prompt(&self, index: usize) -> &[u32] {
        self.prompts[index].tokens()
    }
}

pub async fn answer<P: Presenter>(
    model: &Arc<Model>,
    job: Job,
    presenter: P,
) -> Result<Reply, ApiError> {
    let (choices, n) = (job.choices(), job.choices_per_prompt());
    let Job { prompts, mut options, constraint, reading, stream, arrived } = job;
    if let Some(constraint) = constraint {
        options.grammar = Some(constraint.compile(model).await?);
    }
    let has_logprobs = options.logprobs.is_some();
    let prompt_tokens = prompts.iter().map(|prompt| prompt.tokens().len()).sum();
    let generation = model.generator()?.generate(prompts, n, options, arrived)?;
    let mut answer = Answer {
        deltas: Deltas::new(model.clone(), generation, reading, prompt_tokens),
        presenter,
        id: new_id(P::ID_PREFIX),
        created: unix_seconds(),
    };
    let Some(options) = stream else {
        let choices = answer.collect(choices).await?;
        let writing = move || {
            let (usage, prompt) = (Some(answer.deltas.usage), answer.presenter.prompt_token_ids());
            Reply::json(&answer.envelope(P::OBJECT, &choices, usage, prompt))
        };
        return Ok(model.text_workers.run_if(has_logprobs, writing).await);
    };
    // Until the first token, a failure can still be an ordinary error response.
    let first = answer.events(options).await?;
    let rest = stream::try_unfold(answer, move |mut answer| async move {
        if answer.deltas.is_finished() {
            return Ok(None);
        }
        match answer.events(options).await {
            Ok(events) => Ok(Some((events, answer))),
            // Another replica can continue what a failed one breaks off, but not a bad request.
            Err(error) if error.status >= 500 => Err(error),
            Err(error) => {
                answer.deltas.abandon();
                Ok(Some((error.event(), answer)))
            }
        }
    });
    Ok(Reply::Events(stream::iter([Ok(first)]).chain(rest).boxed()))
}

/// Spelling out the scores of a long prompt takes long enough that other streams would notice.
fn handle(delta: Delta, action: impl FnOnce(Delta)) {
    if delta.start.as_ref().is_some_and(|scores| scores.len() > FEW_SCORES) {
        tokio::task::block_in_place(|| action(delta));
    } else {
        action(delta);
    }
}

struct Answer<P> {
    deltas: Deltas,
    presenter: P,
    id: String,
    created: u64,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: &'a [C],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

impl<P: Presenter> Answer<P> {
    async fn collect(&mut self, count: usize) -> Result<Vec<P::Choice>, ApiError> {
        let mut choices: Vec<_> = (0..count).map(|_| P::Choice::default()).collect();
        while !self.deltas.is_finished() {
            let Some(delta) = self.deltas.next().await? else { continue };
            handle(delta, |delta| {
                let whole = &mut choices[delta.choice];
                if let Some(opening) = self.opening(&delta) {
                    P::merge(whole, opening);
                }
                P::merge(whole, self.presenter.present(delta));
            });
        }
        Ok(choices)
    }

    /// Waits for a token, and returns an event for it and for each other that is ready.
    async fn events(&mut self, options: StreamOptions) -> Result<Bytes, ApiError> {
        let final_usage = options.include_usage == Some(true);
        let running_usage = final_usage && options.continuous_usage_stats == Some(true);
        let mut out = Vec::with_capacity(512);
        while out.is_empty() || out.len() < WRITE_BYTES && self.deltas.has_more_now() {
            let Some(delta) = self.deltas.next().await? else { continue };
            let usage = running_usage.then_some(self.deltas.usage);
            handle(delta, |delta| {
                if let Some(opening) = self.opening(&delta) {
                    self.write(&mut out, &[opening], usage, self.presenter.prompt_token_ids());
                }
                let choice = self.presenter.present(delta);
                self.write(&mut out, &[choice], usage, None);
            });
            if self.deltas.is_finished() {
                if final_usage {
                    self.write(&mut out, &[], Some(self.deltas.usage), None);
                }
                out.extend_from_slice(sse::DONE_EVENT);
                break;
            }
        }
        Ok(out.into())
    }

    fn opening(&self, delta: &Delta) -> Option<P::Choice> {
        delta.start.as_ref().and_then(|_| self.presenter.opening(delta.choice))
    }

    fn write(
        &self,
        out: &mut Vec<u8>,
        choices: &[P::Choice],
        usage: Option<Usage>,
        prompt: Option<&[u32]>,
    ) {
        out.extend_from_slice(b"data: ");
        let chunk = self.envelope(P::CHUNK_OBJECT, choices, usage, prompt);
        serde_json::to_writer(&mut *out, &chunk).expect("responses have only string keys");
        out.extend_from_slice(b"\n\n");
    }

    fn envelope<'a>(
        &'a self,
        object: &'a str,
        choices: &'a [P::Choice],
        usage: Option<Usage>,
        prompt_token_ids: Option<&'a [u32]>,
    ) -> Envelope<'a, P::Choice> {
        let model = &self.deltas.model.names[0];
        Envelope {
            id: &self.id,
            object,
            created: self.created,
            model,
            choices,
            usage,
            prompt_token_ids,
        }
    }
}
