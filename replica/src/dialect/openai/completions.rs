//! The codec of `/v1/completions`.

use std::sync::Arc;

use plimsoll_protocol::ApiError;
use serde::Serialize;

use super::WORDING;
use super::envelope::{ChoiceFormat, EnvelopeEncoder, FinishFields};
use super::envelope::{append_text, entry_at, merge_field};
use super::logprobs::{CompletionLogprobs, TokenFormatter};
use super::prompts::prompts;
use super::request::decode_common;
use crate::dialect::context::DecodeContext;
use crate::dialect::fields::BodyFields;
use crate::inference::{GenerationEvent, GenerationInput, GenerationRequest, ServedModel};
use crate::inference::{MAX_SEQUENCES, MAX_TOP_LOGPROBS};
use crate::output::OutputPart;

const DEFAULT_MAX_TOKENS: usize = 16;

pub fn decode(
    model: &ServedModel,
    fields: &BodyFields,
    context: &mut DecodeContext,
) -> Result<(GenerationRequest, EnvelopeEncoder<CompletionFormat>), ApiError> {
    let echo = fields.flag("echo", false)?;
    // With `echo`, a request for no tokens still has an answer: the prompt, and its scores.
    let max_tokens = fields.in_range(WORDING.max_tokens, usize::from(!echo)..)?;
    let logprobs = fields.in_range("logprobs", 0..=MAX_TOP_LOGPROBS)?;
    let input = GenerationInput::Prompts(prompts(fields, WORDING.input, MAX_SEQUENCES)?);
    let mut request = decode_common(model, fields, input, WORDING)?;
    request.stop.max_tokens = max_tokens;
    request.stop.default_max_tokens = Some(DEFAULT_MAX_TOKENS);
    request.output.logprobs = logprobs;
    request.output.prompt_logprobs = echo && logprobs.is_some();
    let format = CompletionFormat {
        formatter: TokenFormatter::new(model, fields)?,
        has_logprobs: logprobs.is_some(),
        has_token_ids: request.output.prompt_tokens,
        offsets: Vec::new(),
    };
    Ok((request, EnvelopeEncoder::new(model, fields, context.identity(), format)?))
}

pub struct CompletionFormat {
    formatter: TokenFormatter,
    has_logprobs: bool,
    has_token_ids: bool,
    /// For each choice, the characters in the tokens that its log-probabilities list so far.
    offsets: Vec<usize>,
}

#[derive(Serialize, Default)]
pub struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    #[serde(flatten)]
    finish: FinishFields,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Arc<[u32]>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

impl ChoiceFormat for CompletionFormat {
    type ChoiceJson = CompletionChoice;
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn chunk(&mut self, event: GenerationEvent) -> CompletionChoice {
        let offset = entry_at(&mut self.offsets, event.choice);
        let mut choice = CompletionChoice {
            index: event.choice,
            logprobs: self.has_logprobs.then(|| CompletionLogprobs::new(&self.formatter)),
            finish: event.end.map(|end| FinishFields::new(end.reason, "stop")).unwrap_or_default(),
            token_ids: event.token.filter(|_| self.has_token_ids).map(|token| vec![token]),
            ..CompletionChoice::default()
        };
        if let Some(start) = event.start {
            choice.text = start.echo.to_owned();
            choice.prompt_token_ids = start.prompt_tokens.filter(|_| self.has_token_ids).cloned();
            if let (Some(logprobs), Some(tokens), Some(scores)) =
                (&mut choice.logprobs, start.prompt_tokens, start.prompt_logprobs)
            {
                let scores = std::iter::once(None).chain(scores.into_iter().map(Some));
                for (&token, scores) in tokens.iter().zip(scores) {
                    logprobs.add(offset, token, scores);
                }
            }
        }
        if let (Some(logprobs), Some(token)) = (&mut choice.logprobs, event.token) {
            logprobs.add(offset, token, event.logprobs);
        }
        // Only a chat's output is parsed, so every part is text.
        for part in event.parts {
            if let OutputPart::Text(text) = part {
                append_text(&mut choice.text, text);
            }
        }
        choice
    }

    fn merge(whole: &mut CompletionChoice, chunk: CompletionChoice) {
        whole.text += &chunk.text;
        merge_field(&mut whole.logprobs, chunk.logprobs, CompletionLogprobs::extend);
        merge_field(&mut whole.token_ids, chunk.token_ids, Vec::extend);
        whole.prompt_token_ids = whole.prompt_token_ids.take().or(chunk.prompt_token_ids);
        (whole.index, whole.finish) = (chunk.index, chunk.finish);
    }
}
