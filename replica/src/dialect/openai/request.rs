//! Decodes the request fields that chat and completions have in common.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};

use plimsoll_protocol::ApiError;

use super::prompts::{TruncationSide, tokenize_options};
use super::structured::output_shape;
use crate::dialect::fields::BodyFields;
use crate::inference::{GenerationInput, GenerationRequest, OutputOptions, SamplingParams};
use crate::inference::{MAX_CHOICES, MAX_STOP_STRINGS, MAX_STOP_TOKENS};
use crate::inference::{ServedModel, StopConditions, Wording};

/// Fields that vLLM or OpenAI honours and the replica does not, each with its neutral value.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("bad_words", ""),
    ("best_of", "1"),
    ("ec_transfer_params", ""),
    ("guided_choice", ""),
    ("guided_grammar", ""),
    ("guided_json", ""),
    ("guided_regex", ""),
    ("kv_transfer_params", ""),
    ("length_penalty", "1"),
    ("logits_processors", ""),
    ("logprob_token_ids", ""),
    ("media_io_kwargs", ""),
    ("mm_processor_kwargs", ""),
    ("prompt_embeds", ""),
    ("prompt_logprobs", ""),
    ("repetition_detection", ""),
    ("return_prompt_text", ""),
    ("return_token_offsets", ""),
    ("return_weight_versions", ""),
    ("stream_interval", "1"),
    ("structural_tag", ""),
    ("suffix", ""),
    ("use_beam_search", ""),
    ("vllm_xargs", ""),
    ("watermarking", ""),
];

const REASONING_BUDGET: &str = "thinking_token_budget";

/// Leaves the token limit and the log-probabilities unset, as the two routes spell them differently.
pub fn decode_common(
    model: &ServedModel,
    fields: &BodyFields,
    input: GenerationInput,
    mut wording: Wording,
) -> Result<GenerationRequest, ApiError> {
    let shape = output_shape(fields)?.map(|(field, shape)| {
        wording.shape = field;
        shape
    });
    let choices_per_prompt = fields.in_range(wording.choices, 1..=MAX_CHOICES)?.unwrap_or(1);
    fields.refuse(UNSUPPORTED)?;
    // Only a chat's answer is read as reasoning.
    if matches!(input, GenerationInput::Prompts(_)) {
        fields.refuse(&[(REASONING_BUDGET, "-1")])?;
    }
    Ok(GenerationRequest {
        input,
        choices_per_prompt,
        shape,
        stop: stop_conditions(fields, &wording)?,
        sampling: sampling(fields, &wording)?,
        tokenization: tokenize_options(model, fields, TruncationSide::Left)?,
        cache_salt: fields.get("cache_salt")?.unwrap_or_default(),
        output: OutputOptions {
            stream: fields.flag("stream", false)?,
            echo: fields.flag("echo", false)?,
            prompt_tokens: fields.flag("return_token_ids", false)?,
            include_stop: fields.flag("include_stop_str_in_output", false)?,
            keep_special_tokens: !fields.flag("skip_special_tokens", true)?,
            ..OutputOptions::default()
        },
        wording,
    })
}

fn stop_conditions(fields: &BodyFields, wording: &Wording) -> Result<StopConditions, ApiError> {
    Ok(StopConditions {
        strings: fields.strings(wording.stop_strings, MAX_STOP_STRINGS)?,
        tokens: fields.list(wording.stop_tokens, MAX_STOP_TOKENS)?,
        min_tokens: fields.get(wording.min_tokens)?.unwrap_or(0),
        ignore_eos: fields.flag("ignore_eos", false)?,
        // In vLLM, -1 asks for no budget.
        max_reasoning_tokens: (fields.in_range::<i64>(REASONING_BUDGET, -1..)?)
            .and_then(|tokens| tokens.try_into().ok()),
        ..StopConditions::default()
    })
}

fn sampling(fields: &BodyFields, wording: &Wording) -> Result<SamplingParams, ApiError> {
    let biases: BTreeMap<u32, f32> = fields.get(wording.logit_bias)?.unwrap_or_default();
    Ok(SamplingParams {
        // Both -1 and 0 turn top-k off, and so does a value larger than any vocabulary.
        top_k: fields.in_range::<i64>("top_k", -1..)?.map(|top_k| top_k.try_into().unwrap_or(0)),
        top_p: fields.in_range("top_p", (Excluded(0.0), Included(1.0)))?,
        repetition_penalty: fields.in_range("repetition_penalty", 0.001..=1000.0)?,
        temperature: fields.in_range("temperature", 0.0..=2.0)?,
        min_p: fields.in_range("min_p", 0.0..=1.0)?,
        frequency_penalty: fields.in_range("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        presence_penalty: fields.in_range("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        logit_bias: biases.into_iter().collect(),
        // In vLLM, -1 asks for no seed.
        seed: fields.get::<i64>("seed")?.filter(|&seed| seed != -1).map(i64::cast_unsigned),
        allowed_tokens: fields.get(wording.allowed_tokens)?,
    })
}
