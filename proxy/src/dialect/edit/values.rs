//! Changes values at any depth of an event or a body, and leaves every other byte as it was written.

use std::cmp::Reverse;
use std::ops::Range;

use plimsoll_protocol::json;

/// Each `value` below is a slice of `data` that holds one JSON value.
pub struct JsonEdits<'e> {
    data: &'e [u8],
    /// `None` removes a member or an element.
    edits: Vec<(Range<usize>, Option<Vec<u8>>)>,
}

impl<'e> JsonEdits<'e> {
    pub fn new(data: &'e [u8]) -> Self {
        Self { data, edits: Vec::new() }
    }

    pub fn range(&self, value: &[u8]) -> Range<usize> {
        json::place(self.data, value)
    }

    pub fn replace(&mut self, value: &[u8], with: impl Into<Vec<u8>>) {
        self.edits.push((self.range(value), Some(with.into())));
    }

    /// Removes `value` from its array, or with its name from its object.
    pub fn remove(&mut self, value: &[u8]) {
        let mut range = self.range(value);
        if let Some(before) = self.data[..range.start].trim_ascii_end().strip_suffix(b":") {
            let name = before.trim_ascii_end().strip_suffix(b"\"").unwrap_or_default();
            let opening = name.windows(2).rposition(|pair| pair[0] != b'\\' && pair[1] == b'"');
            range.start = opening.map_or(range.start, |at| at + 1);
        }
        self.edits.push((range, None));
    }

    /// Appends `event` with its data edited. An edit within another has no effect.
    pub fn write(self, event: &[u8], out: &mut Vec<u8>) {
        if self.edits.is_empty() {
            return out.extend_from_slice(event);
        }
        let lines = event.split(|byte| matches!(byte, b'\n' | b'\r'));
        for line in lines.filter(|line| !line.is_empty() && !line.starts_with(b"data")) {
            out.extend_from_slice(line);
            out.push(b'\n');
        }
        out.extend_from_slice(b"data: ");
        let start = out.len();
        self.write_data(out);
        // Data that came in several lines has line breaks between its values.
        out[start..].iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
        out.extend_from_slice(b"\n\n");
    }

    /// Appends the edited JSON alone.
    pub fn write_data(mut self, out: &mut Vec<u8>) {
        let mut copied = 0;
        self.edits.sort_by_key(|(range, edit)| (range.start, Reverse(range.end), edit.is_some()));
        for (range, replacement) in &self.edits {
            let Some(before) = self.data.get(copied..range.start) else { continue };
            out.extend_from_slice(before);
            copied = range.end;
            if let Some(replacement) = replacement {
                out.extend_from_slice(replacement);
            } else if let Some(kept) = out.trim_ascii_end().strip_suffix(b",") {
                out.truncate(kept.len());
            } else if let Some(rest) = self.data[copied..].trim_ascii_start().strip_prefix(b",") {
                copied = self.data.len() - rest.len();
            }
        }
        out.extend_from_slice(&self.data[copied..]);
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_protocol::sse;
    use serde_json::Value;

    use super::*;

    #[test]
    fn any_members_and_elements_can_be_removed() {
        let event = b"event: e\r\ndata: { \"a\\\"\" : 1 ,\r\ndata: \"\":\":\",\"b\\\\\":[ 1 , 2,3 ]}\r\n\r\n";
        let (data, names) = (sse::data(event).unwrap(), ["a\"", "", "b\\"]);
        let members = names.map(|name| json::member(&data, name).unwrap());
        let values: Vec<_> = members.into_iter().chain(json::elements(members[2])).collect();
        for set in 0..1 << values.len() {
            let mut expected: Value = serde_json::from_slice(&data).unwrap();
            let (mut edits, mut out) = (JsonEdits::new(&data), Vec::new());
            for at in (0..values.len()).rev().filter(|at| set >> at & 1 == 1) {
                edits.remove(values[at]);
                match names.get(at) {
                    Some(name) => expected.as_object_mut().unwrap().remove(*name).unwrap(),
                    None => expected["b\\"].as_array_mut().unwrap().remove(at - names.len()),
                };
            }
            edits.write(event, &mut out);
            let edited: Value = serde_json::from_slice(&sse::data(&out).unwrap()).unwrap();
            assert!(edited == expected && out.starts_with(b"event: e"), "{set:b}");
        }
    }
}
