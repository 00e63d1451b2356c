//! Writes a stream's resume points: its tokens, and a running digest of all that it has shown.

use plimsoll_protocol::resume::ResumePoint;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::log::{DigestText, TokenFormat, digest_text};
use crate::inference::{GenerationEvent, GenerationPlan, RecordedToken, ServedModel};
use crate::output::OutputPart;

/// The room that is kept for the log between points, after a long header has gone.
const LOG_CAPACITY: usize = 128;

pub struct PointWriter {
    format: TokenFormat,
    /// What no point has carried yet. A token that shows nothing waits for one that does.
    log: Vec<u8>,
    digest: u64,
    cached_tokens: usize,
    /// A replay lacks the log-probabilities, so the digest covers the events and not their bytes.
    has_logprobs: bool,
}

impl PointWriter {
    /// For a new stream. `header` is the start of its log.
    pub fn begin(model: &ServedModel, plan: &GenerationPlan, header: Vec<u8>) -> Self {
        Self { digest: xxh3_64(&header), log: header, ..Self::resume(model, plan, 0) }
    }

    /// For a stream whose header has been sent, and has this digest.
    pub(super) fn resume(model: &ServedModel, plan: &GenerationPlan, digest: u64) -> Self {
        let format = TokenFormat::new(model.vocabulary_size(), plan.choices());
        let has_logprobs = plan.output().logprobs.is_some();
        Self { format, log: Vec::new(), digest, cached_tokens: 0, has_logprobs }
    }

    pub(super) fn format(&self) -> TokenFormat {
        self.format
    }

    /// Has `encode` append `event` to `out`, and follows that with a point unless it wrote nothing.
    pub fn write_event(
        &mut self,
        event: GenerationEvent,
        out: &mut Vec<u8>,
        encode: impl FnOnce(GenerationEvent, &mut Vec<u8>),
    ) {
        self.record(&event);
        let start = out.len();
        encode(event, out);
        if out.len() == start {
            return;
        }
        if !self.has_logprobs {
            self.cover(&out[start..]);
        }
        ResumePoint { log: &self.log, digest: &self.digest() }.write(out);
        self.forget_log();
    }

    pub(super) fn forget_log(&mut self) {
        self.log.clear();
        self.log.shrink_to(LOG_CAPACITY);
    }

    pub(super) fn digest(&self) -> DigestText {
        digest_text(self.digest)
    }

    fn record(&mut self, event: &GenerationEvent) {
        let cached_before = std::mem::replace(&mut self.cached_tokens, event.usage.cached);
        let (id, cached_tokens) = (event.token.unwrap_or(0), event.usage.cached - cached_before);
        let start = self.log.len();
        self.format.write(RecordedToken { choice: event.choice, id, cached_tokens }, &mut self.log);
        self.digest = xxh3_64_with_seed(&self.log[start..], self.digest);
        if self.has_logprobs {
            event.parts.as_slice().iter().for_each(|part| self.cover_part(part));
            self.cover(&[u8::from(event.end.is_some())]);
        }
    }

    fn cover_part(&mut self, part: &OutputPart) {
        let (kind, text) = match part {
            OutputPart::Reasoning(text) => (0, text),
            OutputPart::Text(text) => (1, text),
            OutputPart::CallStart { name, .. } => (2, name),
            OutputPart::CallArguments { json, .. } => (3, json),
        };
        self.digest = xxh3_64_with_seed(text.as_bytes(), self.digest.wrapping_add(kind));
    }

    fn cover(&mut self, bytes: &[u8]) {
        self.digest = xxh3_64_with_seed(bytes, self.digest);
    }
}
