//! `response_format` and vLLM's `structured_outputs`, and the compiling of their grammars.

use std::sync::Arc;

use plimsoll_protocol::ApiError;
use plimsoll_settings::ByteSize;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Model;
use super::fields::{Fields, brief, unsupported_field};
use crate::text::{Grammar, Shape, ToolGrammar};

const MAX_SOURCE_BYTES: usize = 256 << 10;
const FORMAT: &str = "response_format";
const STRUCTURED: &str = "structured_outputs";

#[derive(Deserialize)]
struct ResponseFormat {
    #[serde(rename = "type")]
    kind: String,
    json_schema: Option<NamedSchema>,
    /// Where llama.cpp's clients put it.
    schema: Option<Value>,
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StructuredOutputs {
    json: Option<Value>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
    json_object: Option<bool>,
    /// Always so.
    #[serde(rename = "disable_any_whitespace")]
    _fixed_whitespace: Option<bool>,
}

/// Everything that a request demands of its output's form.
pub struct Constraint {
    answer: Option<Shape>,
    calls: Option<ToolGrammar>,
    /// The field to blame if it does not compile.
    field: &'static str,
    /// As [`crate::text::Grammars::compile`] takes it.
    pub reasoning: Option<bool>,
}

impl Constraint {
    pub fn read(fields: &Fields, mut calls: Option<ToolGrammar>) -> Result<Option<Self>, ApiError> {
        let must_call = calls.as_ref().is_some_and(|calls| !calls.optional);
        let (field, answer) = match (response_format(fields)?, structured_outputs(fields)?) {
            (Some(_), Some(_)) => {
                let message = format!("Give `{FORMAT}` or `{STRUCTURED}`, not both.");
                return Err(ApiError::invalid(STRUCTURED, message));
            }
            (Some(shape), None) if !must_call => (FORMAT, Some(shape)),
            (None, Some(shape)) if !must_call => (STRUCTURED, Some(shape)),
            _ if calls.is_some() => ("tools", None),
            _ => return Ok(None),
        };
        if let Some(calls) = &mut calls {
            limit_tools(calls)?;
        }
        if fields.raw("allowed_token_ids").is_some() {
            return Err(unsupported_field(field, &format!("`{field}` with `allowed_token_ids`")));
        }
        Ok(Some(Self { answer, calls, field, reasoning: None }))
    }

    pub fn is_asked_for(fields: &Fields) -> Result<bool, ApiError> {
        let format = fields.get::<ResponseFormat>(FORMAT)?;
        Ok(format.is_some_and(|format| format.kind != "text") || fields.raw(STRUCTURED).is_some())
    }

    pub async fn compile(self, model: &Arc<Model>) -> Result<Grammar, ApiError> {
        let shared = model.clone();
        let compiling = move || {
            let compiled = shared.grammars()?.compile(self.answer, self.calls, self.reasoning);
            compiled.map_err(|reason| {
                let message = format!("`{}` cannot be enforced: {reason}", self.field);
                ApiError::invalid(self.field, brief(message))
            })
        };
        model.grammar_workers.run(compiling).await
    }
}

fn response_format(fields: &Fields) -> Result<Option<Shape>, ApiError> {
    check_size(fields, FORMAT)?;
    let Some(format) = fields.get::<ResponseFormat>(FORMAT)? else { return Ok(None) };
    match (format.kind.as_str(), format.json_schema.map(|named| named.schema).or(format.schema)) {
        ("text", _) => Ok(None),
        ("json_object", None) => Ok(Some(any_object())),
        ("json_object", Some(schema)) if schema == json!({}) => Ok(Some(any_object())),
        ("json_object" | "json_schema", Some(schema)) => Ok(Some(Shape::Json(schema))),
        ("json_schema", None) => {
            Err(ApiError::invalid(FORMAT, format!("`{FORMAT}.json_schema` is required.")))
        }
        (other, _) => Err(unsupported_field(FORMAT, &format!("a `{FORMAT}` of type `{other}`"))),
    }
}

fn structured_outputs(fields: &Fields) -> Result<Option<Shape>, ApiError> {
    check_size(fields, STRUCTURED)?;
    let Some(asked) = fields.get::<StructuredOutputs>(STRUCTURED)? else { return Ok(None) };
    let schema = match asked.json {
        Some(Value::String(text)) => Some(serde_json::from_str(&text).map_err(|error| {
            ApiError::invalid(STRUCTURED, format!("`{STRUCTURED}.json` is not JSON: {error}"))
        })?),
        schema => schema,
    };
    let shapes = [
        schema.map(Shape::Json),
        asked.regex.map(Shape::Regex),
        asked.choice.filter(|choices| !choices.is_empty()).map(Shape::Choice),
        asked.grammar.map(Shape::Lark),
        asked.json_object.filter(|&on| on).map(|_| any_object()),
    ];
    let mut shapes = shapes.into_iter().flatten();
    match (shapes.next(), shapes.next()) {
        (Some(shape), None) => Ok(Some(shape)),
        _ => Err(ApiError::invalid(
            STRUCTURED,
            format!("`{STRUCTURED}` needs one of json, regex, choice, grammar and json_object."),
        )),
    }
}

fn any_object() -> Shape {
    Shape::Json(json!({"type": "object"}))
}

fn check_size(fields: &Fields, name: &str) -> Result<(), ApiError> {
    match fields.raw(name) {
        Some(raw) if raw.len() > MAX_SOURCE_BYTES => Err(too_large(name)),
        _ => Ok(()),
    }
}

/// Only binding schemas can be too large. The others are given up when all together are.
fn limit_tools(calls: &mut ToolGrammar) -> Result<(), ApiError> {
    let fit = |calls: &ToolGrammar| {
        let schemas = calls.tools.iter().filter_map(|tool| tool.schema.as_ref());
        let names: usize = calls.tools.iter().map(|tool| tool.name.len()).sum();
        names + schemas.map(|schema| schema.to_string().len()).sum::<usize>() <= MAX_SOURCE_BYTES
    };
    if !fit(calls) {
        calls.tools.iter_mut().filter(|tool| !tool.binding).for_each(|tool| tool.schema = None);
    }
    if fit(calls) { Ok(()) } else { Err(too_large("tools")) }
}

fn too_large(name: &str) -> ApiError {
    let limit = ByteSize(MAX_SOURCE_BYTES);
    ApiError::invalid(name, format!("`{name}` is over {limit}, too large to enforce."))
}
