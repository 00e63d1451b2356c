//! The content of a request's messages: a string, or a list of typed blocks.

use std::fmt::Display;

use plimsoll_protocol::ApiError;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::tools::ToolTarget;
use crate::inference::{abbreviate, unsupported};

/// Keys that cannot change the output, such as `cache_control`, are ignored.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum InputBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
        signature: Option<String>,
    },
    RedactedThinking,
    ToolUse {
        id: String,
        name: String,
        input: Map<String, Value>,
    },
    ToolResult(ToolResult),
    /// In a result, it loads a deferred tool.
    ToolReference {
        tool_name: String,
    },
    ToolAddition {
        tool: ToolTarget,
    },
    ToolRemoval {
        tool: ToolTarget,
    },
    #[serde(other)]
    Unsupported,
}

#[derive(Deserialize)]
pub struct ToolResult {
    pub tool_use_id: String,
    #[serde(default)]
    pub content: Value,
    pub is_error: Option<bool>,
    pub status: Option<ResultStatus>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum ResultStatus {
    Completed,
    Failed,
}

/// A place in the request, for errors to name. It is written as Anthropic does: `messages.2.content.0`.
#[derive(Clone, Copy)]
pub enum BodyPath<'a> {
    Field(&'static str),
    Index(&'a BodyPath<'a>, usize),
    Key(&'a BodyPath<'a>, &'a str),
}

impl BodyPath<'_> {
    fn field(&self) -> &'static str {
        match self {
            Self::Field(field) => field,
            Self::Index(parent, _) | Self::Key(parent, _) => parent.field(),
        }
    }

    /// `what` completes a sentence whose subject is this place.
    pub fn invalid(&self, what: impl Display) -> ApiError {
        ApiError::invalid(self.field(), abbreviate(format!("`{self}` {what}.")))
    }

    /// The message starts with this place and the `type` found there. On that, Claude Code takes a
    /// refused image out of its history, where it would otherwise fail every later turn.
    pub fn unsupported(&self, things: &str, kind: &str) -> ApiError {
        let error = unsupported(self.field(), &format!("{things} of type `{kind}`"));
        ApiError { message: abbreviate(format!("{self}.{kind}: {error}")), ..error }
    }
}

impl Display for BodyPath<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Field(field) => f.write_str(field),
            Self::Index(parent, index) => write!(f, "{parent}.{index}"),
            Self::Key(parent, key) => write!(f, "{parent}.{key}"),
        }
    }
}

/// Gives `visit` each block of `content`, which is at `path`. A string is one block of text.
pub fn for_each_block(
    content: Value,
    path: &BodyPath,
    mut visit: impl FnMut(InputBlock, &BodyPath) -> Result<(), ApiError>,
) -> Result<(), ApiError> {
    let blocks = match content {
        Value::Null => return Ok(()),
        Value::String(text) => return visit(InputBlock::Text { text }, path),
        Value::Array(blocks) => blocks,
        _ => return Err(path.invalid("must be a string or a list of blocks")),
    };
    for (index, block) in blocks.into_iter().enumerate() {
        let path = BodyPath::Index(path, index);
        let kind = block["type"].as_str().ok_or_else(|| path.invalid("needs a `type`"))?.to_owned();
        match serde_json::from_value(block) {
            Ok(InputBlock::Unsupported) => return Err(path.unsupported("blocks", &kind)),
            Ok(block) => visit(block, &path)?,
            Err(error) => return Err(path.invalid(format!("is not valid: {error}"))),
        }
    }
    Ok(())
}
