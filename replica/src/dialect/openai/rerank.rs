//! The codec of `/v1/rerank`, in the shape that vLLM serves.

use std::sync::Arc;

use plimsoll_protocol::ApiError;
use serde_json::{Value, json};

use super::pooling::{MAX_INLINE_RESULTS, UNSUPPORTED, usage};
use super::prompts::{TruncationSide, tokenize_options};
use crate::dialect::fields::BodyFields;
use crate::dialect::identity::ResponseIdentity;
use crate::dialect::{BodyBytes, Payload, parse_body};
use crate::inference::{MAX_POOLING_INPUTS, PoolingPlan, ServedModel, Wording, rank};

const WORDING: Wording = Wording { input: "documents", ..super::WORDING };

struct RerankOptions {
    top_n: usize,
    sigmoid: bool,
    /// Kept if the results are to repeat them.
    documents: Option<Vec<String>>,
}

pub async fn respond(model: &Arc<ServedModel>, body: impl BodyBytes) -> Result<Payload, ApiError> {
    // Even a small body needs a worker thread, since its query is tokenised once for each document.
    let shared = model.clone();
    let decoding = move || decode(&shared, &parse_body(&shared, body.as_ref())?);
    let (plan, options) = model.text_workers.run(decoding).await?;
    let (name, usage) = (model.names[0].clone(), usage(plan.prompt_tokens()));
    let outputs = plan.run(model.reranker()?).await?;
    let is_large = outputs.len() > MAX_INLINE_RESULTS;
    let encoding = move || {
        let (id, results) =
            (ResponseIdentity::new().response_id("rerank-"), results(&outputs, &options));
        Payload::json(&json!({"id": id, "model": name, "usage": usage, "results": results}))
    };
    Ok(model.text_workers.run_if(is_large, encoding).await)
}

fn decode(
    model: &ServedModel,
    fields: &BodyFields,
) -> Result<(PoolingPlan, RerankOptions), ApiError> {
    let reranker = model.reranker()?;
    fields.refuse(UNSUPPORTED)?;
    let query: String = fields.require(WORDING.query)?;
    let documents = fields.strings(WORDING.input, MAX_POOLING_INPUTS)?;
    if documents.is_empty() {
        return Err(ApiError::invalid(WORDING.input, "`documents` must have at least one text."));
    }
    let tokenization = tokenize_options(model, fields, TruncationSide::Right)?;
    let plan = PoolingPlan::rerank(model, &query, &documents, tokenization, &WORDING)?;
    let options = RerankOptions {
        top_n: fields.get("top_n")?.filter(|&top_n| top_n > 0).unwrap_or(usize::MAX),
        sigmoid: reranker.sigmoid && fields.flag("use_activation", true)?,
        documents: fields.flag("return_documents", true)?.then_some(documents),
    };
    Ok((plan, options))
}

fn results(outputs: &[Vec<f32>], options: &RerankOptions) -> Vec<Value> {
    let best = rank(outputs, options.sigmoid).into_iter().take(options.top_n);
    let results = best.map(|(index, score)| {
        let mut result = json!({"index": index, "relevance_score": score});
        if let Some(documents) = &options.documents {
            result["document"] = json!({"text": documents[index]});
        }
        result
    });
    results.collect()
}
