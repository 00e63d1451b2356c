//! Framing of server-sent events, by the WHATWG rules: a line ends in LF, CR or both, and an empty
//! line ends an event.
//!
//! The proxy relays events as they were written, so this finds their bounds without decoding them.

use std::borrow::Cow;

use bytes::Bytes;
use memchr::{memchr2, memchr2_iter};

use crate::strip_bom;

pub const CONTENT_TYPE: &str = "text/event-stream";
/// The data of the event that closes an OpenAI stream.
pub const DONE_DATA: &[u8] = b"[DONE]";
pub const DONE_EVENT: &[u8] = b"data: [DONE]\n\n";

/// Frames `data`, which holds no line break, as one event.
pub fn encode(data: &[u8]) -> Bytes {
    [b"data: ", data, b"\n\n"].concat().into()
}

/// Regroups a byte stream so that each piece holds only whole events.
#[derive(Debug, Default)]
pub struct Framer {
    partial: Vec<u8>,
    /// Whether it has returned an event. Only before the first may there be a byte order mark.
    has_started: bool,
}

impl Framer {
    /// Returns the events that `chunk` completes, perhaps none. A chunk of whole events is not copied.
    pub fn push<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        let mut whole = self.complete_events(chunk);
        if !self.has_started && !whole.is_empty() {
            self.has_started = true;
            if strip_bom(&whole).len() < whole.len() {
                whole = strip_bom(&whole).to_vec().into();
            }
        }
        whole
    }

    /// The bytes of the unfinished event. A reader of an untrusted stream must bound their length.
    pub fn partial(&self) -> &[u8] {
        &self.partial
    }

    fn complete_events<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        if self.partial.is_empty() {
            let (whole, rest) = chunk.split_at(event_ends(chunk, 0).next_back().unwrap_or(0));
            self.partial.extend_from_slice(rest);
            return whole.into();
        }
        let searched = self.partial.len();
        self.partial.extend_from_slice(chunk);
        let Some(end) = event_ends(&self.partial, searched).next_back() else {
            return Cow::default();
        };
        let rest = self.partial.split_off(end);
        std::mem::replace(&mut self.partial, rest).into()
    }
}

/// Each whole event in `bytes`, with its closing empty line. A spare empty line is an event with
/// no data, and so is the LF of a closing CRLF whose CR ended the previous chunk.
pub fn events(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end = event_ends(bytes, 0).next()?;
        bytes.split_off(..end)
    })
}

/// An event's data lines, joined. `None` for an event that has none, such as a keep-alive comment.
pub fn data(mut event: &[u8]) -> Option<Cow<'_, [u8]>> {
    // A CRLF gives an extra empty line here, which is no data line and so does no harm.
    let lines = std::iter::from_fn(|| {
        let end = memchr2(b'\n', b'\r', event)?;
        Some(&event.split_off(..=end)?[..end])
    });
    let values = lines.filter_map(|line| match line.strip_prefix(b"data")? {
        [b':', b' ', value @ ..] | [b':', value @ ..] | value @ [] => Some(Cow::Borrowed(value)),
        _ => None,
    });
    values.reduce(|mut joined, value| {
        joined.to_mut().push(b'\n');
        joined.to_mut().extend_from_slice(&value);
        joined
    })
}

/// The offset after each empty line at or after `from`. `bytes` starts at the start of a line.
fn event_ends(bytes: &[u8], from: usize) -> impl DoubleEndedIterator<Item = usize> {
    memchr2_iter(b'\n', b'\r', &bytes[from..]).filter_map(move |offset| {
        let at = from + offset;
        let is_empty_line = matches!(bytes[..=at], [_] | [.., b'\n', _] | [.., b'\r', b'\r']);
        is_empty_line.then(|| at + 1 + usize::from(bytes[at..].starts_with(b"\r\n")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAM: &[u8] =
        b"data: one\n\n: ping\r\n\r\nevent: x\r\ndata:two\r\ndata:  three\r\n\r\ndata: cut";

    #[test]
    fn any_chunking_gives_the_same_events() {
        for size in 1..=STREAM.len() {
            let mut framer = Framer::default();
            let mut seen = Vec::new();
            for chunk in STREAM.chunks(size) {
                let whole = framer.push(chunk);
                let filled = events(&whole).filter(|event| event != b"\n");
                seen.extend(filled.map(|event| data(event).map(Cow::into_owned)));
            }
            assert_eq!(
                seen,
                [Some(b"one".to_vec()), None, Some(b"two\n three".to_vec())],
                "{size}"
            );
            assert_eq!(framer.partial(), b"data: cut");
        }
    }

    #[test]
    fn a_carriage_return_alone_ends_a_line() {
        assert_eq!(read(b"data: a\r\rdata: b\rdata: c\n\r"), ["a", "b\nc"]);
    }

    #[test]
    fn a_data_line_needs_no_colon() {
        assert_eq!(read(b"data\ndata: a\ndatum\ndata2\n\n"), ["\na"]);
    }

    #[test]
    fn only_the_first_byte_order_mark_is_dropped() {
        assert_eq!(read("\u{feff}data: a\n\n\u{feff}data: b\n\n".as_bytes()), ["a"]);
    }

    #[test]
    fn a_spare_empty_line_is_not_lost() {
        let stream = b"data: a\n\n\n";
        let whole = Framer::default().push(stream);
        assert_eq!(events(&whole).collect::<Vec<_>>().concat(), stream);
    }

    fn read(stream: &[u8]) -> Vec<String> {
        let whole = Framer::default().push(stream);
        events(&whole)
            .filter_map(data)
            .map(|data| String::from_utf8(data.into()).unwrap())
            .collect()
    }
}
