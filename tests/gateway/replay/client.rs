//! Reads a stream as a client does, into a form that is the same however it was chunked.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::helpers::events;

/// Panics if an id changes within the stream, or a sequence number is out of order.
pub fn assemble(stream: &str) -> Vec<Value> {
    let (mut whole, mut attempts) = (Vec::<Value>::new(), HashMap::new());
    for (number, mut event) in events(stream).into_iter().enumerate() {
        normalise(&mut event, &mut attempts);
        let fields = event.as_object_mut().unwrap();
        assert!(fields.shift_remove("sequence_number").is_none_or(|it| it == number), "{stream}");
        if fields.contains_key("choices") {
            fields.retain(|name, _| name != "id" && name != "created");
        }
        match whole.last_mut() {
            Some(last) if continues(last, &event) => accumulate(last, event),
            _ => whole.push(event),
        }
    }
    whole.push(json!({"done": stream.matches("data: [DONE]").count()}));
    whole
}

fn continues(last: &Value, event: &Value) -> bool {
    let is_delta = event["type"].as_str().is_none_or(|kind| kind.ends_with("delta"));
    let place = ["/type", "/delta/type", "/index", "/output_index", "/item_id", "/usage"];
    let is_same_place = place.iter().all(|path| last.pointer(path) == event.pointer(path));
    is_delta && is_same_place && event.get("usage").is_none()
}

/// Removes what tells attempts apart, and checks that each id keeps the attempt that it came from.
fn normalise(value: &mut Value, attempts: &mut HashMap<String, String>) {
    let mut check = |name: &str, attempt: String| {
        assert_eq!(*attempts.entry(name.into()).or_insert(attempt.clone()), attempt, "{name}");
    };
    match value {
        Value::String(text) => {
            if let Some((name, attempt)) = text.split_once('-') {
                check(name, attempt.into());
                *text = name.into();
            }
        }
        Value::Number(number) if number.is_f64() => {
            *value = json!((number.as_f64().unwrap() * 1e3).round());
        }
        Value::Array(values) => values.iter_mut().for_each(|value| normalise(value, attempts)),
        Value::Object(fields) => {
            for name in ["created", "created_at"] {
                fields.shift_remove(name).inspect(|time| check(name, time.to_string()));
            }
            fields.values_mut().for_each(|value| normalise(value, attempts));
        }
        _ => {}
    }
}

/// Strings and lists are joined, and objects with an `index` are merged, as OpenAI's clients do.
fn accumulate(whole: &mut Value, piece: Value) {
    match (whole, piece) {
        (_, Value::Null) => {}
        (Value::String(whole), Value::String(piece)) => whole.push_str(&piece),
        (Value::Object(whole), Value::Object(piece)) => {
            for (name, value) in piece {
                let field = whole.entry(&name).or_insert(Value::Null);
                match &*name {
                    "type" | "item_id" => *field = value,
                    _ => accumulate(field, value),
                }
            }
        }
        (Value::Array(whole), Value::Array(piece)) => {
            for entry in piece {
                let index = entry.get("index");
                match whole.iter_mut().find(|it| index.is_some() && it.get("index") == index) {
                    Some(known) => accumulate(known, entry),
                    None => whole.push(entry),
                }
            }
            whole.sort_by_key(|entry| entry["index"].as_u64());
        }
        (whole, piece) => *whole = piece,
    }
}
