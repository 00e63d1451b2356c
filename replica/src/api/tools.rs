//! `tools` and `tool_choice`: what the model is told, how it is held to a call, and how one is read.

use plimsoll_protocol::ApiError;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::{Fields, brief, unsupported_field};
use super::structured::Constraint;
use crate::output::CallParser;
use crate::text::{CallFormat, ChatTemplate, ToolGrammar, ToolSchema};

pub const MAX_TOOLS: usize = 512;
const CHOICE: &str = "tool_choice";

#[derive(Deserialize)]
struct Tool {
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

/// A request in which the model may or must call tools.
pub struct ToolUse {
    format: CallFormat,
    names: std::sync::Arc<[String]>,
    /// `None` if the model writes freely.
    pub grammar: Option<ToolGrammar>,
    pub parallel: bool,
    /// The request named the tool. Its answer then finishes with `stop`, as at OpenAI.
    pub named: bool,
}

impl ToolUse {
    pub fn read(fields: &Fields, template: &ChatTemplate) -> Result<Option<Self>, ApiError> {
        let tools = fields.list::<Tool>("tools", MAX_TOOLS)?;
        let mut functions: Vec<_> = tools.into_iter().map(|tool| tool.function).collect();
        let choice = fields.get::<Value>(CHOICE)?.unwrap_or_else(|| "auto".into());
        let optional = choice == "auto";
        if choice == "none" || optional && functions.is_empty() {
            return Ok(None);
        }
        if functions.is_empty() {
            return Err(ApiError::invalid(CHOICE, format!("`{CHOICE}` needs `tools`.")));
        }
        let named = !optional && choice != "required";
        if named {
            let name = choice["function"]["name"].as_str().ok_or_else(|| {
                let forms = r#""none", "auto", "required" or {"type": "function", "function": {"name": ...}}"#;
                ApiError::invalid(CHOICE, format!("`{CHOICE}` must be {forms}."))
            })?;
            functions.retain(|function| function.name == name);
            if functions.is_empty() {
                let message = brief(format!("`{CHOICE}` names `{name}`, which is not in `tools`."));
                return Err(ApiError::invalid(CHOICE, message));
            }
        }
        let format = match template.calls.format {
            Some(format) => format,
            None if optional => {
                let what = "`tool_choice: \"auto\"` for this model's format of tool calls; use \
                            \"required\", \"none\" or a named tool";
                return Err(unsupported_field(CHOICE, what));
            }
            None => CallFormat::Llama,
        };

        let parallel = fields.flag("parallel_tool_calls", true)? && !named;
        let shaped = Constraint::is_asked_for(fields)?;
        let enforced = !optional || shaped || functions.iter().any(Function::is_strict);
        let names = functions.iter().map(|function| function.name.clone()).collect();
        let grammar = enforced.then(|| {
            let tools = functions.into_iter().map(|function| {
                let binding = !optional || function.is_strict();
                let schema = (binding || shaped).then(|| arguments_schema(function.parameters));
                ToolSchema { name: function.name, schema, binding }
            });
            ToolGrammar { format, tools: tools.collect(), optional, parallel }
        });
        Ok(Some(Self { format, names, grammar, parallel, named }))
    }

    pub fn parser(&self) -> CallParser {
        CallParser::new(self.format, self.names.clone())
    }
}

impl Function {
    fn is_strict(&self) -> bool {
        self.strict == Some(true)
    }
}

fn arguments_schema(parameters: Option<Map<String, Value>>) -> Value {
    let mut schema = parameters.unwrap_or_default();
    schema.entry("type").or_insert("object".into());
    // OpenAI reads these as a function that takes no arguments.
    let lists_none = schema.get("properties").is_some_and(|listed| *listed == json!({}));
    if schema.len() == 1 || lists_none {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema.into()
}
