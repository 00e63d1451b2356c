//! The responses to `GET /v1/models` and `GET /v1/models/ID`. Anthropic's clients use the same
//! routes, so an entry also has the fields that they read.

use plimsoll_protocol::ApiError;
use serde_json::{Value, json};

use crate::dialect::Payload;
use crate::inference::ServedModel;

pub fn list_models(model: &ServedModel) -> Payload {
    let entries: Vec<_> = model.names.iter().map(|name| entry(model, name)).collect();
    Payload::json(&json!({"object": "list", "data": entries}))
}

pub fn retrieve_model(model: &ServedModel, id: &str) -> Result<Payload, ApiError> {
    model.check_name(id.to_owned())?;
    Ok(Payload::json(&entry(model, id)))
}

fn entry(model: &ServedModel, name: &str) -> Value {
    let loaded_at = jiff::Timestamp::from_second(model.loaded_at.cast_signed()).unwrap_or_default();
    json!({
        "id": name,
        "object": "model",
        "created": model.loaded_at,
        "owned_by": "plimsoll",
        "root": model.checkpoint,
        "parent": null,
        "max_model_len": model.max_tokens(),
        "type": "model",
        "display_name": name,
        "created_at": loaded_at.to_string(),
        "lifecycle": "active",
        "max_input_tokens": model.max_tokens(),
    })
}
