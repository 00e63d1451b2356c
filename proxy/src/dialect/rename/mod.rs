//! Puts the name that a client asked for in place of the upstream's name for the model.
//!
//! Whatever name a response gives is replaced, since a hosted API may answer with a dated version
//! of the name that it was sent. A response that names no model is left so.

mod body;
mod events;

use std::ops::Range;
use std::sync::Arc;

use memchr::memmem;

use crate::config::ModelName;
pub use body::BodyRenamer;
pub use events::EventRenamer;

/// The two names of a request's model, where a `[[model]]` has the first.
#[derive(Clone)]
pub struct ModelNaming {
    pub asked: Arc<ModelName>,
    pub served: Arc<ModelName>,
}

impl ModelNaming {
    /// An `error` with the asked name wherever it mentions the served one. A name of letters alone
    /// could be an ordinary word of the message, so it counts only in quotes.
    pub fn in_error(&self, error: &[u8]) -> Vec<u8> {
        let (served, asked) = (self.served.escaped(), self.asked.escaped());
        let is_word = served.iter().all(u8::is_ascii_alphabetic);
        let (mut out, mut copied) = (Vec::with_capacity(error.len()), 0);
        for start in memmem::find_iter(error, served) {
            let (before, after) = (&error[..start], &error[start + served.len()..]);
            let is_mention = match (before, after) {
                ([.., b'`'], [b'`', ..]) | ([.., b'\''], [b'\'', ..]) => true,
                ([.., b'\\', b'"'], [b'\\', b'"', ..]) => true,
                (_, [b'.', next, ..] | [b':', next, ..]) if is_in_name(next) => false,
                _ => !is_word && !before.last().is_some_and(is_in_name),
            };
            if is_mention && !after.first().is_some_and(is_in_name) {
                out.extend_from_slice(&error[copied..start]);
                out.extend_from_slice(asked);
                copied = start + served.len();
            }
        }
        out.extend_from_slice(&error[copied..]);
        out
    }
}

fn is_in_name(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_/".contains(byte)
}

/// Appends `text` with `name` at `place`.
fn write_renamed(text: &[u8], place: Range<usize>, name: &ModelName, out: &mut Vec<u8>) {
    for piece in [&text[..place.start], &name.json, &text[place.end..]] {
        out.extend_from_slice(piece);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn naming(served: &str) -> ModelNaming {
        ModelNaming { asked: ModelName::new("chat"), served: ModelName::new(served) }
    }

    #[test]
    fn an_error_changes_only_where_it_names_the_model() {
        for (served, error, expected) in [
            ("small", r#"`small` is too small: \"small\""#, r#"`chat` is too small: \"chat\""#),
            (
                "o/q-3",
                "o/q-3, o/q-3.5, o/q-30, xo/q-3, o/q-3.",
                "chat, o/q-3.5, o/q-30, xo/q-3, chat.",
            ),
        ] {
            assert_eq!(naming(served).in_error(error.as_bytes()), expected.as_bytes());
        }
    }

    #[test]
    fn a_body_is_renamed_however_it_is_cut() {
        let body = |name| {
            format!(
                "{{\"a\":[{{\"model\":\"x\"}},\"model\"],\"b\":\"\\\",\\\"model\\\":\\\"x\", \"model\" : {name} }}\n\
                 {{\"model\":{name},\"c\":1}}\n{{\"model\":null}}\n{{\"mod"
            )
        };
        let (given, expected) = (body(r#""a\",b""#), body(r#""chat""#));
        for size in 1..=given.len() {
            let (mut renamer, mut out) = (BodyRenamer::new(&naming("x")), Vec::new());
            given.as_bytes().chunks(size).for_each(|piece| out.extend(renamer.push(piece)));
            out.extend(renamer.finish());
            assert_eq!(String::from_utf8(out).unwrap(), expected, "{size}");
        }
    }

    #[test]
    fn events_are_renamed_in_each_apis_place_and_nowhere_else() {
        let events = [
            r#"data: {"id":"1","model":NAME,"choices":[{"text":"a"}]}"#,
            r#"data: {"id":"1","model":NAME,"choices":[{"text":"\"model\":\"x\""}]}"#,
            r#"data: {"choices":[{"model":"x"}],"model": NAME}"#,
            "event: message_start\r\ndata: {\"message\":{\"model\":NAME}}",
            r#"data: {"response":{"metadata":{"model":"x"},"model":NAME}}"#,
            r#"data: {"content_block":{"input":{"model":"x"}}}"#,
            r#": "model":"x""#,
            "data: [DONE]\n\n",
        ]
        .join("\n\n");
        let mut renamer = EventRenamer::new(naming("x"));
        let renamed = renamer.rename(events.replace("NAME", r#""x""#).as_bytes());
        assert_eq!(String::from_utf8(renamed).unwrap(), events.replace("NAME", r#""chat""#));
        let renamed = renamer.rename(b"data: {\ndata: \"model\":\"x\"}\n\n");
        assert_eq!(renamed, b"data: { \"model\":\"chat\"}\n\n");
    }
}
