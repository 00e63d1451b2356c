//! Between text and tokens: the tokenizer, the chat template and output grammars.

mod call_style;
mod files;
mod grammar;
mod jinja;
mod schema;
mod system_role;
mod template;
mod tokenizer;
mod tokenizer_files;
mod vocabulary;

pub use files::{GenerationDefaults, TextFiles};
pub use grammar::{GRAMMAR_STACK_BYTES, Grammar, GrammarCompiler};
pub use grammar::{OutputShape, ToolGrammar, ToolSchema};
pub use jinja::python_json;
pub use schema::MAX_PATTERN_BYTES;
pub use system_role::SystemRole;
pub use template::{ChatTemplate, RenderError, TemplateInput, TemplateMessage, template_message};
pub use tokenizer::{Encoded, Tokenizer, Truncation};
pub use vocabulary::Vocabulary;

/// What models write around their reasoning, and around a tool call in the Hermes format.
pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";
pub const CALL_OPEN: &str = "<tool_call>";
pub const CALL_CLOSE: &str = "</tool_call>";

/// Where the reasoning of an answer starts. An answer that cannot have any has `None` for this.
#[derive(Debug, Clone, Copy)]
pub enum ReasoningStart {
    /// The model may open its reasoning, or answer at once.
    Optional,
    /// The prompt ends inside the reasoning.
    InPrompt,
}

/// How a model writes a tool call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": .., "arguments": ..}</tool_call>`, after any text. Qwen uses it too.
    Hermes,
    /// `{"name": .., "parameters": ..}` as the whole answer, with `;` between calls.
    Llama,
}
