//! The codec of `/v1/embeddings`.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use plimsoll_protocol::ApiError;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::pooling::{MAX_INLINE_RESULTS, UNSUPPORTED, usage};
use super::prompts::{TruncationSide, prompts, tokenize_options};
use crate::dialect::fields::BodyFields;
use crate::dialect::identity::ResponseIdentity;
use crate::dialect::{BodyBytes, Payload, read_body};
use crate::inference::unsupported;
use crate::inference::{MAX_POOLING_INPUTS, PoolingPlan, ServedModel, Wording};

const WORDING: Wording = Wording { input: "input", ..super::WORDING };

struct EmbeddingOptions {
    format: EncodingFormat,
    dimensions: Option<usize>,
}

#[derive(Deserialize, Clone, Copy)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    Float,
    Base64,
}

#[derive(Serialize)]
struct EmbeddingList {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    data: Vec<EmbeddingEntry>,
    usage: Value,
}

#[derive(Serialize)]
struct EmbeddingEntry {
    index: usize,
    object: &'static str,
    embedding: EncodedVector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum EncodedVector {
    Float(Vec<f32>),
    Base64(String),
}

pub async fn respond(model: &Arc<ServedModel>, body: impl BodyBytes) -> Result<Payload, ApiError> {
    let (plan, options) = read_body(model, body, decode).await?;
    let (name, usage) = (model.names[0].clone(), usage(plan.prompt_tokens()));
    let vectors = plan.run(model.embedder()?).await?;
    if options.dimensions.is_some_and(|asked| asked != vectors[0].len()) {
        let what = format!("`dimensions` other than the model's {}", vectors[0].len());
        return Err(unsupported("dimensions", &what));
    }
    let is_large = vectors.len() > MAX_INLINE_RESULTS;
    let encoding = move || encode(name, usage, vectors, options.format);
    Ok(model.text_workers.run_if(is_large, encoding).await)
}

fn decode(
    model: &ServedModel,
    fields: &BodyFields,
) -> Result<(PoolingPlan, EmbeddingOptions), ApiError> {
    model.embedder()?;
    fields.refuse(UNSUPPORTED)?;
    fields.refuse(&[("use_activation", "true")])?;
    if fields.raw("endianness") == Some(r#""big""#) {
        return Err(unsupported("endianness", "big-endian embeddings"));
    }
    let options = EmbeddingOptions {
        format: fields.get("encoding_format")?.unwrap_or(EncodingFormat::Float),
        dimensions: fields.get("dimensions")?,
    };
    let tokenization = tokenize_options(model, fields, TruncationSide::Right)?;
    let inputs = prompts(fields, WORDING.input, MAX_POOLING_INPUTS)?;
    Ok((PoolingPlan::embed(model, inputs, tokenization, &WORDING)?, options))
}

fn encode(model: String, usage: Value, vectors: Vec<Vec<f32>>, format: EncodingFormat) -> Payload {
    let data = vectors.into_iter().enumerate().map(|(index, vector)| {
        let embedding = match format {
            EncodingFormat::Float => EncodedVector::Float(vector),
            EncodingFormat::Base64 => {
                let bytes: Vec<_> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
                EncodedVector::Base64(BASE64_STANDARD.encode(bytes))
            }
        };
        EmbeddingEntry { index, object: "embedding", embedding }
    });
    let identity = ResponseIdentity::new();
    let (id, created, data) = (identity.response_id("embd-"), identity.created, data.collect());
    Payload::json(&EmbeddingList { id, object: "list", created, model, data, usage })
}
