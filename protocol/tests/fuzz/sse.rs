//! Event framing against a line-by-line reading of the WHATWG rules for `text/event-stream`.

use plimsoll_protocol::fuzz::{Fuzzer, pieces};
use plimsoll_protocol::sse::{self, Framer};
use plimsoll_protocol::strip_bom;

const FUZZER: Fuzzer = Fuzzer {
    examples: &[
        "data: {\"a\":1}\n\ndata: [DONE]\n\n",
        ": ping\r\n\r\nevent: x\r\nid: 1\r\ndata:two\r\ndata:  three\r\n\r\ndata: cut",
    ],
    dictionary: &["\n", "\r", "\r\n", "\n\n", "data", "data:", "data: ", ":", " ", "x", "\u{feff}"],
    cases: 5000,
};

#[test]
fn any_split_gives_the_events_that_the_standard_defines() {
    FUZZER.run(check);
}

pub fn check(stream: &[u8]) -> bool {
    let expected = read_by_the_standard(stream);
    for pieces in [vec![stream], pieces(stream)] {
        assert_eq!(read(&pieces), expected);
    }
    !expected.is_empty()
}

/// The data of each event. It also checks that relaying the events and the rest loses no byte.
pub fn read(pieces: &[&[u8]]) -> Vec<Vec<u8>> {
    let (mut framer, mut found, mut relayed) = (Framer::default(), Vec::new(), Vec::new());
    for piece in pieces {
        for event in sse::events(&framer.push(piece)) {
            found.extend(sse::data(event).map(Vec::from));
            relayed.extend_from_slice(event);
        }
    }
    let stream = pieces.concat();
    let expected = if relayed.is_empty() { &stream } else { strip_bom(&stream) };
    assert_eq!([&relayed, framer.partial()].concat(), expected);
    found
}

fn read_by_the_standard(stream: &[u8]) -> Vec<Vec<u8>> {
    let (mut events, mut data) = (Vec::new(), Vec::new());
    let mut rest = strip_bom(stream);
    while let Some(end) = rest.iter().position(|byte| b"\r\n".contains(byte)) {
        let line = &rest[..end];
        rest = rest[end..].strip_prefix(b"\r\n").unwrap_or(&rest[end + 1..]);
        let mut parts = line.splitn(2, |&byte| byte == b':');
        let (field, value) = (parts.next().unwrap(), parts.next().unwrap_or_default());
        if field == b"data" {
            data.extend_from_slice(value.strip_prefix(b" ").unwrap_or(value));
            data.push(b'\n');
        } else if line.is_empty() && data.pop().is_some() {
            events.push(std::mem::take(&mut data));
        }
    }
    events
}
