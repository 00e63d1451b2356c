//! Decides how a request's tool calls are read from the answer, and whether a grammar enforces them.

use plimsoll_protocol::ApiError;
use serde_json::{Map, Value, json};

use super::errors::{Wording, abbreviate, unsupported};
use super::request::{ToolChoice, ToolOptions};
use crate::output::CallParser;
use crate::text::{CallFormat, ChatTemplate, ToolGrammar, ToolSchema};

#[derive(Default)]
pub struct ToolPlan {
    /// `None` if the model may not call.
    pub parser: Option<CallParser>,
    /// `None` if the model writes freely.
    pub grammar: Option<ToolGrammar>,
}

impl ToolPlan {
    /// `has_shape` says that the request also gives an `OutputShape` for answers that are not
    /// calls, so a grammar is needed in any case.
    pub fn new(
        template: &ChatTemplate,
        options: ToolOptions,
        has_shape: bool,
        wording: &Wording,
    ) -> Result<Self, ApiError> {
        let ToolOptions { mut functions, choice, single_call } = options;
        let (field, tools) = (wording.tool_choice, wording.tools);
        let optional = choice == ToolChoice::Auto;
        if choice == ToolChoice::Never || optional && functions.is_empty() {
            return Ok(Self::default());
        }
        if functions.is_empty() {
            return Err(ApiError::invalid(field, format!("`{field}` needs `{tools}`.")));
        }
        if let ToolChoice::Named(name) = &choice {
            functions.retain(|function| function.name == *name);
            if functions.is_empty() {
                let message = format!("`{field}` names `{name}`, which is not in `{tools}`.");
                return Err(ApiError::invalid(field, abbreviate(message)));
            }
        }
        let format = match template.calls.format {
            Some(format) => format,
            None if optional => return Err(unknown_format(wording)),
            // The grammar makes the model write this format, whichever it was trained on.
            None => CallFormat::Llama,
        };

        let parallel = !single_call && !matches!(choice, ToolChoice::Named(_));
        let names = functions.iter().map(|function| function.name.clone()).collect();
        let enforced = !optional || has_shape || functions.iter().any(|function| function.strict);
        let grammar = enforced.then(|| {
            let tools = functions.into_iter().map(|function| {
                let binding = !optional || function.strict;
                let schema = (binding || has_shape).then(|| arguments_schema(function.parameters));
                ToolSchema { name: function.name, schema, binding }
            });
            ToolGrammar { format, tools: tools.collect(), optional, parallel }
        });
        Ok(Self { parser: Some(CallParser::new(format, names, parallel)), grammar })
    }
}

fn unknown_format(wording: &Wording) -> ApiError {
    let (field, others) = (wording.tool_choice, wording.explicit_tool_choices);
    let what = format!("`{field}: \"auto\"` for this model's format of tool calls; use {others}");
    unsupported(field, &what)
}

fn arguments_schema(parameters: Option<Map<String, Value>>) -> Value {
    let mut schema = parameters.unwrap_or_default();
    schema.entry("type").or_insert("object".into());
    // By the convention of tool APIs, a schema that lists no properties means no arguments.
    let lists_none = schema.get("properties").is_some_and(|listed| *listed == json!({}));
    if schema.len() == 1 || lists_none {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema.into()
}
