//! Reads and edits one event of vLLM's chat or completion stream, leaving its other bytes alone.

use std::borrow::Cow;

use plimsoll_protocol::{json, sse};

/// Where an event puts the model's text. A completion's `text` counts as content.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Field {
    Reasoning,
    #[default]
    Content,
}

/// Each value is JSON, and lies in `event`.
#[derive(Default)]
#[cfg_attr(test, derive(Debug, PartialEq))]
pub struct Chunk<'e> {
    event: &'e [u8],
    /// The data before the list of choices: the id, the time and the model.
    pub head: &'e [u8],
    pub has_choice: bool,
    has_empty_delta: bool,
    pub reasoning: Option<&'e [u8]>,
    pub content: Option<&'e [u8]>,
    pub has_tool_call: bool,
    pub logprobs: Option<&'e [u8]>,
    pub finish_reason: Option<&'e [u8]>,
    pub stop_reason: Option<&'e [u8]>,
    pub prompt_ids: Option<&'e [u8]>,
    pub token_ids: Option<&'e [u8]>,
    pub usage: Option<&'e [u8]>,
}

impl<'e> Chunk<'e> {
    /// `None` for an event with no list of choices. `usual_head` saves reading most events' heads.
    pub fn read(event: &'e [u8], usual_head: &[u8]) -> Option<Self> {
        let Cow::Borrowed(data) = sse::data(event)? else { return None };
        if let Some(chunk) = Self::read_usual(event, data, usual_head.len()) {
            return Some(chunk);
        }
        let mut chunk = Self { event, ..Self::default() };
        let ends_with_choices = !usual_head.is_empty() && data.ends_with(b"}]}");
        let mut choices = data.strip_prefix(usual_head).filter(|_| ends_with_choices);
        if choices.is_none() {
            json::members(data, |key, value| match key {
                b"choices" => choices = Some(value),
                b"prompt_token_ids" => chunk.prompt_ids = if_set(value),
                b"usage" => chunk.usage = if_set(value),
                _ => {}
            })
            .ok()?;
        }
        chunk.head = &data[..json::place(data, choices?).start];
        let choice = choices?.strip_prefix(b"[")?;
        chunk.has_choice = json::members(choice, |key, value| chunk.note(key, value)).is_ok();
        Some(chunk)
    }

    /// Recognises a chat's event that has only text and ids, as most have, without parsing it.
    /// `head_length` is a guess at where its choices start.
    fn read_usual(event: &'e [u8], data: &'e [u8], head_length: usize) -> Option<Self> {
        let (head, choices) = data.split_at_checked(head_length)?;
        head.strip_suffix(br#","choices":"#)?;
        let delta = choices.strip_prefix(br#"[{"index":0,"delta":{"#)?;
        let content = delta.strip_prefix(br#""content":"#);
        let value = content.or_else(|| delta.strip_prefix(br#""reasoning":"#))?;
        let (text, rest) = value.split_at(json::string_end(value, 1).ok()?);
        let rest = rest.strip_prefix(br#"},"logprobs":null,"finish_reason":null,"token_ids":"#)?;
        let ids = rest.strip_suffix(b"}]}")?;
        let ([b'"', _, _, ..], [b'[', digits @ .., b']']) = (text, ids) else { return None };
        digits.iter().all(|byte| matches!(byte, b'0'..=b'9' | b',')).then(|| Self {
            event,
            head,
            has_choice: true,
            content: content.and(Some(text)),
            reasoning: content.is_none().then_some(text),
            token_ids: Some(ids),
            ..Self::default()
        })
    }

    fn note(&mut self, key: &[u8], value: &'e [u8]) {
        match key {
            b"delta" => {
                self.has_empty_delta = value == b"{}";
                let _ = json::members(value, |key, value| match key {
                    b"content" => self.content = if_set(value),
                    b"reasoning" | b"reasoning_content" => self.reasoning = if_set(value),
                    b"role" => {}
                    _ => self.has_tool_call |= json::is_set(value),
                });
            }
            b"text" => self.content = if_set(value),
            b"logprobs" => self.logprobs = if_set(value),
            b"finish_reason" => self.finish_reason = if_set(value),
            b"stop_reason" => self.stop_reason = if_set(value),
            b"prompt_token_ids" => self.prompt_ids = if_set(value),
            b"token_ids" if value != b"null" => self.token_ids = Some(value),
            _ => {}
        }
    }

    /// The model's text, in the order in which it was written.
    pub fn texts(&self) -> impl Iterator<Item = (Field, &'e [u8])> {
        let fields = [(Field::Reasoning, self.reasoning), (Field::Content, self.content)];
        fields.into_iter().filter_map(|(field, text)| Some((field, text?)))
    }

    /// Whether a parser kept the text back, so that vLLM sent the event for its ids alone.
    pub fn has_only_ids(&self) -> bool {
        self.has_empty_delta
            && self.token_ids.is_some()
            && self.logprobs.is_none()
            && self.finish_reason.is_none()
    }

    pub fn is_abort(&self) -> bool {
        self.finish_reason == Some(b"\"abort\"")
    }

    /// Writes the event with some of its values replaced. An edit within another has no effect.
    pub fn write(&self, edits: &mut [(Option<&[u8]>, &[u8])], out: &mut Vec<u8>) {
        edits.sort_unstable_by_key(|(old, _)| old.map(<[u8]>::as_ptr));
        let mut written = 0;
        for (old, new) in edits {
            let Some(old) = old else { continue };
            let start = json::place(self.event, old).start;
            let Some(before) = self.event.get(written..start) else { continue };
            out.extend_from_slice(before);
            out.extend_from_slice(new);
            written = start + old.len();
        }
        out.extend_from_slice(&self.event[written..]);
    }
}

fn if_set(value: &[u8]) -> Option<&[u8]> {
    json::is_set(value).then_some(value)
}

/// The numbers in a JSON list of token ids or offsets.
pub fn numbers(list: &[u8]) -> impl Iterator<Item = u32> {
    let numbers = list.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let add = |id: u32, digit: &u8| id.saturating_mul(10).saturating_add(u32::from(digit - b'0'));
    numbers.map(move |digits| digits.iter().fold(0, add))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_read_the_same_with_and_without_the_usual_head() {
        let head = r#"{"id":"a","choices":"#;
        for (delta, ids, is_usual) in [
            (r#""content":" a \"b\\""#, "[7]", true),
            (r#""reasoning":"a""#, "[7,8]", true),
            (r#""content":"""#, "[7]", false),
            (r#""content":null"#, "[7]", false),
            (r#""content":"a""#, "null", false),
            (r#""content":"a""#, r#"[7],"other":[8]"#, false),
            (r#""reasoning":"a","content":"b""#, "[7]", false),
        ] {
            let rest = format!(r#""logprobs":null,"finish_reason":null,"token_ids":{ids}"#);
            let data = format!(r#"{head}[{{"index":0,"delta":{{{delta}}},{rest}}}]}}"#);
            let event = sse::encode(data.as_bytes());
            assert_eq!(Chunk::read(&event, head.as_bytes()), Chunk::read(&event, b""), "{data}");
            let usual = Chunk::read_usual(&event, data.as_bytes(), head.len());
            assert_eq!(usual.is_some(), is_usual, "{data}");
        }
    }
}
