//! What the proxy asks the next vLLM before it asks for the rest of a stream.

use plimsoll_protocol::{json, sse};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::chunk::{self, Chunk, Field};
use super::log::PromptDigest;
use super::request::EditableBody;
use super::{Result, SideRequests, unfit};

pub const IGNORES_IDS: &str = "The next replica did not take the token ids as its prompt. vLLM does not if it is an older version, or if the request has images or audio.";
/// In vLLM's refusal of a `min_tokens` that is too large, the limit in force follows these words.
const LIMIT_FOLLOWS: &str = "less than or equal to max_tokens=";

pub struct NextUpstream<'a> {
    pub requests: &'a dyn SideRequests,
    pub path: &'a str,
    pub is_chat: bool,
    /// The client's request.
    pub body: EditableBody<'a>,
}

/// One generated token. The values are JSON.
pub struct Step {
    pub id: u32,
    pub text: Option<(Field, Vec<u8>)>,
    pub logprobs: Option<Vec<u8>>,
    /// Set if the token ends the output, as an end-of-sequence token does.
    pub stop_reason: Option<Value>,
}

impl NextUpstream<'_> {
    /// The ids of the client's prompt, as this upstream's template and tokenizer make them.
    pub async fn prompt_ids(&self) -> Result<Vec<u32>> {
        let body = if self.is_chat {
            self.body.clone().without("prompt").with("chat_template_kwargs", self.variables())
        } else if let Some(ids) = self.body.get_only("prompt") {
            return Ok(ids);
        } else {
            self.body.clone().with("prompt", self.body.get_only::<String>("prompt"))
        };
        self.ask("/tokenize", &body.to_bytes(), "tokens").await
    }

    /// The chat route passes `reasoning_effort` and `documents` to the template. `/tokenize` does not.
    fn variables(&self) -> serde_json::Map<String, Value> {
        let mut variables: serde_json::Map<_, _> =
            self.body.get("chat_template_kwargs").unwrap_or_default();
        if let Some(effort) = self.body.get::<String>("reasoning_effort") {
            variables.entry("enable_thinking").or_insert((effort != "none").into());
            variables.insert("reasoning_effort".into(), effort.into());
        }
        if let Some(documents) = self.body.get::<Vec<Value>>("documents") {
            variables.insert("documents".into(), documents.into());
        }
        variables
    }

    pub async fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        let body = json!({"model": self.model(), "prompt": text, "add_special_tokens": false});
        self.ask("/tokenize", body.to_string().as_bytes(), "tokens").await
    }

    pub async fn detokenize(&self, ids: &[u32]) -> Result<String> {
        let body = json!({"model": self.model(), "tokens": ids});
        self.ask("/detokenize", body.to_string().as_bytes(), "prompt").await
    }

    pub fn has_tools(&self) -> bool {
        self.is_chat && self.body.get::<Vec<IgnoredAny>>("tools").is_some_and(|it| !it.is_empty())
    }

    pub fn model(&self) -> Option<Value> {
        self.body.get("model")
    }

    /// The most tokens that the whole output may have. The server's defaults and caps count too,
    /// and only a refusal tells them.
    pub async fn token_limit(&self) -> Result<usize> {
        let body = self.body.clone().with("min_tokens", i32::MAX).to_bytes();
        let (_, refusal) = self.requests.post(self.path, &body).await?;
        let refusal = String::from_utf8_lossy(&refusal);
        let told = refusal
            .split_once(LIMIT_FOLLOWS)
            .and_then(|(_, rest)| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok());
        let asked = || self.body.get("max_completion_tokens").or(self.body.get("max_tokens"));
        told.or_else(asked).ok_or_else(|| {
            unfit("The next replica did not tell its limit on tokens, and the request has none.")
        })
    }

    /// Refuses if a penalty that the request leaves open has a default on the server, since it would
    /// start afresh. Only a response of the Responses API tells the defaults.
    pub async fn check_default_penalties(&self) -> Result<()> {
        let mut penalties = vec!["presence_penalty", "frequency_penalty"];
        penalties.retain(|name| self.body.get::<f64>(name).is_none());
        if penalties.is_empty() {
            return Ok(());
        }
        let body =
            json!({"model": self.model(), "input": "a", "max_output_tokens": 1, "store": false});
        // A model with no chat template cannot answer. The other requests show any real failure.
        let answer = self.requests.post("/v1/responses", body.to_string().as_bytes()).await;
        let (_, response) = answer.unwrap_or_default();
        let default = |name| json::member(&response, name).and_then(json::parse::<f64>);
        match penalties.into_iter().find(|&name| default(name).is_some_and(|it| it != 0.0)) {
            Some(name) => Err(unfit(&format!(
                "vLLM cannot continue a sampled stream under `{name}`, which the server sets by default."
            ))),
            None => Ok(()),
        }
    }

    /// The client's request, for at least `least` and at most `most` tokens after `ids`.
    pub fn request_after(&self, ids: &[u32], least: usize, most: usize) -> EditableBody<'_> {
        let body = self.body.clone().without("max_completion_tokens").with("max_tokens", most);
        let body = body.with("min_tokens", least.min(most)).with("return_token_ids", true);
        if self.is_chat {
            // This is how vLLM's prefill server hands a prompt to its decode server.
            body.with("kv_transfer_params", json!({"prompt_token_ids": ids}))
        } else {
            body.with("prompt", ids)
        }
    }

    /// Generates one token after `ids`. It is streamed, since streams have parsers of their own.
    pub async fn step(&self, ids: &[u32], least: usize, forced: Option<u32>) -> Result<Step> {
        let mut body = self.request_after(ids, least, 1).without("stop");
        if let Some(id) = forced {
            body = body.with("allowed_token_ids", [id]).without("stop_token_ids");
        }
        let (status, stream) = self.requests.post(self.path, &body.to_bytes()).await?;
        let chunks: Vec<_> = sse::events(&stream).filter_map(|it| Chunk::read(it, b"")).collect();
        let with_token = chunks
            .iter()
            .filter(|chunk| !chunk.is_abort())
            .find_map(|chunk| chunk::numbers(chunk.token_ids?).next().map(|id| (chunk, id)));
        let (chunk, id) = with_token.ok_or_else(|| {
            unfit(&format!(
                "The next replica answered {status}, with no token, when asked for one."
            ))
        })?;
        if chunks[0].prompt_ids.map(PromptDigest::of_list) != Some(PromptDigest::of(ids)) {
            return Err(unfit(IGNORES_IDS));
        }
        let stop_reason = || chunk.stop_reason.and_then(json::parse).unwrap_or_default();
        Ok(Step {
            id,
            text: chunk.texts().last().map(|(field, text)| (field, text.to_vec())),
            logprobs: chunk.logprobs.map(<[u8]>::to_vec),
            stop_reason: (chunk.finish_reason == Some(b"\"stop\"")).then(stop_reason),
        })
    }

    async fn ask<T: DeserializeOwned>(&self, path: &str, body: &[u8], field: &str) -> Result<T> {
        let (status, body) = self.requests.post(path, body).await?;
        let value = json::member(&body, field).and_then(json::parse);
        value.ok_or_else(|| {
            unfit(&format!("The next replica's {path} answered {status}, without `{field}`."))
        })
    }
}
