//! Decodes `response_format` and vLLM's `structured_outputs` to the shape of an answer.

use plimsoll_protocol::ApiError;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::dialect::fields::BodyFields;
use crate::inference::{MAX_GRAMMAR_SOURCE_BYTES, grammar_too_large, unsupported};
use crate::text::OutputShape;

const FORMAT: &str = super::WORDING.shape;
const STRUCTURED: &str = "structured_outputs";

#[derive(Deserialize)]
pub struct ResponseFormat {
    #[serde(rename = "type")]
    kind: String,
    json_schema: Option<NamedSchema>,
    /// The Responses API and llama.cpp's clients put the schema here.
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
    /// Accepted and ignored, since generated JSON always has fixed whitespace.
    #[serde(rename = "disable_any_whitespace")]
    _fixed_whitespace: Option<bool>,
}

/// The shape that the request asks for, and the field that holds it.
pub fn output_shape(fields: &BodyFields) -> Result<Option<(&'static str, OutputShape)>, ApiError> {
    match (response_format(fields)?, structured_outputs(fields)?) {
        (Some(_), Some(_)) => {
            let message = format!("Give `{FORMAT}` or `{STRUCTURED}`, not both.");
            Err(ApiError::invalid(STRUCTURED, message))
        }
        (Some(shape), None) => Ok(Some((FORMAT, shape))),
        (None, shape) => Ok(shape.map(|shape| (STRUCTURED, shape))),
    }
}

fn response_format(fields: &BodyFields) -> Result<Option<OutputShape>, ApiError> {
    check_size(fields, FORMAT)?;
    let format = fields.get::<ResponseFormat>(FORMAT)?;
    format.map_or(Ok(None), |format| format.shape(FORMAT, "json_schema"))
}

impl ResponseFormat {
    /// Errors name the format as `field`, and the place for its schema as `schema_key`.
    pub fn shape(self, field: &str, schema_key: &str) -> Result<Option<OutputShape>, ApiError> {
        match (self.kind.as_str(), self.json_schema.map(|named| named.schema).or(self.schema)) {
            ("text", _) => Ok(None),
            ("json_object", None) => Ok(Some(any_object())),
            ("json_object", Some(schema)) if schema == json!({}) => Ok(Some(any_object())),
            ("json_object" | "json_schema", Some(schema)) => Ok(Some(OutputShape::Json(schema))),
            ("json_schema", None) => {
                Err(ApiError::invalid(field, format!("`{field}.{schema_key}` is required.")))
            }
            (other, _) => Err(unsupported(field, &format!("a `{field}` of type `{other}`"))),
        }
    }
}

fn structured_outputs(fields: &BodyFields) -> Result<Option<OutputShape>, ApiError> {
    check_size(fields, STRUCTURED)?;
    let Some(asked) = fields.get::<StructuredOutputs>(STRUCTURED)? else { return Ok(None) };
    let schema = match asked.json {
        Some(Value::String(text)) => Some(serde_json::from_str(&text).map_err(|error| {
            ApiError::invalid(STRUCTURED, format!("`{STRUCTURED}.json` is not JSON: {error}"))
        })?),
        schema => schema,
    };
    let shapes = [
        schema.map(OutputShape::Json),
        asked.regex.map(OutputShape::Regex),
        asked.choice.filter(|choices| !choices.is_empty()).map(OutputShape::Choice),
        asked.grammar.map(OutputShape::Lark),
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

fn any_object() -> OutputShape {
    OutputShape::Json(json!({"type": "object"}))
}

pub fn check_size(fields: &BodyFields, name: &str) -> Result<(), ApiError> {
    match fields.raw(name) {
        Some(raw) if raw.len() > MAX_GRAMMAR_SOURCE_BYTES => Err(grammar_too_large(name)),
        _ => Ok(()),
    }
}
