//! Chooses the token after which the next upstream goes on.
//!
//! Text lags behind ids: vLLM holds back part of a character, whatever could be a marker, and as
//! many characters as could start a stop string. The next upstream knows nothing of that. So the
//! boundary is the first token that covers the client's text and leaves nothing open. The proxy
//! sends the text up to it, and later tokens, of which the client has seen nothing, are dropped.

use serde_json::Value;

use super::chunk::Field;
use super::log::{SentText, TAIL_BYTES};
use super::text::{self, Stops};
use super::upstream::{NextUpstream, Step};
use super::{Result, unfit};

/// Bounds the tokens that are looked at, one request each, on either side of the client's text.
const MAX_STEPS: usize = 256;
const UNALIGNED: &str =
    "The next replica's tokenizer does not give the text that the client has been sent.";
const AT_MARKER: &str = "The stream stopped at a marker that vLLM's parser cannot take up again.";

/// The prompt and the output, as the next upstream reads them.
pub struct Sequence<'a> {
    pub upstream: &'a NextUpstream<'a>,
    pub ids: Vec<u32>,
    pub prompt_tokens: usize,
    pub stops: Stops,
    pub min_tokens: usize,
    pub max_tokens: usize,
    /// A parser may be looking for markers, even for ones that several tokens spell.
    pub is_parsed: bool,
}

/// The end of the output, from a fixed token on.
struct Window {
    start: usize,
    /// The length of the text that belongs to the prompt, and is decoded only as context.
    prompt_bytes: usize,
    /// How many of the output's tokens `text` reaches to.
    tokens: usize,
    text: String,
    /// How much of `text` the client has.
    sent_bytes: usize,
}

#[derive(Default)]
pub struct Boundary {
    /// The text before the boundary that the client lacks.
    pub unsent: String,
    /// The marker after that text, if reasoning ends there.
    pub closing_marker: Option<String>,
    /// The tokens that were generated to reach the boundary.
    pub steps: Vec<Step>,
    /// The finish reason and the stop reason, if the output ends here.
    pub finish: Option<(&'static str, Value)>,
}

impl Sequence<'_> {
    pub fn output(&self) -> &[u32] {
        &self.ids[self.prompt_tokens..]
    }

    /// How many tokens it takes to cover `sent`.
    pub async fn tokens_covering(&self, sent: &SentText) -> Result<usize> {
        Ok(self.locate(sent).await?.tokens)
    }

    /// Cuts or extends the output to the boundary, which is after at least `least` tokens.
    pub async fn end_at_boundary(&mut self, sent: &SentText, least: usize) -> Result<Boundary> {
        let mut window = self.locate(sent).await?;
        let mut boundary = Boundary::default();
        let mut tokens = window.tokens;
        for _ in 0..MAX_STEPS {
            let unsent = &window.text[window.sent_bytes..];
            if self.is_parsed && text::has_marker(unsent) {
                break;
            }
            let is_open = boundary.closing_marker.is_none()
                && (tokens > window.tokens
                    || self.stops.may_start_in(&window.text)
                    || (self.is_parsed && text::may_start_marker(unsent)));
            if tokens >= self.max_tokens {
                boundary.finish.get_or_insert(("length", Value::Null));
            }
            if boundary.finish.is_some() || (tokens >= least && !is_open) {
                boundary.unsent = unsent.to_owned();
                self.ids.truncate(self.prompt_tokens + tokens);
                return Ok(boundary);
            }
            if boundary.closing_marker.is_some() {
                break;
            }
            tokens += 1;
            self.advance(&mut window, tokens, sent, &mut boundary).await?;
        }
        Err(unfit(AT_MARKER))
    }

    /// Takes the last of `tokens` into the window, and first generates it if need be.
    async fn advance(
        &mut self,
        window: &mut Window,
        tokens: usize,
        sent: &SentText,
        boundary: &mut Boundary,
    ) -> Result<()> {
        if tokens > self.output().len() {
            let least = self.min_tokens.saturating_sub(tokens - 1);
            let step = self.upstream.step(&self.ids, least, None).await?;
            self.ids.push(step.id);
            boundary.finish = step.stop_reason.clone().map(|reason| ("stop", reason));
            boundary.steps.push(step);
            if boundary.finish.is_some() {
                return Ok(());
            }
        }
        let mut longer = self.decode(window, tokens).await?;
        if text::is_partial(&longer) {
            return Ok(());
        }
        let added = longer.strip_prefix(&window.text).ok_or_else(|| unfit(UNALIGNED))?;
        if text::is_marker(added) {
            // Its event had no text, though nothing was held back, so it is a token that is not shown.
            let is_hidden = boundary.steps.is_empty()
                && window.sent_bytes == window.text.len()
                && self.stops.held_characters() == 0;
            if is_hidden && !self.is_parsed {
                (window.tokens, window.sent_bytes, window.text) = (tokens, longer.len(), longer);
                return Ok(());
            }
            if sent.field != Field::Reasoning || sent.is_closed || !added.contains('/') {
                return Err(unfit(AT_MARKER));
            }
            boundary.closing_marker = Some(added.to_owned());
            return Ok(());
        }
        let stop = self.stops.find(&longer, window.text.len());
        if let Some((stop, end)) = stop.filter(|_| tokens > self.min_tokens) {
            boundary.finish = Some(("stop", stop.into()));
            longer.truncate(end.max(window.sent_bytes));
        }
        (window.tokens, window.text) = (tokens, longer);
        Ok(())
    }

    /// A window that ends with the first token to cover `sent`.
    async fn locate(&self, sent: &SentText) -> Result<Window> {
        let held = if sent.is_flushed { 0 } else { self.stops.held_characters() };
        // A token is at least a byte, and a character at most four.
        let reach = 4 * TAIL_BYTES + 4 * held;
        let start = (self.prompt_tokens + sent.tokens).saturating_sub(reach);
        let mut window =
            Window { start, prompt_bytes: 0, tokens: 0, text: String::new(), sent_bytes: 0 };
        if let Some(context) = self.ids.get(start..self.prompt_tokens) {
            window.prompt_bytes = self.upstream.detokenize(context).await?.len();
        }
        if sent.tokens == 0 {
            return Ok(window);
        }
        for tokens in (1..=sent.tokens).rev().take(MAX_STEPS.min(reach)) {
            let text = self.decode(&window, tokens).await?;
            if text::is_partial(&text) {
                continue;
            }
            if window.tokens == 0 {
                let end = text::end_of(&sent.tail, &text, held);
                window.sent_bytes = end.ok_or_else(|| unfit(UNALIGNED))?;
            } else if text.len() < window.sent_bytes || !window.text.starts_with(&text) {
                break;
            }
            (window.tokens, window.text) = (tokens, text);
            if window.text.len() == window.sent_bytes {
                break;
            }
        }
        if window.tokens == 0 { Err(unfit(UNALIGNED)) } else { Ok(window) }
    }

    async fn decode(&self, window: &Window, tokens: usize) -> Result<String> {
        let ids = self.ids.get(window.start..self.prompt_tokens + tokens);
        let text = self.upstream.detokenize(ids.ok_or_else(|| unfit(UNALIGNED))?).await?;
        text.get(window.prompt_bytes..).map(str::to_owned).ok_or_else(|| unfit(UNALIGNED))
    }
}
