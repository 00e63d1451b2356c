//! The members of a response object that are known before the model runs. Most repeat the request.

use std::collections::BTreeMap;

use plimsoll_protocol::ApiError;
use serde::{Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::dialect::fields::BodyFields;
use crate::inference::ServedModel;

/// Each value is kept as text, which is small. It is not the request's own text, since a line break
/// in that would end an event's data.
pub struct RequestEcho(Vec<(&'static str, Box<RawValue>)>);

impl RequestEcho {
    /// `offered` says which of the request's tools the model was told of. Only those are listed.
    pub fn new(
        model: &ServedModel,
        fields: &BodyFields,
        id: &str,
        created: u64,
        offered: &[bool],
    ) -> Result<Self, ApiError> {
        let tools = fields.get::<Vec<Value>>("tools")?.into_iter().flatten().zip(offered);
        let tools = tools.filter_map(|(tool, offered)| offered.then_some(tool));
        let metadata: BTreeMap<String, String> = fields.get("metadata")?.unwrap_or_default();
        let mut text: Value = fields.get("text")?.filter(Value::is_object).unwrap_or_default();
        if text["format"].is_null() {
            text["format"] = json!({"type": "text"});
        }
        let mut members = vec![
            ("id", json!(id)),
            ("object", json!("response")),
            ("created_at", json!(created)),
            ("model", json!(model.names[0])),
            ("background", json!(false)),
            ("error", Value::Null),
            ("metadata", json!(metadata)),
            ("parallel_tool_calls", json!(fields.flag("parallel_tool_calls", true)?)),
            ("text", text),
            ("tool_choice", fields.get("tool_choice")?.unwrap_or(json!("auto"))),
            ("tools", tools.collect()),
            // A prompt that is too long is refused, whatever the request allows.
            ("truncation", json!("disabled")),
        ];
        for name in [
            "instructions",
            "previous_response_id",
            "prompt_cache_key",
            "safety_identifier",
            "user",
        ] {
            members.push((name, fields.get::<String>(name)?.into()));
        }
        for name in ["max_output_tokens", "max_tool_calls", "top_logprobs"] {
            members.push((name, fields.get::<u64>(name)?.into()));
        }
        for name in ["temperature", "top_p"] {
            members.push((name, fields.get::<f64>(name)?.into()));
        }
        members.push(("reasoning", fields.get("reasoning")?.unwrap_or_default()));
        let raw = |value: Value| to_raw_value(&value).expect("a value can be serialised");
        Ok(Self(members.into_iter().map(|(name, value)| (name, raw(value))).collect()))
    }
}

impl Serialize for RequestEcho {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}
