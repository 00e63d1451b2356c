//! Asks another replica for the rest of a broken stream.
//!
//! A chat template may write a last assistant message otherwise than it wrote the opening of one,
//! and a tokenizer may add a space. So the replica is first asked what each request reads as.

use plimsoll_protocol::sse;
use plimsoll_routing::{Outcome, Usage};
use serde::de::DeserializeOwned;

use super::{Forward, Lease, Stop};
use crate::gateway::continuation::{Continuation, Fields};
use crate::gateway::json;

/// A replica that samples may not write the overlap as the first one did. Asking until it does
/// leaves the odds of what follows as they were.
const MOST_TRIES: usize = 16;
/// Tokens that two prompts share, kept so that both decode alike where they differ.
const CONTEXT_TOKENS: usize = 4;

impl Forward<'_, '_> {
    pub(super) async fn resume(
        &mut self,
        lease: &Lease,
        plan: &Continuation,
    ) -> Result<Outcome, Stop> {
        self.visit.record.continuations += 1;
        if self.is_finished() {
            return self.count_usage(lease, plan).await;
        }
        let mut old = None;
        for cut in plan.cuts() {
            if cut == 0 {
                return self.ask_for_rest(lease, plan, &plan.request, 0, 0).await;
            }
            let old = match &old {
                Some(old) => old,
                None => old.insert(self.prompt_ids(lease, &plan.request).await?),
            };
            let extended = self.extend(lease, &plan.request, old, &plan.text[..cut]).await?;
            let Some((mut request, length)) = extended else { continue };
            let carried = length.saturating_sub(old.len()) as u64;
            if let Some(limit) = request.limit().filter(|&limit| carried >= limit) {
                self.queue_chunk(&plan.length_chunk());
                return Ok(self.end_with_usage(plan, old.len() as u64, limit));
            }
            request.spend(carried);
            return self.ask_for_rest(lease, plan, &request, cut, carried).await;
        }
        Err(Stop::Declined(
            "The model's chat template or tokenizer cannot put the text so far after the same prompt."
                .into(),
        ))
    }

    /// A request whose prompt reads as `old` and then `text`, with that prompt's length in tokens.
    async fn extend(
        &mut self,
        lease: &Lease,
        request: &Fields,
        old: &[u32],
        text: &str,
    ) -> Result<Option<(Fields, usize)>, Stop> {
        if !request.is_chat() {
            // Ids keep the prompt's last token apart from the answer's first.
            let new = [old, &self.tokenize(lease, &request.tokenize_text(text)).await?].concat();
            if self.reads_as(lease, request, &new, old, text).await? {
                return Ok(Some((request.with_prompt_ids(&new), new.len())));
            }
        }
        let Some(extended) = request.extended(text) else { return Ok(None) };
        let new = self.prompt_ids(lease, &extended).await?;
        Ok(self.reads_as(lease, request, &new, old, text).await?.then_some((extended, new.len())))
    }

    /// Whether `new` is `old` and then `text`.
    async fn reads_as(
        &mut self,
        lease: &Lease,
        request: &Fields,
        new: &[u32],
        old: &[u32],
        text: &str,
    ) -> Result<bool, Stop> {
        let shared = new.iter().zip(old).take_while(|(new, old)| new == old).count();
        let from = shared.saturating_sub(CONTEXT_TOKENS);
        let [old, new] = [old, new].map(|ids| request.detokenize(&ids[from..]));
        let old: String = self.ask(lease, "/detokenize", &old, "prompt").await?;
        let new: String = self.ask(lease, "/detokenize", &new, "prompt").await?;
        Ok(new.strip_prefix(&old) == Some(text))
    }

    async fn ask_for_rest(
        &mut self,
        lease: &Lease,
        plan: &Continuation,
        request: &Fields,
        cut: usize,
        carried: u64,
    ) -> Result<Outcome, Stop> {
        let body = request.body();
        for _ in 0..MOST_TRIES {
            let patience = self.visit.config.timeouts.first_byte;
            let answer = self.send(lease, Some((None, &body)), patience).await?;
            if !answer.is_event_stream() {
                let status = answer.status();
                self.read_aside(lease, answer).await?;
                let why = format!("The next replica answered {status} when asked for the rest.");
                return Err(Stop::Declined(why));
            }
            let splice = Box::new(plan.splice(cut, carried));
            match self.relay_events(lease, answer, Some(splice)).await {
                Err(Stop::Diverged) => {}
                ended => return ended,
            }
        }
        Err(Stop::Declined("The next replica did not write the last word as it was sent.".into()))
    }

    /// For an answer that lacks only its usage.
    async fn count_usage(&mut self, lease: &Lease, plan: &Continuation) -> Result<Outcome, Stop> {
        let request = &plan.request;
        let prompt = self.prompt_ids(lease, request).await?.len() as u64;
        let shown = self.tokenize(lease, &request.tokenize_text(&plan.text)).await?.len() as u64;
        let completion = match request.limit() {
            Some(limit) if self.transcript.reached_limit => limit,
            // The token that ended it is counted, and not shown.
            _ => shown + u64::from(!self.transcript.reached_limit),
        };
        Ok(self.end_with_usage(plan, prompt, completion))
    }

    /// The replica wrote nothing, so the outcome says nothing of its health or speed.
    fn end_with_usage(&mut self, plan: &Continuation, prompt: u64, completion: u64) -> Outcome {
        if self.call.summary.wants_usage {
            self.queue_chunk(&plan.usage_chunk(prompt, completion));
        }
        self.visit.record.usage = Some(Usage {
            prompt_tokens: prompt,
            cached_tokens: None,
            completion_tokens: completion,
        });
        self.end_with_done();
        Outcome::Cancelled
    }

    fn queue_chunk(&mut self, chunk: &serde_json::Value) {
        self.visit.client.queue_body(&sse::encode(chunk.to_string().as_bytes()));
    }

    async fn prompt_ids(&mut self, lease: &Lease, request: &Fields) -> Result<Vec<u32>, Stop> {
        match request.prompt_ids() {
            Some(ids) => Ok(ids),
            None => self.tokenize(lease, &request.tokenize_prompt(lease.upstream().engine())).await,
        }
    }

    async fn tokenize(&mut self, lease: &Lease, body: &[u8]) -> Result<Vec<u32>, Stop> {
        self.ask(lease, "/tokenize", body, "tokens").await
    }

    /// One field of the answer to a request of the proxy's own.
    async fn ask<T: DeserializeOwned>(
        &mut self,
        lease: &Lease,
        path: &str,
        body: &[u8],
        field: &str,
    ) -> Result<T, Stop> {
        let patience = self.visit.config.timeouts.idle;
        let answer = self.send(lease, Some((Some(path), body)), patience).await?;
        let status = answer.status();
        let body = self.read_aside(lease, answer).await?;
        json::member(&body, field).and_then(json::parse).ok_or_else(|| {
            Stop::Declined(format!(
                "The next replica's {path} answered {status}, without `{field}`."
            ))
        })
    }
}
