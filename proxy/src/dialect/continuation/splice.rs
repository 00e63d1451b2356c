//! Rewrites a continuation's events to read as the rest of the first stream.

use bytes::Bytes;
use plimsoll_protocol::json::parse;
use plimsoll_protocol::sse;
use serde_json::Value;

/// The next upstream did not write the overlap again, so its text does not follow the client's.
pub struct Diverged;

#[derive(Clone)]
pub struct Splice {
    first_chunk: Value,
    /// Text that the client already has, and that this upstream has yet to write again.
    overlap: String,
    /// Tokens of the output that this upstream counts as prompt.
    carried: u64,
}

/// Copies the fields that identify a stream from its `first` chunk.
pub(super) fn copy_identity(first: &Value, chunk: &mut Value) {
    for key in ["id", "object", "created", "model", "system_fingerprint"] {
        if let Some(original) = first.get(key) {
            chunk[key] = original.clone();
        }
    }
}

pub(super) fn set_token_counts(usage: &mut Value, prompt: u64, completion: u64) {
    usage["prompt_tokens"] = prompt.into();
    usage["completion_tokens"] = completion.into();
    usage["total_tokens"] = (prompt + completion).into();
}

impl Splice {
    pub(super) fn new(first_chunk: Value, overlap: String, carried: u64) -> Self {
        Self { first_chunk, overlap, carried }
    }

    /// The event to send in place of `event`; empty if it has nothing new.
    pub fn rewrite(&mut self, event: &[u8]) -> Result<Bytes, Diverged> {
        let chunk = sse::data(event).and_then(|data| parse::<Value>(&data));
        let is_ordinary = |chunk: &Value| {
            chunk["choices"].is_array() && chunk["choices"][0]["finish_reason"] != "abort"
        };
        let Some(mut chunk) = chunk.filter(is_ordinary) else {
            return Ok(Bytes::copy_from_slice(event));
        };
        copy_identity(&self.first_chunk, &mut chunk);
        if let Some(usage) = chunk.get_mut("usage").filter(|usage| usage.is_object()) {
            self.correct(usage);
        }
        if let Some(choice) = chunk["choices"].get_mut(0).filter(|choice| choice.is_object())
            && !self.trim(choice)?
        {
            return Ok(Bytes::new());
        }
        Ok(sse::encode(chunk.to_string().as_bytes()))
    }

    /// Removes what the client has seen, and says whether anything is left.
    fn trim(&mut self, choice: &mut Value) -> Result<bool, Diverged> {
        let mut has_new_content = !choice["finish_reason"].is_null();
        let text = match choice.get_mut("delta").and_then(Value::as_object_mut) {
            Some(delta) => {
                if !self.first_chunk.is_null() {
                    delta.shift_remove("role");
                }
                let is_output = |key: &str| !matches!(key, "content" | "role");
                let has_other = delta.iter().any(|(key, it)| is_output(key) && !is_empty(it));
                has_new_content |= has_other || delta.contains_key("role");
                delta.get_mut("content")
            }
            None => choice.get_mut("text"),
        };
        if let Some(Value::String(text)) = text {
            let shared = text.len().min(self.overlap.len());
            if text.as_bytes()[..shared] != self.overlap.as_bytes()[..shared] {
                return Err(Diverged);
            }
            text.drain(..shared);
            self.overlap.drain(..shared);
            has_new_content |= !text.is_empty();
        }
        if has_new_content && !self.overlap.is_empty() {
            Err(Diverged)
        } else {
            Ok(has_new_content)
        }
    }

    fn correct(&self, usage: &mut Value) {
        let count = |key: &str| usage[key].as_u64().unwrap_or(0);
        let prompt = count("prompt_tokens").saturating_sub(self.carried);
        let completion = count("completion_tokens") + self.carried;
        set_token_counts(usage, prompt, completion);
        if let Some(cached) = usage.pointer_mut("/prompt_tokens_details/cached_tokens") {
            *cached = cached.as_u64().map(|cached| cached.min(prompt)).into();
        }
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The new text, if `pieces` and then a finish reason follow on.
    fn joined(overlap: &str, pieces: &[&str]) -> Option<String> {
        let mut splice = Splice::new(Value::Null, overlap.to_owned(), 0);
        let mut text = String::new();
        for piece in pieces {
            let mut choice = json!({"text": piece});
            splice.trim(&mut choice).ok()?;
            text += choice["text"].as_str()?;
        }
        splice.trim(&mut json!({"finish_reason": "stop"})).ok().map(|_| text)
    }

    #[test]
    fn the_overlap_is_removed_however_it_is_split() {
        assert_eq!(joined("\n\n", &["\n", "\n  x", " y"]).unwrap(), "  x y");
        assert_eq!(joined(" villa", &[" v", "illage"]).unwrap(), "ge");
    }

    #[test]
    fn an_overlap_that_differs_by_a_byte_or_is_left_unfinished_diverges() {
        assert_eq!(joined("\n\n", &[", Optional"]), None);
        assert_eq!(joined("\n    ", &["\n   ", "return"]), None);
        assert_eq!(joined("é", &["è"]), None);
        assert_eq!(joined(" villa", &[" v"]), None);
    }
}
