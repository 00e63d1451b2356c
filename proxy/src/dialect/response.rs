//! What is read of a response that is not an event stream, in every API.

use std::ops::Range;

use plimsoll_protocol::json;
use plimsoll_protocol::json::ScanError;
use plimsoll_routing::TokenUsage;

use super::usage::UsageFields;

/// What the body of a response with status 200 must be.
#[derive(Clone, Copy, PartialEq)]
pub enum BodyRule {
    /// JSON, whatever its content type says.
    Json,
    /// Not empty, not a web page, and valid if its content type is JSON.
    NonEmpty,
    /// As `NonEmpty`, or empty.
    MayBeEmpty,
    Unchecked,
}

/// The top level of a JSON response, read in one pass.
#[derive(Default)]
pub struct ResponseFields<'a> {
    pub error: Option<&'a [u8]>,
    pub is_json: bool,
    pub(super) body: &'a [u8],
    /// The JSON text of `type`. Empty if there is none.
    pub(super) kind: &'a [u8],
    id: Option<&'a [u8]>,
    model: Option<&'a [u8]>,
    counts: UsageFields<'a>,
}

impl<'a> ResponseFields<'a> {
    /// If `body` is only the start of a response, the fields before the cut are found.
    pub fn read(body: &'a [u8]) -> Self {
        let mut fields = Self { body, ..Self::default() };
        let scanned = json::members(body, |key, value| match key {
            b"id" => fields.id = Some(value),
            b"model" if value.starts_with(b"\"") => fields.model = Some(value),
            b"error" if json::is_set(value) => fields.error = Some(value),
            b"type" => fields.kind = value,
            _ => fields.counts.note(key, value),
        });
        fields.is_json = scanned != Err(ScanError::Malformed) || json::is_array(body);
        fields
    }

    /// Where the name of the model lies in the body.
    pub fn model_place(&self) -> Option<Range<usize>> {
        Some(json::place(self.body, self.model?))
    }

    pub fn id(&self) -> Option<String> {
        json::parse(self.id?)
    }

    pub fn usage(&self) -> Option<TokenUsage> {
        self.counts.read()
    }
}
