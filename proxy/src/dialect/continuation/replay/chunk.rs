//! Takes apart an event of a chat or a completion.

use plimsoll_protocol::json::{self, ScanError, is_set};
use plimsoll_protocol::sse;

use super::part::{ChoiceParts, Content, Key, Part, Stage, hash, token_of};

pub fn read<'e>(data: &'e [u8], visit: &mut dyn FnMut(Part<'e>)) -> Result<(), ScanError> {
    if data == sse::DONE_DATA {
        visit(Part::End);
        return Ok(());
    }
    let (mut usage, mut has_choice) = (None, false);
    let mut parts = ChoiceParts { choice: Key::default(), visit };
    json::members(data, |name, value| match name {
        _ if !is_set(value) => {}
        b"id" | b"created" => (parts.visit)(Part::Constant(Key::of(name), value)),
        b"choices" => json::elements(value).for_each(|choice| {
            has_choice = true;
            read_choice(choice, parts.visit);
        }),
        b"usage" => usage = Some(value),
        // These describe the server or its work, and not the answer.
        b"object"
        | b"model"
        | b"system_fingerprint"
        | b"service_tier"
        | b"obfuscation"
        | b"timings"
        | b"prompt_progress"
        | b"metrics" => {}
        _ => parts.exact(Key::of(name), Stage::Other, value),
    })?;
    if let Some(usage) = usage.filter(|_| !has_choice) {
        // llama-server sends one for each choice, in the order in which they finish.
        let tokens = json::member(usage, "completion_tokens").unwrap_or_default();
        parts.push(Key::of(b"usage").child(tokens), Stage::Parallel, Content::Unit(0), usage);
    }
    Ok(())
}

/// The key under `parent` of an object that has an `index`.
fn indexed(parent: Key, object: &[u8]) -> Key {
    let is_first = object.starts_with(b"{\"index\":0,");
    parent.child(if is_first { b"0" } else { json::member(object, "index").unwrap_or(b"0") })
}

fn read_choice<'e>(choice: &'e [u8], visit: &mut dyn FnMut(Part<'e>)) {
    visit(Part::Container(choice));
    let key = indexed(Key::default(), choice);
    let mut parts = ChoiceParts { choice: key, visit };
    read_object(key, choice, &mut parts, |parts, channel, name, value| match name {
        b"index" | b"usage" => {}
        b"text" => parts.text(channel, Stage::Text, true, value),
        b"delta" => read_object(channel, value, parts, read_delta_field),
        b"logprobs" => read_object(channel, value, parts, read_logprobs),
        b"token_ids" => parts.per_token(channel, value, |id| id),
        b"prompt_token_ids" => parts.exact(channel, Stage::Opening, value),
        b"finish_reason" | b"stop_reason" | b"matched_stop" => {
            parts.push(channel, Stage::Finish, Content::Label(hash(value)), value);
        }
        _ => parts.exact(channel, Stage::Other, value),
    });
}

/// Calls `read_field` with the channel, name and value of each field that is set.
fn read_object<'v, 'e>(
    key: Key,
    object: &'e [u8],
    parts: &mut ChoiceParts<'v, 'e>,
    mut read_field: impl FnMut(&mut ChoiceParts<'v, 'e>, Key, &[u8], &'e [u8]),
) {
    let scanned = json::members(object, |name, value| {
        if is_set(value) {
            read_field(parts, key.child(name), name, value);
        }
    });
    if scanned.is_err() {
        parts.exact(key, Stage::Other, object);
    }
}

fn read_delta_field<'e>(
    parts: &mut ChoiceParts<'_, 'e>,
    channel: Key,
    name: &[u8],
    value: &'e [u8],
) {
    match name {
        b"role" => parts.push(channel, Stage::Opening, Content::Label(hash(value)), value),
        b"reasoning" | b"reasoning_content" => parts.text(channel, Stage::Reasoning, false, value),
        b"content" | b"refusal" => parts.text(channel, Stage::Text, false, value),
        b"function_call" => read_function(channel, value, parts),
        b"tool_calls" if value.starts_with(b"[") => {
            (parts.visit)(Part::Container(value));
            json::elements(value).for_each(|call| read_call(indexed(channel, call), call, parts));
        }
        _ => parts.exact(channel, Stage::Other, value),
    }
}

fn read_call<'e>(key: Key, call: &'e [u8], parts: &mut ChoiceParts<'_, 'e>) {
    (parts.visit)(Part::Container(call));
    let mut function = None;
    read_object(key, call, parts, |parts, channel, name, value| match name {
        b"index" | b"type" => {}
        b"id" => {
            (parts.visit)(Part::Id(channel, value));
            parts.push(channel, Stage::Call, Content::Label(0), value);
        }
        b"function" | b"custom" => function = Some((channel, value)),
        _ => parts.exact(channel, Stage::Other, value),
    });
    if let Some((channel, function)) = function {
        read_function(channel, function, parts);
    }
}

fn read_function<'e>(key: Key, function: &'e [u8], parts: &mut ChoiceParts<'_, 'e>) {
    let mut arguments = None;
    read_object(key, function, parts, |parts, channel, name, value| match name {
        b"name" => parts.text(channel, Stage::Call, false, value),
        b"arguments" | b"input" => arguments = Some((channel, value)),
        _ => parts.exact(channel, Stage::Other, value),
    });
    // They follow the name, whichever the JSON has first.
    if let Some((channel, arguments)) = arguments {
        parts.text(channel, Stage::Call, true, arguments);
    }
}

fn read_logprobs<'e>(parts: &mut ChoiceParts<'_, 'e>, channel: Key, name: &[u8], list: &'e [u8]) {
    match name {
        b"content" | b"refusal" => parts.per_token(channel, list, token_of),
        b"tokens" => parts.per_token(channel, list, |token| token),
        b"token_logprobs" | b"top_logprobs" | b"text_offset" => {
            parts.per_token(channel, list, |_| b"");
        }
        _ => parts.exact(channel, Stage::Other, list),
    }
}
