//! The response that chat and completions have in common: an envelope around a list of choices.
//!
//! A whole response is made of the same chunks as a stream, merged, so the two cannot differ.

use plimsoll_protocol::{ApiError, sse};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::dialect::Payload;
use crate::dialect::fields::BodyFields;
use crate::dialect::generate::ResponseEncoder;
use crate::dialect::identity::ResponseIdentity;
use crate::inference::{FinishReason, GenerationEvent, GenerationUsage, ServedModel};

/// What differs between the choices of chat and those of completions.
pub trait ChoiceFormat: Send + 'static {
    /// One entry of `choices`, in a chunk or in a whole response.
    type ChoiceJson: Serialize + Default + Send + 'static;
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// A chunk that comes before the one for `event`.
    fn opening(&mut self, _event: &GenerationEvent) -> Option<Self::ChoiceJson> {
        None
    }

    /// The prompt's tokens, where they go in the envelope and not in the choice.
    fn prompt_token_ids(&self) -> Option<&[u32]> {
        None
    }

    fn chunk(&mut self, event: GenerationEvent) -> Self::ChoiceJson;

    fn merge(whole: &mut Self::ChoiceJson, chunk: Self::ChoiceJson);
}

pub struct EnvelopeEncoder<F: ChoiceFormat> {
    format: F,
    id: String,
    created: u64,
    model: String,
    usage_at_end: bool,
    usage_in_each_chunk: bool,
    /// The choices of a whole response, so far.
    choices: Vec<F::ChoiceJson>,
}

#[derive(Deserialize, Default)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: &'a [C],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<UsageField>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

impl<F: ChoiceFormat> EnvelopeEncoder<F> {
    pub fn new(
        model: &ServedModel,
        fields: &BodyFields,
        identity: &ResponseIdentity,
        format: F,
    ) -> Result<Self, ApiError> {
        let options: StreamOptions = fields.get("stream_options")?.unwrap_or_default();
        let usage_at_end = options.include_usage == Some(true);
        Ok(Self {
            format,
            id: identity.response_id(F::ID_PREFIX),
            created: identity.created,
            model: model.names[0].clone(),
            usage_at_end,
            usage_in_each_chunk: usage_at_end && options.continuous_usage_stats == Some(true),
            choices: Vec::new(),
        })
    }

    fn chunk<'a>(
        &'a self,
        choices: &'a [F::ChoiceJson],
        usage: Option<GenerationUsage>,
    ) -> Envelope<'a, F::ChoiceJson> {
        Envelope {
            id: &self.id,
            object: F::CHUNK_OBJECT,
            created: self.created,
            model: &self.model,
            choices,
            usage: usage.map(UsageField::from),
            prompt_token_ids: None,
        }
    }
}

impl<F: ChoiceFormat> ResponseEncoder for EnvelopeEncoder<F> {
    fn write_event(&mut self, event: GenerationEvent, out: &mut Vec<u8>) {
        let usage = self.usage_in_each_chunk.then_some(event.usage);
        if let Some(opening) = self.format.opening(&event) {
            let prompt_token_ids = self.format.prompt_token_ids();
            write_data(out, &Envelope { prompt_token_ids, ..self.chunk(&[opening], usage) });
        }
        let choice = self.format.chunk(event);
        write_data(out, &self.chunk(&[choice], usage));
    }

    fn write_end(&mut self, usage: GenerationUsage, out: &mut Vec<u8>) {
        if self.usage_at_end {
            write_data(out, &self.chunk(&[], Some(usage)));
        }
        out.extend_from_slice(sse::DONE_EVENT);
    }

    fn write_error(&mut self, error: &ApiError, out: &mut Vec<u8>) {
        out.extend_from_slice(&error.event());
    }

    fn accumulate(&mut self, event: GenerationEvent) {
        let whole = entry_at(&mut self.choices, event.choice);
        if let Some(opening) = self.format.opening(&event) {
            F::merge(whole, opening);
        }
        F::merge(whole, self.format.chunk(event));
    }

    fn into_whole(self, usage: GenerationUsage) -> Payload {
        Payload::json(&Envelope {
            object: F::OBJECT,
            prompt_token_ids: self.format.prompt_token_ids(),
            ..self.chunk(&self.choices, Some(usage))
        })
    }
}

fn write_data(out: &mut Vec<u8>, data: &impl Serialize) {
    out.extend_from_slice(b"data: ");
    serde_json::to_writer(&mut *out, data).expect("responses have only string keys");
    out.extend_from_slice(b"\n\n");
}

/// Grows `entries` as needed, since choices start in any order.
pub fn entry_at<T: Default>(entries: &mut Vec<T>, choice: usize) -> &mut T {
    if entries.len() <= choice {
        entries.resize_with(choice + 1, T::default);
    }
    &mut entries[choice]
}

/// Merges an optional field of a chunk into the same field of the whole.
pub fn merge_field<T>(whole: &mut Option<T>, chunk: Option<T>, extend: impl FnOnce(&mut T, T)) {
    match (whole.as_mut(), chunk) {
        (Some(whole), Some(chunk)) => extend(whole, chunk),
        (None, chunk) => *whole = chunk,
        (Some(_), None) => {}
    }
}

/// Appends `more`, which is moved and not copied if `text` is empty.
pub fn append_text(text: &mut String, more: String) {
    if text.is_empty() { *text = more } else { text.push_str(&more) }
}

/// The fields of a choice that say why it ended.
#[derive(Serialize, Default)]
pub struct FinishFields {
    finish_reason: Option<&'static str>,
    /// The stop string or stop token that the request gave, if one ended the choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Value>,
}

impl FinishFields {
    /// `stopped` is the `finish_reason` of a choice that the token limit did not cut off.
    pub fn new(reason: FinishReason, stopped: &'static str) -> Self {
        let (finish_reason, stop_reason) = match reason {
            FinishReason::Complete => (stopped, None),
            FinishReason::StopString(string) => (stopped, Some(string.into())),
            FinishReason::StopToken(token) => (stopped, Some(token.into())),
            FinishReason::Length => ("length", None),
        };
        Self { finish_reason: Some(finish_reason), stop_reason }
    }
}

#[derive(Serialize)]
struct UsageField {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
}

#[derive(Serialize)]
struct PromptTokensDetails {
    cached_tokens: usize,
}

impl From<GenerationUsage> for UsageField {
    fn from(usage: GenerationUsage) -> Self {
        Self {
            prompt_tokens: usage.prompt,
            completion_tokens: usage.output,
            total_tokens: usage.prompt + usage.output,
            prompt_tokens_details: PromptTokensDetails { cached_tokens: usage.cached },
        }
    }
}
