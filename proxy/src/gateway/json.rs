//! Finds values in JSON text without building or validating them.
//!
//! The proxy needs a few fields of each body and event, and leaves the verdict on the rest to the
//! replica.

use std::borrow::Cow;

use plimsoll_protocol::skip::{ScanError, container_end, string_end};

/// Calls `visit` with each key of an object, unescaped, and the text of its value.
pub fn members<'a>(
    object: &'a [u8],
    mut visit: impl FnMut(&[u8], &'a [u8]),
) -> Result<(), ScanError> {
    let mut rest = object.strip_prefix(b"\xef\xbb\xbf").unwrap_or(object);
    if rest.trim_ascii_start().starts_with(b"[") {
        take_value(&mut rest)?;
    }
    expect(&mut rest, b'{')?;
    if expect(&mut rest, b'}').is_ok() {
        return Ok(());
    }
    loop {
        let key = text(take_value(&mut rest)?).ok_or(ScanError::Malformed)?;
        expect(&mut rest, b':')?;
        visit(&key, take_value(&mut rest)?);
        if expect(&mut rest, b',').is_err() {
            return expect(&mut rest, b'}');
        }
    }
}

/// The text of the value under `key`. Of duplicates the last counts, as in Python.
pub fn member<'a>(object: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let mut found = None;
    let scanned = members(object, |name, value| {
        if name == key.as_bytes() {
            found = Some(value);
        }
    });
    scanned.ok().and(found)
}

/// The text of each element of an array; nothing for any other value.
pub fn elements(array: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = array;
    let mut separator = b'[';
    std::iter::from_fn(move || {
        expect(&mut rest, std::mem::replace(&mut separator, b',')).ok()?;
        take_value(&mut rest).ok()
    })
}

/// Whether `body` is one whole array.
pub fn is_array(body: &[u8]) -> bool {
    let mut rest = body.trim_ascii();
    rest.starts_with(b"[") && take_value(&mut rest).is_ok() && rest.is_empty()
}

/// The content of a string value.
pub fn text(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    let content = value.strip_prefix(b"\"")?.strip_suffix(b"\"")?;
    if !content.contains(&b'\\') {
        return Some(Cow::Borrowed(content));
    }
    let unescaped: String = serde_json::from_slice(value).ok()?;
    Some(Cow::Owned(unescaped.into_bytes()))
}

pub fn parse<T: serde::de::DeserializeOwned>(value: &[u8]) -> Option<T> {
    plimsoll_protocol::lax::parse(str::from_utf8(value).ok()?)
}

/// Whether a value says something: it is not null, false or empty.
pub fn is_set(value: &[u8]) -> bool {
    !matches!(value, b"null" | b"false" | b"\"\"" | b"[]" | b"{}")
}

fn expect(rest: &mut &[u8], byte: u8) -> Result<(), ScanError> {
    match rest.trim_ascii_start() {
        [first, after @ ..] if *first == byte => {
            *rest = after;
            Ok(())
        }
        _ => Err(ScanError::Malformed),
    }
}

fn take_value<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], ScanError> {
    let bytes = rest.trim_ascii_start();
    let length = match bytes.first() {
        Some(b'"') => string_end(bytes, 1)?,
        Some(b'{' | b'[') => container_end(bytes)?,
        _ => bytes
            .iter()
            .position(|byte| matches!(byte, b',' | b'}' | b']' | ..=b' '))
            .filter(|&length| length > 0)
            .ok_or(ScanError::Malformed)?,
    };
    *rest = &bytes[length..];
    Ok(&bytes[..length])
}

#[cfg(test)]
mod tests {
    use plimsoll_protocol::skip::MAX_DEPTH;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};
    use serde_json::{Value, json};

    use super::*;

    fn random_text(rng: &mut StdRng) -> String {
        let alphabet = ['"', '\\', '{', ']', ',', ':', 'a', 'é', '\n', ' '];
        let longest = if rng.random_bool(0.2) { 200 } else { 20 };
        (0..rng.random_range(0..longest)).map(|_| alphabet[rng.random_range(0..10)]).collect()
    }

    fn random_object(rng: &mut StdRng, depth: u32) -> Value {
        let fields = 0..rng.random_range(0..4);
        Value::Object(fields.map(|_| (random_text(rng), random_value(rng, depth))).collect())
    }

    fn random_value(rng: &mut StdRng, depth: u32) -> Value {
        match rng.random_range(0..if depth == 0 { 3 } else { 5 }) {
            0 => Value::Null,
            1 => json!(-1.5),
            2 => random_text(rng).into(),
            3 => (0..rng.random_range(0..4)).map(|_| random_value(rng, depth - 1)).collect(),
            _ => random_object(rng, depth - 1),
        }
    }

    #[test]
    fn agrees_with_serde_and_refuses_every_truncation() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..100 {
            let object = random_object(&mut rng, 3);
            for text in [format!("{object}"), format!("{object:#}")] {
                let mut found = serde_json::Map::new();
                members(text.as_bytes(), |key, value| {
                    let parsed: Value = parse(value).unwrap();
                    let items: Vec<Value> = elements(value).filter_map(parse).collect();
                    assert_eq!(items, parsed.as_array().cloned().unwrap_or_default());
                    found.insert(str::from_utf8(key).unwrap().to_owned(), parsed);
                })
                .unwrap();
                assert_eq!(Value::Object(found), object);
                for cut in 0..text.len() {
                    assert!(members(&text.as_bytes()[..cut], |_, _| {}).is_err());
                }
            }
        }
    }

    #[test]
    fn a_long_list_of_numbers_hides_nothing_after_it() {
        for count in 0..40 {
            let list = format!(r#"[{}"]",{{"b":[1]}}]"#, "-0.25,".repeat(count));
            let object = format!(r#"{{"a":{list},"c":2}}"#);
            assert_eq!(member(object.as_bytes(), "a"), Some(list.as_bytes()));
        }
    }

    #[test]
    fn keys_are_read_as_python_reads_them() {
        let body = b"\xef\xbb\xbf { \"model\" : 1, \"mod\\u0065l\": 2 }";
        assert_eq!(member(body, "model"), Some(&b"2"[..]));
    }

    #[test]
    fn nesting_is_limited_exactly() {
        let scan = |depth: usize| {
            let text = format!("{{\"a\":{}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1));
            members(text.as_bytes(), |_, _| {})
        };
        assert_eq!(scan(MAX_DEPTH), Ok(()));
        assert_eq!(scan(MAX_DEPTH + 1), Err(ScanError::TooDeep));
        assert_eq!(members(&[b'['; 1000], |_, _| {}), Err(ScanError::TooDeep));
    }
}
