//! Combines an answer's shape and its tool calls into one grammar.

use std::sync::Arc;

use plimsoll_protocol::ApiError;
use plimsoll_settings::ByteSize;

use super::errors::{Wording, abbreviate};
use super::model::ServedModel;
use crate::text::{Grammar, OutputShape, ReasoningStart, ToolGrammar};

/// The limit on one shape's source, and on the tools' names and schemas together.
pub const MAX_GRAMMAR_SOURCE_BYTES: usize = 256 << 10;

/// The source of a request's grammar.
pub struct OutputConstraint {
    answer: Option<OutputShape>,
    calls: Option<ToolGrammar>,
    /// The field that an error names if the grammar cannot be enforced.
    pub field: &'static str,
}

impl OutputConstraint {
    /// `None` if the model writes freely.
    pub fn new(
        shape: Option<OutputShape>,
        mut calls: Option<ToolGrammar>,
        wording: &Wording,
    ) -> Result<Option<Self>, ApiError> {
        let must_call = calls.as_ref().is_some_and(|calls| !calls.optional);
        let answer = shape.filter(|_| !must_call);
        let field = match (&answer, &calls) {
            (Some(_), _) => wording.shape,
            (None, Some(_)) => wording.tools,
            (None, None) => return Ok(None),
        };
        if let Some(calls) = &mut calls {
            limit_tools(calls, wording)?;
        }
        Ok(Some(Self { answer, calls, field }))
    }

    pub async fn compile(
        self,
        model: &Arc<ServedModel>,
        reasoning: Option<ReasoningStart>,
    ) -> Result<Grammar, ApiError> {
        let shared = model.clone();
        let compiling = move || {
            let compiled = shared.grammar_compiler()?.compile(self.answer, self.calls, reasoning);
            compiled.map_err(|reason| {
                let message = format!("`{}` cannot be enforced: {reason}", self.field);
                ApiError::invalid(self.field, abbreviate(message))
            })
        };
        model.grammar_workers.run(compiling).await
    }
}

/// If the tools are too large, drops the schemas that are not binding before it refuses.
fn limit_tools(calls: &mut ToolGrammar, wording: &Wording) -> Result<(), ApiError> {
    let fit = |calls: &ToolGrammar| {
        let names = calls.tools.iter().map(|tool| tool.name.len());
        let schemas = calls.tools.iter().filter_map(|tool| tool.schema.as_ref());
        let bytes: usize = names.chain(schemas.map(|schema| schema.to_string().len())).sum();
        bytes <= MAX_GRAMMAR_SOURCE_BYTES
    };
    if !fit(calls) {
        calls.tools.iter_mut().filter(|tool| !tool.binding).for_each(|tool| tool.schema = None);
    }
    if fit(calls) { Ok(()) } else { Err(grammar_too_large(wording.tools)) }
}

pub fn grammar_too_large(field: &str) -> ApiError {
    let limit = ByteSize(MAX_GRAMMAR_SOURCE_BYTES);
    ApiError::invalid(field, format!("`{field}` is over {limit}, too large to enforce."))
}
