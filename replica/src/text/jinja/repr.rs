//! Values as Python's `str` and `repr` write them.

use std::borrow::Cow;

use minijinja::Value;
use minijinja::value::ValueKind;

pub fn python_str(value: &Value) -> Cow<'_, str> {
    match value.as_str() {
        Some(text) => text.into(),
        None if value.is_undefined() => "".into(),
        None => python_repr(value).into(),
    }
}

fn python_repr(value: &Value) -> String {
    let items = |write: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(write).collect::<Vec<_>>().join(", ")
    };
    match value.kind() {
        ValueKind::Number => python_number(value),
        ValueKind::Seq | ValueKind::Iterable => {
            let items = items(&|item| python_repr(&item));
            match value.len() {
                Some(1) if value.is_tuple() => format!("({items},)"),
                _ if value.is_tuple() => format!("({items})"),
                _ => format!("[{items}]"),
            }
        }
        ValueKind::Map => {
            let entry = |key: Value| {
                let item = value.get_item(&key).unwrap_or_default();
                format!("{}: {}", python_repr(&key), python_repr(&item))
            };
            format!("{{{}}}", items(&entry))
        }
        _ => format!("{value:?}"),
    }
}

/// Rust's `Debug` uses an exponent for the same numbers as Python. Python adds a sign and pads it to
/// two digits.
pub fn python_number(number: &Value) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse().ok()?))) {
        Some::<(_, i32)>((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
