//! What a codec knows of a request beside its body, and what it asks of a replica that resumes it.

use super::identity::ResponseIdentity;
use crate::inference::Caller;

/// Gives the bytes to carry. It is called only for a stream with resume points.
pub(super) type CarryFn = Box<dyn FnOnce() -> Vec<u8> + Send>;

pub struct DecodeContext {
    pub caller: Caller,
    pub(super) identity: ResponseIdentity,
    /// What the first replica's codec carried. `None` unless the request resumes a stream.
    pub(super) carried: Option<Vec<u8>>,
    pub(super) carry: Option<CarryFn>,
    pub(super) repeats_logprobs: bool,
}

impl DecodeContext {
    pub(super) fn new(
        caller: Caller,
        identity: ResponseIdentity,
        carried: Option<Vec<u8>>,
    ) -> Self {
        Self { caller, identity, carried, carry: None, repeats_logprobs: false }
    }

    /// The only source of ids and times for an encoder.
    pub fn identity(&self) -> &ResponseIdentity {
        &self.identity
    }

    /// Makes `id` the response's whole id. A resumed stream keeps the id that it began with.
    pub fn choose_id(&mut self, id: String) {
        if self.carried.is_none() {
            self.identity.chosen_id = Some(id);
        }
    }

    /// Has these bytes given to any replica that resumes the stream. It is for what only this
    /// replica knows, such as a stored conversation. It does nothing on a resumed stream.
    pub fn carry(&mut self, bytes: impl FnOnce() -> Vec<u8> + Send + 'static) {
        self.carry = Some(Box::new(bytes));
    }

    /// On a resumed stream, what was given to [`Self::carry`], or no bytes. Trust it no more than
    /// the body.
    pub fn carried(&self) -> Option<&[u8]> {
        self.carried.as_deref()
    }

    /// Says that later events repeat the log-probabilities of earlier tokens. A replica that resumes
    /// the stream then computes those again, where it would otherwise replay zeros. The request
    /// must have one choice.
    pub fn repeat_logprobs(&mut self) {
        self.repeats_logprobs = true;
    }
}
