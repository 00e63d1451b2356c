//! Whether the model reasons, what the client sees of that, and what comes back on later turns.
//!
//! A signature proves nothing here, since a client may write its own history as it likes. It carries
//! the reasoning that the client asked not to see, so that the next prompt can repeat it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use plimsoll_protocol::ApiError;
use serde::Deserialize;
use serde_json::Value;

use super::content::BodyPath;
use crate::dialect::fields::BodyFields;
use crate::text::TemplateMessage;

/// Tells our signatures from other providers'. It is `plimsoll1` in base64, so a whole one is too.
const SIGNATURE_PREFIX: &str = "cGxpbXNvbGwx";

#[derive(Clone, Copy, PartialEq)]
pub enum Thinking {
    /// The model is asked not to reason. If it does, that is shown.
    Unset,
    /// The model is asked not to reason. If it does, that is dropped.
    Disabled,
    Shown,
    /// Thinking blocks have a signature and no text.
    Omitted,
}

#[derive(Deserialize)]
struct ThinkingField {
    #[serde(rename = "type")]
    kind: ThinkingKind,
    display: Option<ThinkingDisplay>,
    budget_tokens: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ThinkingKind {
    Enabled,
    Adaptive,
    Disabled,
}

/// The last two ask for short notes in place of the reasoning, and the models write none.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ThinkingDisplay {
    Summarized,
    Omitted,
    Updates,
    Titles,
}

#[derive(Deserialize)]
struct ContextManagement {
    #[serde(default)]
    edits: Vec<ContextEdit>,
}

#[derive(Deserialize)]
struct ContextEdit {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    keep: Value,
}

impl Thinking {
    pub fn read(fields: &BodyFields) -> Result<Self, ApiError> {
        Ok(match fields.get("thinking")? {
            None => Self::Unset,
            Some(ThinkingField { kind: ThinkingKind::Disabled, .. }) => Self::Disabled,
            Some(ThinkingField { display: None | Some(ThinkingDisplay::Summarized), .. }) => {
                Self::Shown
            }
            Some(_) => Self::Omitted,
        })
    }

    pub fn is_on(self) -> bool {
        matches!(self, Self::Shown | Self::Omitted)
    }
}

/// The most tokens that the model may reason for.
pub fn budget(fields: &BodyFields) -> Result<Option<usize>, ApiError> {
    Ok(fields.get::<ThinkingField>("thinking")?.and_then(|thinking| thinking.budget_tokens))
}

/// The signature of a block whose text leaves out `hidden`.
pub fn signature(hidden: &str) -> String {
    format!("{SIGNATURE_PREFIX}{}", BASE64_STANDARD.encode(hidden))
}

/// The reasoning in a signature, unless another provider wrote it.
pub fn hidden_in(signature: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(signature.strip_prefix(SIGNATURE_PREFIX)?).ok()?).ok()
}

/// Applies `context_management`, of whose edits only the clearing of old thinking is supported.
pub fn clear_old(fields: &BodyFields, messages: &mut [TemplateMessage]) -> Result<(), ApiError> {
    const FIELD: &str = "context_management";
    let edits = fields.get::<ContextManagement>(FIELD)?.map(|it| it.edits).unwrap_or_default();
    let (path, mut kept) = (BodyPath::Field(FIELD), u64::MAX);
    for ContextEdit { kind, keep } in edits {
        if !kind.starts_with("clear_thinking_") {
            return Err(path.unsupported("edits", &kind));
        }
        if !(keep.is_null() || keep == "all" || keep["type"] == "all") {
            let turns = keep["value"].as_u64();
            kept = kept.min(turns.ok_or_else(|| path.invalid("has a `keep` that is not valid"))?);
        }
    }
    // A turn is all that the assistant does between two messages of the user's.
    let turns = messages.rsplit_mut(|message| message["role"] == "user");
    let reasoned = turns.filter(|turn| turn.iter().any(|it| it.contains_key("reasoning_content")));
    for message in reasoned.skip(kept.try_into().unwrap_or(usize::MAX)).flatten() {
        message.remove("reasoning_content");
    }
    Ok(())
}
