//! JSON as Python's `json.dumps` writes it, which is what models were trained on.

use std::fmt::Write;

use minijinja::value::{Rest, Serde, ValueKind, ValueOrKwargs};
use minijinja::{Error, Value};

use super::repr::python_number;
use super::{bind, invalid};

struct JsonStyle {
    ensure_ascii: bool,
    indent: Option<String>,
    /// What follows an item, and what follows a key.
    separators: [String; 2],
    sort_keys: bool,
}

/// What the `tojson` filter gives without arguments.
pub fn python_json(value: &serde_json::Value) -> String {
    tojson(&Serde(value).into(), Rest(Vec::new())).expect("any JSON value can be written")
}

pub fn tojson(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(&arguments.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let separators = match separators {
        Some(pair) => {
            let pair: Vec<_> = pair.try_iter()?.map(|separator| separator.to_string()).collect();
            pair.try_into().map_err(|_| invalid("`separators` must be a pair"))?
        }
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned),
    };
    let style = JsonStyle {
        ensure_ascii: ensure_ascii.is_some_and(|on| on.is_true()),
        indent: indent.map(|indent| match indent.as_i64() {
            Some(width) => " ".repeat(width.clamp(0, u8::MAX.into()) as usize),
            None => indent.to_string(),
        }),
        separators,
        sort_keys: sort_keys.is_some_and(|on| on.is_true()),
    };
    let mut json = String::new();
    style.write(&mut json, value, 0)?;
    Ok(json)
}

impl JsonStyle {
    fn write(&self, json: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::Undefined | ValueKind::None => json.push_str("null"),
            ValueKind::Bool => write!(json, "{}", value.is_true())?,
            ValueKind::Number => json.push_str(&python_number(value)),
            ValueKind::String => self.write_string(json, value.as_str().unwrap_or_default())?,
            _ => self.write_container(json, value, depth)?,
        }
        Ok(())
    }

    fn write_container(&self, json: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                json.push_str(&self.separators[0]);
            }
            self.break_line(json, depth + 1);
            if is_map {
                self.write_key(json, item)?;
                self.write(json, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(json, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.break_line(json, depth);
        }
        json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_key(&self, json: &mut String, key: &Value) -> Result<(), Error> {
        let quote = if key.kind() == ValueKind::String { "" } else { "\"" };
        json.push_str(quote);
        self.write(json, key, 0)?;
        json.extend([quote, &self.separators[1]]);
        Ok(())
    }

    fn write_string(&self, json: &mut String, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(invalid)?;
        if !self.ensure_ascii {
            json.push_str(&quoted);
            return Ok(());
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => json.push(byte.into()),
                _ => write!(json, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }

    fn break_line(&self, json: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            json.push('\n');
            json.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }
}
