//! Recognises an event that says nothing new but its text, as most events of a stream do.

use std::ops::Range;

use plimsoll_protocol::json;

/// Each open stream keeps one event of up to this size.
const MAX_TEMPLATE_BYTES: usize = 1024;

/// The last event that was parsed, if its only output was text. An event that differs from it only
/// in that text and in its sequence number needs no parsing, since all else has been noted.
#[derive(Default)]
pub struct EventTemplate {
    /// Empty if there is no template.
    bytes: Vec<u8>,
    /// Where the text lies in `bytes`, quotes included.
    text: Range<usize>,
    /// Where the digits of `sequence_number` lie, in the Responses API.
    number: Option<Range<usize>>,
}

impl EventTemplate {
    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    /// `text` lies in `data`, which lies in `event`.
    pub fn set(&mut self, event: &[u8], data: &[u8], text: &[u8]) {
        if event.len() > MAX_TEMPLATE_BYTES {
            return;
        }
        let place = |part| json::place(event, part);
        self.bytes.extend_from_slice(event);
        self.text = place(text);
        let number = json::member(data, "sequence_number");
        self.number = number.filter(|number| number.iter().all(u8::is_ascii_digit)).map(place);
    }

    /// The text of `event`, if it fits the template and is not empty.
    pub fn match_text<'a>(&self, event: &'a [u8]) -> Option<&'a [u8]> {
        if self.bytes.is_empty() {
            return None;
        }
        let rest = self.skip(event, 0..self.text.start)?;
        let text = rest.get(..json::string_end(rest, 1).ok()?)?;
        let is_text =
            matches!(text, [b'"', _, _, ..]) && memchr::memchr2(b'\n', b'\r', text).is_none();
        let rest = self.skip(&rest[text.len()..], self.text.end..self.bytes.len())?;
        (is_text && rest.is_empty()).then_some(text)
    }

    /// What follows that `part` of the template in `bytes`, with any number for the template's.
    fn skip<'a>(&self, bytes: &'a [u8], part: Range<usize>) -> Option<&'a [u8]> {
        let Some(number) = self.number.as_ref().filter(|number| part.contains(&number.start))
        else {
            return bytes.strip_prefix(&self.bytes[part]);
        };
        let rest = bytes.strip_prefix(&self.bytes[part.start..number.start])?;
        let digits = rest.iter().position(|byte| !byte.is_ascii_digit()).filter(|&end| end > 0)?;
        rest[digits..].strip_prefix(&self.bytes[number.end..part.end])
    }
}
