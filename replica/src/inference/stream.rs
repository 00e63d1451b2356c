//! A request's events, as the engine generates its tokens.

use plimsoll_protocol::ApiError;

use super::event::{GenerationEvent, GenerationUsage};
use super::event_builder::EventBuilder;
use crate::engine::{OutputToken, TokenStream};

/// Dropping it cancels the choices that have not ended.
pub struct EventStream {
    tokens: TokenStream,
    builder: EventBuilder,
}

impl EventStream {
    pub(super) fn new(tokens: TokenStream, builder: EventBuilder) -> Self {
        Self { tokens, builder }
    }

    /// Whether every choice has had its last event.
    pub fn is_finished(&self) -> bool {
        self.builder.is_finished()
    }

    /// Whether [`Self::next_token`] would return without waiting.
    pub fn is_ready(&self) -> bool {
        self.tokens.has_more_now()
    }

    pub fn usage(&self) -> GenerationUsage {
        self.builder.usage()
    }

    /// Waits for the engine's next token, for [`Self::event`]. Dropping the future loses none.
    pub async fn next_token(&mut self) -> Result<OutputToken, ApiError> {
        self.tokens.next().await
    }

    /// `None` if the token belongs to a choice that has ended.
    pub fn event(&mut self, token: OutputToken) -> Option<GenerationEvent<'_>> {
        let (choice, engine_goes_on) = (token.choice, token.finish.is_none());
        let event = self.builder.event(token)?;
        if engine_goes_on && event.end.is_some() {
            self.tokens.cancel(choice);
        }
        Some(event)
    }
}
