//! A tiny checkpoint with a tokenizer and a chat template, for `--random-weights`. Each byte is a
//! token, so answers are full of split characters, and each token depends on all before it.

use std::process::Command;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::Process;

const SPECIAL: [&str; 2] = ["<unk>", "</s>"];
const ADDED: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];

/// It opens the reasoning if it is asked to.
pub const TEMPLATE: &str = "{# <tool_call> #}{{ tools | length if tools }}\
    {% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}\
    assistant:{{ '<think>' if enable_thinking else '<think></think>' }}";

fn tokens() -> Vec<String> {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    bytes.chain(SPECIAL.into_iter().chain(ADDED).map(String::from)).collect()
}

/// A byte's id is its value.
pub fn token_id(token: &str) -> usize {
    tokens().iter().position(|known| known == token).unwrap()
}

pub fn tokenizer() -> Value {
    let added = SPECIAL.into_iter().chain(ADDED).map(|token| {
        json!({
            "id": token_id(token), "content": token, "special": SPECIAL.contains(&token),
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let vocabulary = Map::from_iter(tokens().into_iter().zip((0..).map(Value::from)));
    json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(added),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true},
    })
}

pub fn write(tokenizer: &Value, template: &str) -> TempDir {
    let mut config: Value = serde_json::from_str(include_str!("../tiny/config.json")).unwrap();
    config["vocab_size"] = tokens().len().into();
    config["eos_token_id"] = token_id("</s>").into();
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in [
        ("config.json", config.to_string()),
        ("tokenizer.json", tokenizer.to_string()),
        ("chat_template.jinja", template.to_owned()),
    ] {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    folder
}

pub fn command(folder: &TempDir) -> Command {
    let mut command = Process::command();
    command.args(["replica", "--listen", "0", "--device", "cpu", "--threads", "1"]);
    command.args(["--random-weights", "--served-model-name", "tiny", "--model"]).arg(folder.path());
    command
}
