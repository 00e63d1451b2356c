//! OpenAI's chat API, `/v1/chat/completions`. A stream is continued by giving the text so far to
//! the next upstream as the start of an assistant message.

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::choices::{ChoicesApi, ChoicesDialect};
use super::continuation::{ContinuableDialect, EditableRequest};
use crate::engine::EngineProfile;

pub const CHAT: ChoicesDialect<ChatApi> = ChoicesDialect(ChatApi);

pub struct ChatApi;

impl ChoicesApi for ChatApi {
    fn prompt_count(&self, _input: &[u8]) -> usize {
        1
    }
}

impl ContinuableDialect for ChatApi {
    fn token_limit(&self, request: &EditableRequest) -> Option<u64> {
        request.get("max_completion_tokens").or(request.get("max_tokens"))
    }

    fn empty_output(&self) -> (&'static str, Value) {
        ("delta", json!({}))
    }

    fn append_text(&self, request: &mut EditableRequest, text: &str) -> Option<()> {
        let mut messages: Vec<Box<RawValue>> = request.get("messages")?;
        let mut last = json!({"role": "assistant", "content": ""});
        if request.get("continue_final_message") == Some(true) {
            last = serde_json::from_str(messages.pop()?.get()).ok()?;
        }
        last["content"] = format!("{}{text}", last["content"].as_str()?).into();
        messages.push(to_raw_value(&last).ok()?);
        request.set("messages", messages);
        request.set("continue_final_message", true);
        request.set("add_generation_prompt", false);
        Some(())
    }

    fn adapt_for_tokenize(&self, request: &mut EditableRequest, engine: &EngineProfile) {
        if let Some(template_variables) = engine.template_variables {
            let variables = template_variables(&|key| request.get(key));
            request.set("chat_template_kwargs", variables);
        }
    }
}
