//! The engine's end of the channel that carries one choice's tokens to its request.

use std::time::{Duration, Instant};

use plimsoll_protocol::ApiError;
use tokio::sync::mpsc::UnboundedSender;

use super::capacity::SequencePermit;
use super::messages::OutputToken;

pub struct TokenSender {
    channel: UnboundedSender<Result<OutputToken, ApiError>>,
    /// Tokens that wait for the choice to end, if the request does not want each at once.
    held: Vec<OutputToken>,
    /// When the request arrived, and then when its latest token did.
    latest: Instant,
    /// Freed before the last token is sent, so that a client may follow it with a request at once.
    permit: Option<SequencePermit>,
}

impl TokenSender {
    pub fn new(
        channel: UnboundedSender<Result<OutputToken, ApiError>>,
        permit: SequencePermit,
        arrived: Instant,
    ) -> Self {
        Self { channel, held: Vec::new(), latest: arrived, permit: Some(permit) }
    }

    /// Notes that a token arrived `now`, and returns how long the request has waited for it.
    pub fn record_token_time(&mut self, now: Instant) -> Duration {
        now - std::mem::replace(&mut self.latest, now)
    }

    /// Unless `at_once`, holds the token until the choice's last.
    pub fn send(&mut self, token: OutputToken, at_once: bool) {
        let is_last = token.finish.is_some();
        self.held.push(token);
        self.permit.take_if(|_| is_last);
        if at_once || is_last {
            // Sending fails only if the request has gone, and it has then cancelled the choice.
            self.held.drain(..).for_each(|token| drop(self.channel.send(Ok(token))));
        }
    }

    /// Fails the request, if it is still there.
    pub fn send_error(&self, error: ApiError) {
        let _ = self.channel.send(Err(error));
    }
}
