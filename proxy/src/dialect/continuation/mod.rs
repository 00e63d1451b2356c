//! Turns a broken stream into a request for the rest of it.
//!
//! The text already sent moves into the prompt, except for an overlap that the next upstream writes
//! again and [`Splice`] removes. A chat template may write a last assistant message otherwise than
//! it wrote the opening of one, and a tokenizer may add a space. So a new prompt is used only once
//! that upstream has shown that it reads as the old prompt and then the text.
//!
//! The events written and rewritten here are in the `choices` format of chat and completions.

mod cut;
mod request;
mod splice;
mod tokenizer;

use plimsoll_protocol::json;
use plimsoll_protocol::sse;
use plimsoll_routing::TokenUsage;
use serde_json::{Value, json};

use super::request::RequestSummary;
use super::stream::StreamState;
use crate::engine::EngineProfile;
pub use request::{ContinuableDialect, EditableRequest};
pub use splice::{Diverged, Splice};
use tokenizer::RemoteTokenizer;
pub use tokenizer::TokenizerRoutes;

/// Why a stream cannot be continued, as a sentence for the client.
pub struct Declined(pub String);

impl From<&str> for Declined {
    fn from(why: &str) -> Self {
        Self(why.to_owned())
    }
}

/// A broken stream, and all that is needed to finish it on any upstream.
pub struct Continuation {
    dialect: &'static dyn ContinuableDialect,
    request: EditableRequest,
    wants_usage: bool,
    /// All the text that the client has been sent.
    text: String,
    first_chunk: Value,
    has_whole_tokens: bool,
    /// Only the usage is missing.
    has_all_output: bool,
    reached_limit: bool,
}

/// How one upstream is to finish the stream.
pub enum Resumption {
    /// Send it this body, and pass its events through `splice`.
    Generate { body: Vec<u8>, splice: Box<Splice> },
    /// Nothing is left to generate, and these events end the stream.
    End { events: Vec<u8>, usage: TokenUsage },
}

impl Continuation {
    pub(super) fn plan(
        dialect: Option<&'static dyn ContinuableDialect>,
        request: &RequestSummary,
        body: &[u8],
        stream: &StreamState,
        has_all_output: bool,
    ) -> Result<Self, Declined> {
        let dialect =
            dialect.ok_or("Only chats and completions can be continued on another replica.")?;
        if !request.is_continuable {
            return Err("It cannot be continued on another replica under its options, such as a seed, a schema or several choices.".into());
        }
        if has_all_output && (!request.wants_usage || stream.usage.is_some()) {
            return Err("Nothing of it is missing.".into());
        }
        let text = stream.text.clone().and_then(|text| String::from_utf8(text).ok());
        let (text, fields) = text
            .zip(EditableRequest::parse(body))
            .ok_or("It cannot be continued on another replica after reasoning or a tool call.")?;
        Ok(Self {
            dialect,
            request: fields,
            wants_usage: request.wants_usage,
            text,
            first_chunk: stream.first_chunk.as_deref().and_then(json::parse).unwrap_or_default(),
            has_whole_tokens: stream.has_whole_tokens,
            has_all_output,
            reached_limit: stream.reached_limit,
        })
    }

    /// Works out what to ask of the upstream that `routes` lead to, which runs `engine`.
    pub async fn prepare<R: TokenizerRoutes>(
        &self,
        routes: R,
        engine: &EngineProfile,
    ) -> Result<Resumption, R::Error> {
        let tokenizer = &mut RemoteTokenizer { routes, model: self.request.get("model") };
        if self.has_all_output {
            return self.count_usage(tokenizer, engine).await;
        }
        let mut old = None;
        for cut in self.cuts() {
            if cut == 0 {
                return Ok(self.generate(&self.request, 0, 0));
            }
            let old = match &old {
                Some(old) => old,
                None => old.insert(self.prompt_ids(tokenizer, engine, &self.request).await?),
            };
            let extended = self.extend(tokenizer, engine, old, &self.text[..cut]).await?;
            let Some((mut request, length)) = extended else { continue };
            let carried = length.saturating_sub(old.len()) as u64;
            let limit = self.dialect.token_limit(&request);
            if let Some(limit) = limit.filter(|&limit| carried >= limit) {
                return Ok(self.end(Some(self.length_chunk()), old.len() as u64, limit));
            }
            request.lower_limits(limit, carried);
            return Ok(self.generate(&request, cut, carried));
        }
        let why = "The model's chat template or tokenizer cannot put the text so far after the same prompt.";
        Err(Declined::from(why).into())
    }

    fn cuts(&self) -> Vec<usize> {
        let stops = self.request.get("stop").map(|stop| vec![stop]).or(self.request.get("stop"));
        cut::candidates(&self.text, &stops.unwrap_or_default(), self.has_whole_tokens)
    }

    /// A request whose prompt reads as `old` and then `text`, with that prompt's length in tokens.
    async fn extend<R: TokenizerRoutes>(
        &self,
        tokenizer: &mut RemoteTokenizer<R>,
        engine: &EngineProfile,
        old: &[u32],
        text: &str,
    ) -> Result<Option<(EditableRequest, usize)>, R::Error> {
        let mut request = self.request.clone();
        // Token ids are tried first, as they keep the prompt's last token apart from the output's first.
        if let Some(field) = self.dialect.token_ids_field() {
            let new = [old, &tokenizer.tokenize_text(text).await?].concat();
            if tokenizer.is_extension(&new, old, text).await? {
                request.set(field, &new);
                return Ok(Some((request, new.len())));
            }
        }
        if self.dialect.append_text(&mut request, text).is_none() {
            return Ok(None);
        }
        let new = self.prompt_ids(tokenizer, engine, &request).await?;
        Ok(tokenizer.is_extension(&new, old, text).await?.then_some((request, new.len())))
    }

    async fn prompt_ids<R: TokenizerRoutes>(
        &self,
        tokenizer: &mut RemoteTokenizer<R>,
        engine: &EngineProfile,
        request: &EditableRequest,
    ) -> Result<Vec<u32>, R::Error> {
        if let Some(ids) = self.dialect.given_token_ids(request) {
            return Ok(ids);
        }
        let mut request = request.clone();
        self.dialect.adapt_for_tokenize(&mut request, engine);
        tokenizer.tokenize_request(&request.to_body()).await
    }

    async fn count_usage<R: TokenizerRoutes>(
        &self,
        tokenizer: &mut RemoteTokenizer<R>,
        engine: &EngineProfile,
    ) -> Result<Resumption, R::Error> {
        let prompt = self.prompt_ids(tokenizer, engine, &self.request).await?.len() as u64;
        let shown = tokenizer.tokenize_text(&self.text).await?.len() as u64;
        let completion = match self.dialect.token_limit(&self.request) {
            Some(limit) if self.reached_limit => limit,
            // An end-of-sequence token is counted, and not shown.
            _ => shown + u64::from(!self.reached_limit),
        };
        Ok(self.end(None, prompt, completion))
    }

    /// `carried` is the number of tokens that the text before `cut` adds to the prompt.
    fn generate(&self, request: &EditableRequest, cut: usize, carried: u64) -> Resumption {
        let splice = Splice::new(self.first_chunk.clone(), self.text[cut..].to_owned(), carried);
        Resumption::Generate { body: request.to_body(), splice: Box::new(splice) }
    }

    fn end(&self, last_chunk: Option<Value>, prompt: u64, completion: u64) -> Resumption {
        let usage_chunk = self.wants_usage.then(|| {
            let mut chunk = self.chunk(json!([]));
            splice::set_token_counts(&mut chunk["usage"], prompt, completion);
            chunk
        });
        let chunks = last_chunk.into_iter().chain(usage_chunk);
        let events = chunks.flat_map(|chunk| sse::encode(chunk.to_string().as_bytes()));
        Resumption::End {
            events: events.chain(sse::DONE_EVENT.iter().copied()).collect(),
            usage: TokenUsage {
                prompt_tokens: prompt,
                cached_tokens: None,
                completion_tokens: completion,
            },
        }
    }

    /// The chunk that finishes the choice at its token limit.
    fn length_chunk(&self) -> Value {
        let (key, nothing) = self.dialect.empty_output();
        self.chunk(json!([{"index": 0, key: nothing, "finish_reason": "length"}]))
    }

    fn chunk(&self, choices: Value) -> Value {
        let mut chunk = json!({"choices": choices});
        splice::copy_identity(&self.first_chunk, &mut chunk);
        chunk
    }
}
