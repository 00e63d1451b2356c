//! What the codecs of embeddings and of reranking have in common.

use serde_json::{Value, json};

/// Fields that vLLM honours on both routes and the replica does not, each with its neutral value.
pub const UNSUPPORTED: &[(&str, &str)] = &[
    ("chat_template_kwargs", ""),
    ("embed_dtype", "float32"),
    ("instruction", ""),
    ("max_tokens_per_doc", "0"),
    ("max_tokens_per_query", "0"),
    ("messages", ""),
    ("padding", "do_not_pad"),
    ("priority", "0"),
];

/// A response with more results than this is encoded on a worker thread.
pub const MAX_INLINE_RESULTS: usize = 8;

pub fn usage(prompt_tokens: usize) -> Value {
    json!({"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens})
}
