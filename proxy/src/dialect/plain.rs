//! The routes of which the proxy reads only what is common to all APIs.

use super::choices;
use super::interface::Dialect;
use super::response::{BodyRule, ResponseFields};

/// Embeddings, pooling, scoring, reranking and tokenizing.
pub const STANDARD: PlainDialect = PlainDialect { body: BodyRule::NonEmpty, is_known_api: true };
/// Transcription, translation and speech. The body may be empty, as the transcript of silence is.
pub const AUDIO: PlainDialect = PlainDialect { body: BodyRule::MayBeEmpty, is_known_api: true };
/// An engine's own API.
pub const NATIVE: PlainDialect = PlainDialect { body: BodyRule::NonEmpty, is_known_api: false };
/// A route that the operator added, of whose responses nothing is known.
pub const CUSTOM: PlainDialect = PlainDialect { body: BodyRule::Unchecked, is_known_api: false };

pub struct PlainDialect {
    body: BodyRule,
    /// In an API that is not known, a field called `error` could mean anything.
    is_known_api: bool,
}

impl Dialect for PlainDialect {
    fn body_rule(&self) -> BodyRule {
        self.body
    }

    fn error_field_means_failure(&self) -> bool {
        self.is_known_api
    }

    /// Some engines' own routes answer with `choices`.
    fn is_aborted(&self, response: &ResponseFields) -> bool {
        choices::is_aborted(response.body)
    }
}
