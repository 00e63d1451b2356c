//! The option that makes a chat or completion stream end with its usage.

use bytes::Bytes;
use plimsoll_protocol::json;

use crate::dialect::FieldEdits;

pub const STREAM_OPTIONS: &str = "stream_options";

/// The client's `stream_options`, which is null if it gave none, with `include_usage` turned on.
///
/// `None` if that is on already, if the options are for the upstream to refuse, or if it would turn
/// on `continuous_usage_stats` too.
pub fn asking_for_usage(options: &[u8]) -> Option<Bytes> {
    if options == b"null" {
        return Some(Bytes::from_static(br#"{"include_usage":true}"#));
    }
    let is_off = |key| {
        json::member(options, key).is_none_or(|it| it == b"null" || json::parse(it) == Some(false))
    };
    let edited = FieldEdits::default().set("include_usage", "true").apply(options)?;
    (is_off("include_usage") && is_off("continuous_usage_stats")).then(|| edited.into())
}
