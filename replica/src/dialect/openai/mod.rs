//! OpenAI's APIs, with the fields and routes that vLLM adds to them.

pub mod chat;
pub mod completions;
pub mod embeddings;
mod envelope;
mod logprobs;
pub mod models;
mod pooling;
mod prompts;
pub mod request;
pub mod rerank;
pub mod responses;
mod structured;
pub mod tokenize;

use plimsoll_protocol::ApiError;

use crate::inference::{ContextOverflow, PromptLength, Wording};

/// The field names of a completion. The other routes differ in `input`.
const WORDING: Wording = Wording {
    input: "prompt",
    query: "query",
    continue_final_message: "continue_final_message",
    choices: "n",
    max_tokens: "max_tokens",
    min_tokens: "min_tokens",
    stop_strings: "stop",
    stop_tokens: "stop_token_ids",
    logit_bias: "logit_bias",
    allowed_tokens: "allowed_token_ids",
    shape: "response_format",
    tools: "tools",
    tool_choice: "tool_choice",
    explicit_tool_choices: r#""required", "none" or a named tool"#,
    context_overflow,
};

/// The message begins as OpenAI's and vLLM's do, because programs match on those words.
fn context_overflow(ContextOverflow { field, limit, length }: ContextOverflow) -> ApiError {
    let length = match length {
        PromptLength::Tokens(tokens) => format!("{tokens} tokens"),
        PromptLength::WithOutput { prompt, output } => {
            format!("{prompt} tokens, and {output} more were requested")
        }
        PromptLength::Uncounted { bytes } => {
            format!("at least {} tokens ({bytes} bytes)", limit + 1)
        }
    };
    let message = format!(
        "This model's maximum context length is {limit} tokens. However, your prompt has {length}."
    );
    ApiError::invalid(field, message).with_code("context_length_exceeded")
}
