//! Groups an answer's parts into content blocks, as the events that start, extend and stop them.
//! A whole response is those events added up, so it cannot differ from a stream.

use serde::ser::Error;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::thinking::signature;
use crate::dialect::identity::ResponseIdentity;
use crate::output::OutputPart;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
        signature: String,
    },
    ToolUse {
        id: String,
        name: String,
        #[serde(serialize_with = "write_input")]
        input: String,
    },
}

#[derive(Serialize)]
#[serde(tag = "type")]
pub enum BlockDelta {
    #[serde(rename = "text_delta")]
    Text { text: String },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: String },
    #[serde(rename = "signature_delta")]
    Signature { signature: String },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: String },
}

/// An event's fields, less its `type`.
#[derive(Serialize)]
#[serde(untagged)]
pub enum BlockEvent {
    Start { index: usize, content_block: OutputBlock },
    Delta { index: usize, delta: BlockDelta },
    Stop { index: usize },
}

#[derive(Clone, Copy, PartialEq)]
enum BlockKind {
    Text,
    Thinking,
    ToolUse,
}

pub struct BlockSplitter {
    identity: ResponseIdentity,
    omits_thinking: bool,
    open: Option<BlockKind>,
    /// The index of the open block, or else of the next.
    index: usize,
    /// What the open block's end needs: the reasoning that is omitted, or a call's arguments.
    held: String,
    /// Some call's arguments were not a JSON object.
    pub has_broken_call: bool,
}

impl BlockSplitter {
    pub fn new(identity: ResponseIdentity, omits_thinking: bool) -> Self {
        let held = String::new();
        Self { identity, omits_thinking, open: None, index: 0, held, has_broken_call: false }
    }

    pub fn push(&mut self, part: OutputPart, emit: &mut impl FnMut(BlockEvent)) {
        let delta = match part {
            OutputPart::Text(text) => {
                if self.open != Some(BlockKind::Text) {
                    self.start(BlockKind::Text, OutputBlock::Text { text: String::new() }, emit);
                }
                BlockDelta::Text { text }
            }
            OutputPart::Reasoning(mut thinking) => {
                if self.open != Some(BlockKind::Thinking) {
                    let (thinking, signature) = Default::default();
                    let block = OutputBlock::Thinking { thinking, signature };
                    self.start(BlockKind::Thinking, block, emit);
                }
                // The empty delta still tells the client and the proxy that the model is at work.
                if self.omits_thinking {
                    self.held += &std::mem::take(&mut thinking);
                }
                BlockDelta::Thinking { thinking }
            }
            OutputPart::CallStart { index, name } => {
                let (id, input) = (self.identity.call_id(0, index), String::new());
                let block = OutputBlock::ToolUse { id, name, input };
                return self.start(BlockKind::ToolUse, block, emit);
            }
            OutputPart::CallArguments { json, .. } => {
                self.held += &json;
                BlockDelta::Input { partial_json: json }
            }
        };
        emit(BlockEvent::Delta { index: self.index, delta });
    }

    fn start(&mut self, kind: BlockKind, block: OutputBlock, emit: &mut impl FnMut(BlockEvent)) {
        self.stop(emit);
        self.open = Some(kind);
        emit(BlockEvent::Start { index: self.index, content_block: block });
    }

    /// Ends the open block, if there is one.
    pub fn stop(&mut self, emit: &mut impl FnMut(BlockEvent)) {
        let Some(kind) = self.open.take() else { return };
        let (index, held) = (self.index, std::mem::take(&mut self.held));
        match kind {
            BlockKind::Text => {}
            BlockKind::Thinking => {
                let delta = BlockDelta::Signature { signature: signature(&held) };
                emit(BlockEvent::Delta { index, delta });
            }
            BlockKind::ToolUse => self.has_broken_call |= !held.is_empty() && !is_object(&held),
        }
        emit(BlockEvent::Stop { index });
        self.index += 1;
    }
}

impl BlockEvent {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Start { .. } => "content_block_start",
            Self::Delta { .. } => "content_block_delta",
            Self::Stop { .. } => "content_block_stop",
        }
    }

    pub fn add_to(self, content: &mut Vec<OutputBlock>) {
        use {BlockDelta as Delta, OutputBlock as Block};
        match self {
            Self::Start { content_block, .. } => content.push(content_block),
            Self::Delta { index, delta } => match (&mut content[index], delta) {
                (Block::Text { text: whole }, Delta::Text { text: more })
                | (Block::Thinking { thinking: whole, .. }, Delta::Thinking { thinking: more })
                | (
                    Block::Thinking { signature: whole, .. },
                    Delta::Signature { signature: more },
                )
                | (Block::ToolUse { input: whole, .. }, Delta::Input { partial_json: more }) => {
                    *whole += &more;
                }
                _ => unreachable!("a delta follows the start of its own block"),
            },
            Self::Stop { .. } => {}
        }
    }
}

fn is_object(arguments: &str) -> bool {
    serde_json::from_str::<Map<String, Value>>(arguments).is_ok()
}

/// An input must be an object. Arguments that are broken or cut off go inside one, since mending
/// them would give the client a call that the model did not write.
fn write_input<S: Serializer>(arguments: &str, serializer: S) -> Result<S::Ok, S::Error> {
    if arguments.is_empty() {
        Map::new().serialize(serializer)
    } else if is_object(arguments) {
        serde_json::from_str::<&RawValue>(arguments)
            .map_err(S::Error::custom)?
            .serialize(serializer)
    } else {
        json!({"INVALID_JSON": arguments}).serialize(serializer)
    }
}
