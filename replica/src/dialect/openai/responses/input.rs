//! Decodes `input`: a string, or a list of items.

use plimsoll_protocol::{ApiError, stored};
use serde_json::{Map, Value};

use super::WORDING;
use super::item_json::{decode_reasoning, id_prefix};
use crate::dialect::fields::BodyFields;
use crate::inference::{MAX_MESSAGES, unsupported};
use crate::store::{Item, ItemKind, Role, ToolKind, ToolName};

const FIELD: &str = WORDING.input;

pub enum InputItem {
    Given(Item),
    /// The id of an item of a stored response.
    Reference(String),
}

/// An item that has no id gets one from `response_id`.
pub fn decode(fields: &BodyFields, response_id: &str) -> Result<Vec<InputItem>, ApiError> {
    let objects = if fields.raw(FIELD).is_some_and(|raw| raw.starts_with('"')) {
        let members = [("role", "user".into()), ("content", fields.require(FIELD)?)];
        vec![members.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()]
    } else {
        fields.list(FIELD, MAX_MESSAGES)?
    };
    let read = |(index, members)| ItemReader { index, members }.read(response_id);
    objects.into_iter().enumerate().map(read).collect()
}

/// Takes the members out of one item. Errors say which item it is.
struct ItemReader {
    index: usize,
    members: Map<String, Value>,
}

impl ItemReader {
    fn read(mut self, response_id: &str) -> Result<InputItem, ApiError> {
        let is_reference = self.members.contains_key("id") && !self.members.contains_key("role");
        let implied = if is_reference { "item_reference" } else { "message" };
        let (kind, text) = match self.optional("type")?.as_deref().unwrap_or(implied) {
            "item_reference" => return self.required("id").map(InputItem::Reference),
            "message" => (ItemKind::Message(self.role()?), self.required_text("content")?),
            "reasoning" => (ItemKind::Reasoning, self.reasoning()?),
            "function_call" => (self.call(ToolKind::Function)?, self.required("arguments")?),
            "custom_tool_call" => (self.call(ToolKind::Custom)?, self.required("input")?),
            "function_call_output" => self.call_output(ToolKind::Function)?,
            "custom_tool_call_output" => self.call_output(ToolKind::Custom)?,
            other => {
                let what = format!("`{other}` items, as in `{FIELD}[{}]`", self.index);
                return Err(unsupported(FIELD, &what));
            }
        };
        let id = self.optional("id")?.unwrap_or_else(|| {
            stored::item_id(id_prefix(&kind), response_id, format_args!("i{}", self.index))
        });
        Ok(InputItem::Given(Item { id, kind, text }))
    }

    fn role(&mut self) -> Result<Role, ApiError> {
        serde_json::from_value(self.take("role"))
            .map_err(|_| self.invalid("role", "must be system, developer, user or assistant"))
    }

    /// A client may send back any of three forms, of which the summary says least.
    fn reasoning(&mut self) -> Result<String, ApiError> {
        if let Some(text) = self.text("content")?.filter(|text| !text.is_empty()) {
            return Ok(text);
        }
        let key = "encrypted_content";
        let summary = self.text("summary")?.unwrap_or_default();
        let Some(encoded) = self.optional(key)? else { return Ok(summary) };
        let text = decode_reasoning(&encoded).or(Some(summary).filter(|text| !text.is_empty()));
        text.ok_or_else(|| {
            self.invalid(key, "was not written by Plimsoll").with_code("invalid_encrypted_content")
        })
    }

    fn call(&mut self, kind: ToolKind) -> Result<ItemKind, ApiError> {
        let tool =
            ToolName { namespace: self.optional("namespace")?, name: self.required("name")? };
        Ok(ItemKind::Call { call_id: self.required("call_id")?, kind, tool })
    }

    fn call_output(&mut self, kind: ToolKind) -> Result<(ItemKind, String), ApiError> {
        let call_id = self.optional("call_id")?;
        Ok((ItemKind::CallOutput { call_id, kind }, self.required_text("output")?))
    }

    /// Reads a string, or joins a list of parts as the chat route does.
    fn text(&mut self, key: &str) -> Result<Option<String>, ApiError> {
        let parts = match self.take(key) {
            Value::Null => return Ok(None),
            Value::String(text) => return Ok(Some(text)),
            Value::Array(parts) => parts,
            _ => return Err(self.invalid(key, "must be a string or a list of parts")),
        };
        let texts = parts.iter().enumerate().map(|(at, part)| {
            let member = match part["type"].as_str().unwrap_or("text") {
                "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => "text",
                "refusal" => "refusal",
                other => {
                    let path = format!("{FIELD}[{}].{key}[{at}]", self.index);
                    return Err(unsupported(FIELD, &format!("`{other}` content, as in `{path}`")));
                }
            };
            let missing = || self.invalid(&format!("{key}[{at}].{member}"), "must be a string");
            part[member].as_str().ok_or_else(missing)
        });
        Ok(Some(texts.collect::<Result<Vec<_>, _>>()?.join("\n")))
    }

    fn required_text(&mut self, key: &str) -> Result<String, ApiError> {
        self.text(key)?.ok_or_else(|| self.invalid(key, "is required"))
    }

    fn optional(&mut self, key: &str) -> Result<Option<String>, ApiError> {
        serde_json::from_value(self.take(key)).map_err(|_| self.invalid(key, "must be a string"))
    }

    fn required(&mut self, key: &str) -> Result<String, ApiError> {
        self.optional(key)?.ok_or_else(|| self.invalid(key, "is required"))
    }

    fn take(&mut self, key: &str) -> Value {
        self.members.get_mut(key).map(Value::take).unwrap_or_default()
    }

    fn invalid(&self, key: &str, problem: &str) -> ApiError {
        ApiError::invalid(FIELD, format!("`{FIELD}[{}].{key}` {problem}.", self.index))
    }
}
