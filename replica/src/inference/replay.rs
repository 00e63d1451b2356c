//! Takes a request through the tokens that another replica generated for it, so that it can go on
//! from there. The tokens are not trusted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use plimsoll_protocol::ApiError;

use super::event::GenerationEvent;
use super::event_builder::EventBuilder;
use super::model::ServedModel;
use super::stream::EventStream;
use crate::engine::{ChoiceTokens, Logprobs, OutputToken, PrefillReport, SequenceEnd};

/// llguidance fails a grammar that works for about ten times this long between two masks. A mask
/// for each token would take far longer than the rest of the replay.
const GRAMMAR_TIME_BETWEEN_MASKS: Duration = Duration::from_millis(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecordedToken {
    pub choice: usize,
    pub id: u32,
    /// What the token's event added to the usage's cached count.
    pub cached_tokens: usize,
}

pub struct Replay {
    model: Arc<ServedModel>,
    /// `None` for a choice that has ended.
    choices: Vec<Option<ChoiceTokens>>,
    builder: EventBuilder,
    time_since_mask: Duration,
    arrived: Instant,
}

/// The 409 that makes a proxy try another replica.
pub fn cannot_resume(reason: impl std::fmt::Display) -> ApiError {
    let message = format!("This replica cannot resume the stream: {reason}.");
    ApiError::new(409, message).with_code("cannot_resume")
}

impl Replay {
    pub(super) fn new(
        model: Arc<ServedModel>,
        choices: impl Iterator<Item = ChoiceTokens>,
        builder: EventBuilder,
        arrived: Instant,
    ) -> Self {
        let choices = choices.map(Some).collect();
        Self { model, choices, builder, time_since_mask: Duration::ZERO, arrived }
    }

    /// The event that `token` made, with zeros for its log-probabilities.
    pub fn push(&mut self, token: RecordedToken) -> Result<GenerationEvent<'_>, ApiError> {
        let RecordedToken { choice: number, id, cached_tokens } = token;
        if id as usize >= self.model.vocabulary_size() {
            return Err(cannot_resume("the state has a token outside the vocabulary"));
        }
        let ended = || cannot_resume("a choice ends sooner here, as it would in a shorter context");
        let choice = self.choices.get_mut(number).and_then(Option::as_mut).ok_or_else(ended)?;
        if cached_tokens > choice.prompt_tokens() {
            return Err(cannot_resume("the state has more cached tokens than the prompt has"));
        }
        let options = self.builder.options();
        let start = choice.generated().is_empty().then(|| {
            let scored = if options.prompt_logprobs { choice.prompt_tokens() - 1 } else { 0 };
            PrefillReport { cached_tokens, prompt_logprobs: vec![Logprobs::default(); scored] }
        });
        let finish = if self.builder.is_prompt_only() {
            Some(SequenceEnd::Length)
        } else {
            advance(choice, id, &mut self.time_since_mask)
                .map_err(|_| cannot_resume("the grammar does not accept the answer so far"))?
        };
        let logprobs = options.logprobs.map(|_| Logprobs::default());
        let token = OutputToken { choice: number, id, logprobs, start, finish };
        let event = self.builder.event(token).ok_or_else(ended)?;
        if event.is_last {
            return Err(cannot_resume("the answer would already be complete here"));
        }
        self.choices[number].take_if(|_| event.end.is_some());
        Ok(event)
    }

    /// Makes the stream begin with the replayed events again, with their true log-probabilities.
    /// The request must have one choice.
    pub fn rewind(&mut self) {
        let cached_tokens = self.builder.usage().cached;
        if let [Some(choice)] = &mut self.choices[..] {
            choice.resend_with_logprobs(cached_tokens);
            self.builder.restart();
        }
    }

    /// Queues the choices that have not ended.
    pub fn resume(self) -> Result<EventStream, ApiError> {
        let total = self.choices.len();
        let mut open = Vec::from_iter(self.choices.into_iter().flatten());
        (open.iter_mut().try_for_each(ChoiceTokens::end_replay))
            .map_err(|_| cannot_resume("the grammar cannot go on from the answer so far"))?;
        let tokens = self.model.generator()?.submit(total, open.len(), open, self.arrived)?;
        Ok(EventStream::new(tokens, self.builder))
    }
}

fn advance(
    choice: &mut ChoiceTokens,
    token: u32,
    time_since_mask: &mut Duration,
) -> Result<Option<SequenceEnd>, ApiError> {
    let started = Instant::now();
    let finish = choice.push(token)?;
    *time_since_mask += started.elapsed();
    if finish.is_none() && *time_since_mask > GRAMMAR_TIME_BETWEEN_MASKS {
        *time_since_mask = Duration::ZERO;
        choice.update_mask()?;
    }
    Ok(finish)
}
