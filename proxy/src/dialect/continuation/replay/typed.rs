//! Takes apart an event of the Responses or the Messages API, where each has a `type`.
//!
//! A delta continues the text of its block or item. Any other event, known or not, is one unit.

use plimsoll_protocol::json::{self, ScanError, is_set};
use plimsoll_protocol::sse;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::part::{ChoiceParts, Content, Key, Part, Stage, hash, token_of};

/// Reads the events of one answer, in order.
#[derive(Clone, Default)]
pub struct TypedReader {
    /// llama-server gives no `output_index`, so these counts stand in for it.
    items_added: u32,
    items_done: u32,
}

#[derive(Default)]
struct TypedFields<'e> {
    kind: &'e [u8],
    index: Option<&'e [u8]>,
    part_index: &'e [u8],
    delta: &'e [u8],
    logprobs: Option<&'e [u8]>,
    item: &'e [u8],
    response: &'e [u8],
    /// The event has a field that no delta is known to have.
    has_other: bool,
}

impl<'e> TypedFields<'e> {
    fn read(data: &'e [u8], visit: &mut dyn FnMut(Part<'e>)) -> Result<Self, ScanError> {
        let mut fields = Self::default();
        json::members(data, |name, value| match name {
            b"type" => fields.kind = value.get(1..value.len() - 1).unwrap_or_default(),
            b"delta" => fields.delta = value,
            _ if !is_set(value) => {}
            b"index" | b"output_index" => fields.index = Some(value),
            b"content_index" | b"summary_index" => fields.part_index = value,
            b"logprobs" => fields.logprobs = Some(value),
            b"item" => fields.item = value,
            b"response" => fields.response = value,
            b"sequence_number" => visit(Part::SequenceNumber(value)),
            b"item_id" | b"call_id" => visit(Part::Reference(value)),
            b"response_id" => visit(Part::Constant(Key::of(b"id"), value)),
            b"obfuscation" => {}
            _ => fields.has_other = true,
        })?;
        Ok(fields)
    }
}

impl TypedReader {
    pub fn read<'e>(
        &mut self,
        data: &'e [u8],
        visit: &mut dyn FnMut(Part<'e>),
    ) -> Result<(), ScanError> {
        if data == sse::DONE_DATA {
            visit(Part::End);
            return Ok(());
        }
        let event = TypedFields::read(data, visit)?;
        let kind = Key::of(event.kind);
        let channel = kind.child(event.index.unwrap_or(&self.items_added.to_le_bytes()));
        let channel = channel.child(event.part_index);
        if !event.response.is_empty() {
            read_response(event.response, visit);
        }
        let mut parts = ChoiceParts { choice: Key::default(), visit };
        let compared = match event.kind {
            b"keepalive" => return Ok(()),
            b"response.output_text.delta"
            | b"response.refusal.delta"
            | b"response.reasoning_text.delta"
            | b"response.reasoning_summary_text.delta"
            | b"response.function_call_arguments.delta"
            | b"response.custom_tool_call_input.delta"
                if !event.has_other =>
            {
                if is_set(event.delta) {
                    parts.text(channel, Stage::Text, true, event.delta);
                }
                if let Some(list) = event.logprobs {
                    parts.per_token(channel.child(b"logprobs"), list, token_of);
                }
                return Ok(());
            }
            b"content_block_delta" if !event.has_other => match block_text(event.delta) {
                Some((name, text)) => {
                    if is_set(text) {
                        parts.text(channel.child(name), Stage::Text, true, text);
                    }
                    return Ok(());
                }
                None => digest(data),
            },
            // These repeat the request, and hold nothing that the model wrote.
            b"message_start" | b"response.created" | b"response.in_progress" => 0,
            b"message_stop" | b"response.completed" | b"response.incomplete" => {
                (parts.visit)(Part::End);
                0
            }
            b"response.output_item.added" | b"response.output_item.done" => {
                let is_added = event.kind.ends_with(b"added");
                let count = if is_added { &mut self.items_added } else { &mut self.items_done };
                *count = count.wrapping_add(1);
                let item = kind.child(&count.to_le_bytes());
                item_ids(event.item, |name, id| (parts.visit)(Part::Id(item.child(name), id)));
                digest(data)
            }
            _ => digest(data),
        };
        parts.push(channel, Stage::Other, Content::Unit(compared), data);
        Ok(())
    }
}

fn read_response<'e>(response: &'e [u8], visit: &mut dyn FnMut(Part<'e>)) {
    let _ = json::members(response, |name, value| match name {
        b"id" | b"created_at" if is_set(value) => visit(Part::Constant(Key::of(name), value)),
        b"output" => {
            for item in json::elements(value) {
                item_ids(item, |_, id| visit(Part::Reference(id)));
            }
        }
        _ => {}
    });
}

fn item_ids<'e>(item: &'e [u8], mut visit: impl FnMut(&[u8], &'e [u8])) {
    let _ = json::members(item, |name, value| {
        if matches!(name, b"id" | b"call_id") && is_set(value) {
            visit(name, value);
        }
    });
}

/// The name and the value of the text in a block's delta, if it holds nothing else.
fn block_text(delta: &[u8]) -> Option<(&'static [u8], &[u8])> {
    let (mut text, mut fields) = (None, 0);
    let scanned = json::members(delta, |name, value| {
        let known = [&b"text"[..], b"thinking", b"partial_json"].into_iter().find(|it| *it == name);
        if name != b"type" && value != b"null" {
            (text, fields) = (known.map(|name| (name, value)), fields + 1);
        }
    });
    text.filter(|_| scanned.is_ok() && fields == 1)
}

/// A hash of an event, less what differs between two equal answers.
fn digest(data: &[u8]) -> u64 {
    digest_within(data, 4)
}

/// `depth` bounds how often each byte is scanned. What lies deeper must match as it is written.
fn digest_within(value: &[u8], depth: u8) -> u64 {
    let mix = |hash: u64, seed| xxh3_64_with_seed(&hash.to_le_bytes(), seed);
    match (value, depth.checked_sub(1)) {
        ([b'[', ..], Some(depth)) => {
            json::elements(value).fold(0, |all, one| mix(digest_within(one, depth), all))
        }
        ([b'{', ..], Some(depth)) => {
            let mut sum = 0_u64;
            let _ = json::members(value, |name, value| {
                let field = match name {
                    _ if !is_set(value) => return,
                    // vLLM's signature is a random number.
                    b"id" | b"item_id" | b"call_id" | b"response_id" | b"signature"
                    | b"encrypted_content" | b"sequence_number" | b"obfuscation" | b"logprobs"
                    | b"usage" => return,
                    b"item" | b"part" | b"content" | b"summary" | b"content_block" | b"delta" => {
                        digest_within(value, depth)
                    }
                    // A call's input is the model's, even where it has a field named `id`.
                    _ => hash(value),
                };
                sum = sum.wrapping_add(xxh3_64_with_seed(name, field));
            });
            sum
        }
        _ => hash(value),
    }
}
