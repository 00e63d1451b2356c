//! Compares the text of tokens with what the client was sent, and finds stop strings and markers.

use super::request::EditableBody;

/// A parser holds back at most the start of a marker, or some white space.
const MAX_PARSER_LAG: usize = 256;

/// A request's stop strings.
pub struct Stops {
    strings: Vec<String>,
    is_included: bool,
}

impl Stops {
    pub fn read(body: &EditableBody) -> Self {
        let strings = body.get("stop").map(|only| vec![only]).or(body.get("stop"));
        let is_included = body.get("include_stop_str_in_output") == Some(true);
        Self { strings: strings.unwrap_or_default(), is_included }
    }

    /// How many characters vLLM always holds back, whether or not they start a stop string.
    pub fn held_characters(&self) -> usize {
        let longest = self.strings.iter().map(|stop| stop.chars().count()).max();
        longest.filter(|_| !self.is_included).map_or(0, |longest| longest.saturating_sub(1))
    }

    /// Whether more text could complete a stop string that starts in `text`.
    pub fn may_start_in(&self, text: &str) -> bool {
        let ends_in_prefix =
            |stop: &String| stop.char_indices().skip(1).any(|(at, _)| text.ends_with(&stop[..at]));
        self.strings.iter().any(ends_in_prefix)
    }

    /// The first stop string to end after `checked` bytes of `text`, and where it cuts the text.
    pub fn find(&self, text: &str, checked: usize) -> Option<(&str, usize)> {
        let matches = self.strings.iter().filter_map(|stop| {
            let from = (checked + 1).saturating_sub(stop.len());
            let start = from + memchr::memmem::find(text.as_bytes().get(from..)?, stop.as_bytes())?;
            Some((stop.as_str(), start))
        });
        let (stop, start) = matches.min_by_key(|(stop, start)| start + stop.len())?;
        Some((stop, if self.is_included { start + stop.len() } else { start }))
    }
}

/// Whether the last token of `text` is only part of a character.
pub fn is_partial(text: &str) -> bool {
    text.ends_with(char::REPLACEMENT_CHARACTER)
}

/// Where in `text` the client's `tail` ends, given that at least `held` characters follow it.
pub fn end_of(tail: &[u8], text: &str, held: usize) -> Option<usize> {
    let places = text.char_indices().map(|(at, _)| at).chain([text.len()]);
    let mut latest_first = places.rev().skip(held).take(MAX_PARSER_LAG);
    latest_first.find(|&end| ends_with_shown(&text.as_bytes()[..end], tail))
}

/// `/detokenize` spells out special tokens, which a stream may leave out.
fn ends_with_shown(mut text: &[u8], mut tail: &[u8]) -> bool {
    let whole = tail.len();
    while let [earlier @ .., last] = tail {
        if let Some(rest) = text.strip_suffix(&[*last]) {
            (text, tail) = (rest, earlier);
        } else if let Some(start) = last_marker(text).filter(|_| tail.len() < whole) {
            text = &text[..start];
        } else {
            return false;
        }
    }
    true
}

/// The start of the marker in which `text` ends, such as `</think>` or `[TOOL_CALLS]`.
fn last_marker(text: &[u8]) -> Option<usize> {
    let (&close, inner) = text.split_last()?;
    let (open, is_inside): (u8, fn(&u8) -> bool) = match close {
        b'>' => (b'<', |byte| !byte.is_ascii_whitespace() && *byte != b'<'),
        b']' => (b'[', |byte| byte.is_ascii_uppercase() || b"_/".contains(byte)),
        _ => return None,
    };
    let start = inner.iter().rposition(|byte| !is_inside(byte))?;
    (inner[start] == open && start + 1 < inner.len()).then_some(start)
}

/// Whether one token's text has the form that special tokens and parsers' markers have.
pub fn is_marker(token: &str) -> bool {
    last_marker(token.trim().as_bytes()) == Some(0)
}

/// Whether `text` holds a marker, perhaps spelt in several tokens.
pub fn has_marker(text: &str) -> bool {
    (1..=text.len()).any(|end| last_marker(&text.as_bytes()[..end]).is_some())
}

/// Whether more text could complete a marker that starts in `text`.
pub fn may_start_marker(text: &str) -> bool {
    last_marker(&[text.as_bytes(), b"x>"].concat()).is_some()
}
