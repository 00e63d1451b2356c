//! Checks the next vLLM's parser, by making its model write chosen tokens after the boundary.

use futures::future::try_join_all;
use plimsoll_protocol::json;

use super::boundary::{Boundary, Sequence};
use super::chunk::Field;
use super::log::SentText;
use super::{Result, unfit};

pub const OTHER_STATE: &str =
    "The next replica's parser cannot take up the output where it stopped.";

/// Most parsers tell from the prompt whether the model is reasoning. One that does not would put
/// text in the wrong field, or swallow it.
///
/// Some also drop a line break at the start of the content, or take a bracket there for a tool
/// call, and to them the boundary is that start. Returns whether this one does.
pub async fn check(sequence: &Sequence<'_>, sent: &SentText, boundary: &Boundary) -> Result<bool> {
    let is_closed = sent.is_closed || boundary.closing_marker.is_some();
    let expected = if is_closed { Field::Content } else { sent.field };
    let is_at_start = sent.tail.is_empty() && boundary.unsent.is_empty();
    if !field_of(sequence, " a").await?.is_some_and(|field| field == expected || is_at_start) {
        return Err(unfit(OTHER_STATE));
    }
    if !sequence.is_parsed || sent.field != Field::Content || is_at_start {
        return Ok(false);
    }
    let starts: &[&str] = if sequence.upstream.has_tools() { &["\n", "{", "["] } else { &["\n"] };
    let fields = try_join_all(starts.iter().map(|start| field_of(sequence, start))).await?;
    Ok(fields.iter().any(|&field| field != Some(Field::Content)))
}

/// The field in which `text` comes out, if it comes out whole.
async fn field_of(sequence: &Sequence<'_>, text: &str) -> Result<Option<Field>> {
    let ids = sequence.upstream.tokenize(text).await?;
    let step = sequence.upstream.step(&sequence.ids, 0, ids.last().copied()).await?;
    // A space may be a token of its own.
    let expected = if ids.len() == 1 { text } else { text.trim_start_matches(' ') }.as_bytes();
    let is_whole = |shown: &[u8]| json::text(shown).is_some_and(|it| it.ends_with(expected));
    Ok(step.text.filter(|(_, shown)| is_whole(shown)).map(|(field, _)| field))
}
