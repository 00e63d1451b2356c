//! Sets and removes top-level fields of a JSON body, in one pass. Every other byte is copied as it is.
//!
//! An upstream must not find the old value of an edited field under another spelling. So duplicates
//! of the field are removed, as are names that differ from it in case, which Go's servers accept.

use std::ops::Range;

use bytes::Bytes;
use plimsoll_protocol::json;

/// Each field's name, which needs no escaping, and its new JSON value. `None` removes it.
#[derive(Clone, Default)]
pub struct FieldEdits(Vec<(&'static str, Option<Bytes>)>);

impl FieldEdits {
    /// `json` is the text of one JSON value. A field that the body lacks is added at its end.
    pub fn set(&mut self, name: &'static str, json: impl Into<Bytes>) -> &mut Self {
        self.note(name, Some(json.into()))
    }

    pub fn set_text(&mut self, name: &'static str, text: &str) -> &mut Self {
        self.set(name, serde_json::Value::from(text).to_string())
    }

    pub fn remove(&mut self, name: &'static str) -> &mut Self {
        self.note(name, None)
    }

    fn note(&mut self, name: &'static str, value: Option<Bytes>) -> &mut Self {
        self.0.retain(|(other, _)| *other != name);
        self.0.push((name, value));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The edited body. `None` if there is no edit, or if `body` is not a JSON object.
    pub fn apply(&self, body: &[u8]) -> Option<Vec<u8>> {
        self.apply_noting(body, |_, _| {})
    }

    /// As [`Self::apply`]. `placed` is told each field's name, and where its value lies in the result.
    pub fn apply_noting(
        &self,
        body: &[u8],
        mut placed: impl FnMut(&[u8], Range<usize>),
    ) -> Option<Vec<u8>> {
        if self.is_empty() {
            return None;
        }
        let opening = memchr::memchr(b'{', body)? + 1;
        let added = self.values().map(|(_, name, value)| name.len() + value.len() + 4);
        let mut out = Vec::with_capacity(body.len() + added.sum::<usize>());
        out.extend_from_slice(&body[..opening]);
        let mut write = |out: &mut Vec<u8>, name: &[u8], value: &[u8]| {
            placed(name, out.len()..out.len() + value.len());
            out.extend_from_slice(value);
        };
        // Bit N is set once the value of edit N has been written.
        let (mut read, mut written) = (opening, 0_u64);
        let scanned = json::members(body, |name, mut value| {
            let place = json::place(body, value);
            // The comma, the name and the colon.
            let mut lead = &body[std::mem::replace(&mut read, place.end)..place.start];
            let is_edit = |(edited, _): &(&str, _)| name.eq_ignore_ascii_case(edited.as_bytes());
            if let Some(index) = self.0.iter().position(is_edit) {
                let (edited, Some(new)) = &self.0[index] else { return };
                if edited.as_bytes() != name || written & 1 << index != 0 {
                    return;
                }
                (value, written) = (new, written | 1 << index);
            }
            if out.len() == opening {
                lead = lead.trim_ascii_start().strip_prefix(b",").unwrap_or(lead);
            }
            out.extend_from_slice(lead);
            write(&mut out, name, value);
        });
        scanned.ok()?;
        for (_, name, value) in self.values().filter(|(index, ..)| written & 1 << index == 0) {
            let comma = if out.len() == opening { "" } else { "," };
            [comma, "\"", name, "\":"].iter().for_each(|it| out.extend_from_slice(it.as_bytes()));
            write(&mut out, name.as_bytes(), value);
        }
        out.extend_from_slice(&body[read..]);
        Some(out)
    }

    fn values(&self) -> impl Iterator<Item = (usize, &'static str, &[u8])> {
        let edits = self.0.iter().enumerate();
        edits.filter_map(|(index, (name, value))| Some((index, *name, &value.as_ref()?[..])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_edited_fields_change_however_they_are_spelled() {
        let mut edits = FieldEdits::default();
        edits.remove("model").set_text("model", "b\"").remove("priority");
        for (body, expected) in [
            (r#"{}"#, r#"{"model":"b\""}"#),
            (r#" { "priority" : 1 } }"#, r#" {"model":"b\"" } }"#),
            (r#"{"priority":1 , "n" : 1.0,"model" : "a"}"#, r#"{ "n" : 1.0,"model" : "b\""}"#),
            (r#"{"x":{"model":1},"PRIORITY":2}"#, r#"{"x":{"model":1},"model":"b\""}"#),
            (
                r#"{"Model":1,"mod\u0065l":2,"priorit\u0079":3,"model":4,"z":"model"}"#,
                r#"{"mod\u0065l":"b\"","z":"model"}"#,
            ),
            ("\u{feff}{\"model\":null}\n", "\u{feff}{\"model\":\"b\\\"\"}\n"),
        ] {
            assert_eq!(String::from_utf8(edits.apply(body.as_bytes()).unwrap()).unwrap(), expected);
        }
        for other in ["", "[{}]", r#"{"model":1"#, "--x\r\n{}"] {
            assert_eq!(edits.apply(other.as_bytes()), None);
        }
    }
}
