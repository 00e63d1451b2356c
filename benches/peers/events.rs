//! The events of a chat stream, as Plimsoll's replica and vLLM 0.32 write them.

use plimsoll_protocol::resume::ResumePoint;
use plimsoll_protocol::sse;

const HEAD: &str = r#"data: {"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk","created":1,"model":"modelled","choices":"#;
const WORDS: [&str; 7] = [" The", " capital", " of", " France", " is", " Paris", r".\n"];
/// The start of the log in a stream's first resume point is this long.
const STATE_HEADER_BYTES: usize = 76;

#[derive(Clone, Copy)]
pub struct EventWriter {
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    pub has_points: bool,
    /// `None` unless the engine is vLLM, which writes null for ids that were not asked for.
    pub has_ids: Option<bool>,
    pub has_usage: bool,
}

impl EventWriter {
    /// The events that go with the token at `index`. One past the last token ends the stream.
    pub fn write(self, index: usize) -> Vec<u8> {
        let Self { prompt_tokens, output_tokens, .. } = self;
        let (mut out, mut log) = (String::new(), String::new());
        if index == 0 {
            let (delta, ids) =
                (r#"{"role":"assistant","content":""}"#, self.ids("prompt_", 0..prompt_tokens));
            out += &format!(
                "{HEAD}[{{\"index\":0,\"delta\":{delta},\"logprobs\":null,\"finish_reason\":null}}]{ids}}}\n\n"
            );
            log = "A".repeat(STATE_HEADER_BYTES);
        }
        let is_last = index == output_tokens;
        let (text, reason) =
            if is_last { ("", r#""stop""#) } else { (WORDS[index % WORDS.len()], "null") };
        let ids = self.ids("", index..index + 1);
        out += &format!(
            "{HEAD}[{{\"index\":0,\"delta\":{{\"content\":\"{text}\"}},\"logprobs\":null,\"finish_reason\":{reason}{ids}}}]}}\n\n"
        );
        if is_last && self.has_usage {
            let total = prompt_tokens + output_tokens;
            out += &format!(
                "{HEAD}[],\"usage\":{{\"prompt_tokens\":{prompt_tokens},\"total_tokens\":{total},\"completion_tokens\":{output_tokens}}}}}\n\n"
            );
        }
        let mut out = out.into_bytes();
        out.extend_from_slice(if is_last { sse::DONE_EVENT } else { b"" });
        if self.has_points {
            // A token of a vocabulary of up to 262,144 takes three bytes.
            log += &format!("{:03}", index % 1000);
            let digest = format!("{index:08}");
            ResumePoint { log: log.as_bytes(), digest: digest.as_bytes() }.write(&mut out);
        }
        out
    }

    /// The field `{prefix}token_ids`, with a made-up id for each of `places`.
    fn ids(self, prefix: &str, places: std::ops::Range<usize>) -> String {
        let Some(has_ids) = self.has_ids else { return String::new() };
        let ids = has_ids.then(|| places.map(|place| place * 7919 % 150_000).collect::<Vec<_>>());
        format!(",\"{prefix}token_ids\":{}", serde_json::json!(ids))
    }
}
