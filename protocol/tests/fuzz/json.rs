//! The JSON scanner against serde_json.

use plimsoll_protocol::fuzz::{Fuzzer, pieces};
use plimsoll_protocol::json::{self, Cursor, MAX_DEPTH, Punctuation, ScanError, Scanner};
use serde_json::{Map, Value};

const FUZZER: Fuzzer = Fuzzer {
    examples: &[
        r#"{"model":"m","messages":[{"role":"user","content":"a \"b\" \\ {[,:"}],"stream":true}"#,
        "{ \"a\" : [ 1 , -2.5e3 , null ] ,\r\n\t\"\\u0061\" : { \"é\\\\\" : [ [ ] , { } ] } }",
        r#"{"input":[101,2023,2003,1037,3231,102,101,2023,2003,1037,3231,102],"n":"]"}"#,
        r#"{"code":"f(\"a\", \"b\"); g(\"c\\\\\", \"d\"); h(\"e\", \"f\"); i(\"g\", \"h\");\\"}"#,
        r#"[{"a":false},"\ud83d\ude00",0.5]"#,
        r#""text""#,
    ],
    dictionary: &[
        "\"", "\\", "\\\\", "\\\"", "[", "]", "{", "}", ",", ":", " ", "\n", "a", "é", "-0.25,",
        "[],", "\"k\":1,", "{\"k\":", "null", "\\u0022", "\\ud800", "\u{feff}",
    ],
    cases: 5000,
};

#[test]
fn the_scanner_agrees_with_serde_json() {
    FUZZER.run(check);
}

#[test]
fn every_truncation_of_an_object_is_refused() {
    let fuzzer = Fuzzer { cases: 2000, ..FUZZER };
    fuzzer.run(|input| {
        let is_object = serde_json::from_slice::<Map<_, _>>(input).is_ok();
        for cut in (0..input.trim_ascii_end().len()).filter(|_| is_object) {
            assert!(json::members(&input[..cut], |_, _| {}).is_err(), "cut at {cut}");
        }
        is_object && input.len() < 300
    });
}

pub fn check(input: &[u8]) -> bool {
    check_punctuation(input);
    let Ok(expected) = serde_json::from_slice::<Value>(input) else {
        check_termination(input);
        return false;
    };
    assert_eq!(json::is_array(input), expected.is_array());
    assert_eq!(json::members(input, |_, _| {}).is_ok(), expected.is_object());
    assert_eq!(build(input.trim_ascii()), expected);
    assert_eq!(build_with_cursor(&mut Cursor::new(input)), expected);
    true
}

/// On any input, in any pieces, the scanner finds what a byte-by-byte reading finds.
fn check_punctuation(input: &[u8]) {
    let (mut in_string, mut escaped, mut depth) = (false, false, 0usize);
    let mut expected = Vec::new();
    for (at, &byte) in input.iter().enumerate() {
        if in_string {
            in_string = escaped || byte != b'"';
            escaped = !escaped && byte == b'\\';
            continue;
        }
        in_string = byte == b'"';
        let punctuation;
        (punctuation, depth) = match byte {
            b'[' | b'{' => (Punctuation::Open, depth + 1),
            b']' | b'}' => (Punctuation::Close, depth.saturating_sub(1)),
            b',' => (Punctuation::Comma, depth),
            _ => continue,
        };
        expected.push((at + 1, punctuation, depth));
    }
    for pieces in [vec![input], pieces(input)] {
        let (mut scanner, mut found, mut end) = (Scanner::default(), Vec::new(), 0);
        for mut piece in pieces {
            end += piece.len();
            while let Some(punctuation) = scanner.next_punctuation(&mut piece) {
                found.push((end - piece.len(), punctuation, scanner.depth()));
            }
        }
        assert_eq!(found, expected);
    }
    let values = expected.iter().filter(|(_, kind, _)| *kind != Punctuation::Close).count();
    let fits = expected.iter().all(|&(_, _, depth)| depth <= MAX_DEPTH);
    assert_eq!(json::count_values(input), fits.then_some(values).ok_or(ScanError::TooDeep));
}

/// On invalid input, every reader ends without a panic.
fn check_termination(input: &[u8]) {
    let _ = json::members(input, |_, value| drop(json::text(value)));
    assert!(json::elements(input).count() <= input.len());
    let mut cursor = Cursor::new(input);
    for _ in 0..input.len() {
        if !(cursor.leave() || cursor.enter(b'[') || cursor.enter(b'{')) {
            cursor.value();
        }
    }
    assert_eq!(cursor.peek(), None);
}

fn build(value: &[u8]) -> Value {
    let string = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
    match value[0] {
        b'{' => {
            let mut object = Map::new();
            json::members(value, |key, value| drop(object.insert(string(key), build(value))))
                .unwrap();
            object.into()
        }
        b'[' => json::elements(value).map(build).collect(),
        b'"' => string(&json::text(value).unwrap()).into(),
        _ => json::parse(value).unwrap(),
    }
}

fn build_with_cursor(cursor: &mut Cursor) -> Value {
    let string =
        |content: &[u8]| serde_json::from_slice(&[b"\"", content, b"\""].concat()).unwrap();
    if cursor.enter(b'{') {
        let member =
            || (!cursor.leave()).then(|| (string(cursor.value()), build_with_cursor(cursor)));
        Value::Object(std::iter::from_fn(member).collect())
    } else if cursor.enter(b'[') {
        std::iter::from_fn(|| (!cursor.leave()).then(|| build_with_cursor(cursor))).collect()
    } else if cursor.peek() == Some(b'"') {
        Value::String(string(cursor.value()))
    } else {
        serde_json::from_slice(cursor.value()).unwrap()
    }
}
