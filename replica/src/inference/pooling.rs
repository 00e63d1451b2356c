//! Embedding and reranking, which give one vector or one score for each text.

use plimsoll_protocol::ApiError;

use super::errors::Wording;
use super::model::ServedModel;
use super::prompt::PromptTokenizer;
use super::request::{PromptInput, TokenizeOptions};
use crate::engine::Pooler;
use crate::text::Encoded;

pub const MAX_POOLING_INPUTS: usize = 2048;

/// Texts that have been checked and tokenised, and are ready to be queued.
pub struct PoolingPlan(Vec<Encoded>);

impl PoolingPlan {
    pub fn embed(
        model: &ServedModel,
        inputs: Vec<PromptInput>,
        options: TokenizeOptions,
        wording: &Wording,
    ) -> Result<Self, ApiError> {
        let tokenizer = PromptTokenizer::new(model, options, 0, wording);
        let encode = |input| {
            let input = match input {
                PromptInput::Text(text) if model.lower_case => {
                    PromptInput::Text(text.to_lowercase())
                }
                other => other,
            };
            Ok(Encoded { ids: tokenizer.tokens(input)?, type_ids: Vec::new() })
        };
        inputs.into_iter().map(encode).collect::<Result<_, _>>().map(Self)
    }

    pub fn rerank(
        model: &ServedModel,
        query: &str,
        documents: &[String],
        options: TokenizeOptions,
        wording: &Wording,
    ) -> Result<Self, ApiError> {
        PromptTokenizer::new(model, options, 0, wording).pairs(query, documents).map(Self)
    }

    pub fn prompt_tokens(&self) -> usize {
        self.0.iter().map(|input| input.ids.len()).sum()
    }

    /// For each input, its embedding or its one logit.
    pub async fn run(self, pooler: &Pooler) -> Result<Vec<Vec<f32>>, ApiError> {
        pooler.encode(self.0).await
    }
}

/// Each document's index and score, best first, from a reranker's outputs.
pub fn rank(outputs: &[Vec<f32>], sigmoid: bool) -> Vec<(usize, f32)> {
    let score = |logit: f32| if sigmoid { 1.0 / (1.0 + (-logit).exp()) } else { logit };
    let mut ranked: Vec<_> = outputs.iter().map(|output| score(output[0])).enumerate().collect();
    ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    ranked
}
