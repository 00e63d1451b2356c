//! Takes a custom tool's input out of the arguments that the model writes, as they are written.

/// The one parameter of the function that stands for a custom tool.
pub const INPUT_KEY: &str = "input";
/// What comes before the input's first character, less any white space.
const OPENING: &str = r#"{"input":""#;

#[derive(Default)]
pub struct InputDecoder {
    state: DecoderState,
    /// The opening so far, or an unfinished escape.
    held: String,
}

#[derive(Clone, Copy)]
enum DecoderState {
    Opening {
        matched: usize,
    },
    Input,
    Closed,
    /// The arguments have another form, and are passed on as they are.
    Verbatim,
}

impl Default for DecoderState {
    fn default() -> Self {
        Self::Opening { matched: 0 }
    }
}

impl InputDecoder {
    /// The part of the input that more of the arguments make certain.
    pub fn push(&mut self, arguments: &str) -> String {
        let mut input = String::new();
        for character in arguments.chars() {
            self.held.push(character);
            match self.state {
                DecoderState::Opening { .. } if character.is_whitespace() => continue,
                DecoderState::Opening { matched } if OPENING[matched..].starts_with(character) => {
                    if matched + 1 < OPENING.len() {
                        self.state = DecoderState::Opening { matched: matched + 1 };
                        continue;
                    }
                    self.state = DecoderState::Input;
                }
                DecoderState::Opening { .. } | DecoderState::Verbatim => {
                    self.state = DecoderState::Verbatim;
                    input += &self.held;
                }
                DecoderState::Input if self.held == "\"" => self.state = DecoderState::Closed,
                DecoderState::Input if self.held.starts_with('\\') => {
                    if is_unfinished(&self.held) {
                        continue;
                    }
                    let unescaped = serde_json::from_str::<String>(&format!("\"{}\"", self.held));
                    input += unescaped.as_deref().unwrap_or(&self.held);
                }
                DecoderState::Input => input.push(character),
                DecoderState::Closed => {}
            }
            self.held.clear();
        }
        input
    }
}

fn is_unfinished(escape: &str) -> bool {
    let length = match escape.as_bytes() {
        // A high surrogate needs the low one that follows it.
        [_, b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
        [_, b'u', ..] => 6,
        _ => 2,
    };
    escape.len() < length
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_input_is_the_same_wherever_the_arguments_are_cut() {
        for (arguments, expected) in [
            (r#"{ "input": " a\n\"é\\\u00e9\ud83e\udd80" }"#, " a\n\"é\\é🦀"),
            (r#"{"input":""}"#, ""),
            (r#"{"inputs": "a\n"}"#, r#"{"inputs": "a\n"}"#),
        ] {
            for (cut, _) in arguments.char_indices() {
                let mut decoder = InputDecoder::default();
                let input = decoder.push(&arguments[..cut]) + &decoder.push(&arguments[cut..]);
                assert_eq!(input, expected);
            }
        }
    }
}
