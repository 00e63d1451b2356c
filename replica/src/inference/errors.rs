//! Lets errors from planning speak in the terms of the client's API.

use plimsoll_protocol::ApiError;

/// How much of a client's own text an error may quote.
const MAX_MESSAGE_BYTES: usize = 400;

/// An API's names for the parts of a request. A codec supplies them, and errors quote them.
#[derive(Clone, Copy)]
pub struct Wording {
    /// The field that holds the prompts, messages, or texts to embed or rank.
    pub input: &'static str,
    pub query: &'static str,
    pub continue_final_message: &'static str,
    pub choices: &'static str,
    pub max_tokens: &'static str,
    pub min_tokens: &'static str,
    pub stop_strings: &'static str,
    pub stop_tokens: &'static str,
    pub logit_bias: &'static str,
    pub allowed_tokens: &'static str,
    /// The field that asks for structured output, such as a JSON schema.
    pub shape: &'static str,
    pub tools: &'static str,
    pub tool_choice: &'static str,
    /// The tool choices other than the automatic one, listed as a sentence would list them.
    pub explicit_tool_choices: &'static str,
    /// The error for a prompt that is too long. Clients match on its words, which differ by API.
    pub context_overflow: fn(ContextOverflow) -> ApiError,
}

pub struct ContextOverflow {
    pub field: &'static str,
    /// The model's context length.
    pub limit: usize,
    pub length: PromptLength,
}

pub enum PromptLength {
    /// The prompt alone is over the limit.
    Tokens(usize),
    /// The prompt fits, but the requested output does not fit after it.
    WithOutput { prompt: usize, output: usize },
    /// The text was tokenised only until it passed the limit.
    Uncounted { bytes: usize },
}

/// A 400 for a feature that the replica lacks. `what` completes "does not support".
pub fn unsupported(field: &str, what: &str) -> ApiError {
    let message = abbreviate(format!("This replica does not support {what}."));
    ApiError::invalid(field, message).with_code("unsupported_parameter")
}

/// Cuts the middle out of a message that quotes a long input.
pub fn abbreviate(mut message: String) -> String {
    if message.len() > MAX_MESSAGE_BYTES {
        let start = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
        let end = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
        message.replace_range(start..end, " ... ");
    }
    message
}
