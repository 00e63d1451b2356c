//! A modelled replica's response in OpenAI's format, whole or streamed.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use axum::Json;
use axum::body::Body;
use axum::http::HeaderValue;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use plimsoll_protocol::resume::VERSION;
use plimsoll_protocol::{header, sse};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::realtime::GeneratedToken;
use super::resume;
use super::text::{self, OutputToken};

pub const MODEL: &str = "modelled";

pub struct ModelledResponse {
    load: Arc<AtomicI64>,
    tokens: UnboundedReceiver<GeneratedToken>,
    id: String,
    is_chat: bool,
    output: Vec<OutputToken>,
    produced: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
}

impl ModelledResponse {
    /// `tokens` paces the response, of whose `output` another replica has `produced` the start. It
    /// adds 1 to `load` until it is dropped.
    pub fn new(
        id: String,
        is_chat: bool,
        prompt_tokens: usize,
        output: Vec<OutputToken>,
        produced: usize,
        tokens: UnboundedReceiver<GeneratedToken>,
        load: Arc<AtomicI64>,
    ) -> Self {
        load.fetch_add(1, Relaxed);
        Self { load, tokens, id, is_chat, output, produced, prompt_tokens, cached_tokens: 0 }
    }

    pub async fn into_whole(mut self) -> Response {
        let mut text = String::new();
        while let Some(word) = self.next_word().await {
            text.push_str(&word);
        }
        Json(self.object(false, Some(&text), true)).into_response()
    }

    pub fn into_stream(self, with_usage: bool, with_resume_points: bool) -> Response {
        let events = futures::stream::unfold(self, move |mut this| async move {
            let word = this.next_word().await?;
            let mut events =
                format!("data: {}\n\n", this.object(true, Some(&word), false)).into_bytes();
            if this.is_finished() {
                if with_usage {
                    events
                        .extend(sse::encode(this.object(true, None, true).to_string().as_bytes()));
                }
                events.extend(sse::DONE_EVENT);
            }
            if with_resume_points {
                let id = (this.produced == 1).then_some(&*this.id);
                resume::write_point(this.output[this.produced - 1], id, &mut events);
            }
            Some((Ok::<_, Infallible>(events), this))
        });
        let mut response =
            ([(CONTENT_TYPE, sse::CONTENT_TYPE)], Body::from_stream(events)).into_response();
        if with_resume_points {
            response.headers_mut().insert(header::RESUMABLE, HeaderValue::from_static(VERSION));
        }
        response
    }

    async fn next_word(&mut self) -> Option<String> {
        self.cached_tokens = self.tokens.recv().await?.cached_prompt_tokens.min(self.prompt_tokens);
        self.produced += 1;
        Some(text::spell(self.output[self.produced - 1].piece))
    }

    fn is_finished(&self) -> bool {
        self.produced == self.output.len()
    }

    fn object(&self, is_chunk: bool, text: Option<&str>, with_usage: bool) -> Value {
        let (kind, field, content) = match (self.is_chat, is_chunk) {
            (false, _) => ("text_completion", "text", json!(text)),
            (true, true) if self.produced > 1 => {
                ("chat.completion.chunk", "delta", json!({"content": text}))
            }
            (true, true) => {
                ("chat.completion.chunk", "delta", json!({"role": "assistant", "content": text}))
            }
            (true, false) => {
                ("chat.completion", "message", json!({"role": "assistant", "content": text}))
            }
        };
        let choice = text.map(|_| json!({"index": 0, field: content, "finish_reason": self.is_finished().then_some("length")}));
        let mut object = json!({"id": self.id, "object": kind, "created": 0, "model": MODEL, "choices": choice.as_slice()});
        if with_usage {
            object["usage"] = json!({
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.produced,
                "total_tokens": self.prompt_tokens + self.produced,
                "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            });
        }
        object
    }
}

impl Drop for ModelledResponse {
    fn drop(&mut self) {
        self.load.fetch_sub(1, Relaxed);
    }
}
