//! Keys and tokens, written in place or taken from the environment or a file.

use std::{fmt, path::Path, str::FromStr};

use toml::de::DeValue;

const FORMS: &str = r#"must be "text", { env = "NAME" } or { file = "path" }"#;

/// Text that fits in an HTTP header and never shows in a log or an error.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// The key in an environment variable, if that is set.
    pub fn in_environment(variable: &str) -> Result<Option<Self>, String> {
        let secret = std::env::var_os(variable).map(|text| text.to_string_lossy().parse());
        secret.transpose().map_err(|why| format!("{variable} {why}"))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl FromStr for Secret {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "" => Err("must not be empty".into()),
            key if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Self(key.to_owned())),
            _ => Err("must be printable ASCII with no spaces, and without \"Bearer\"".into()),
        }
    }
}

pub(crate) fn one(value: &DeValue, folder: &Path) -> Result<Secret, String> {
    match <[Secret; 1]>::try_from(many(value, folder)?) {
        Ok([secret]) => Ok(secret),
        Err(several) => Err(format!("must be one key, not {}", several.len())),
    }
}

/// Reads at least one key. An empty list or file is an error, as no keys would mean no authentication.
pub(crate) fn many(value: &DeValue, folder: &Path) -> Result<Vec<Secret>, String> {
    let lists = match value.as_array() {
        Some(items) if items.is_empty() => {
            return Err("is an empty list; remove the line to go without keys".into());
        }
        Some(items) => items.iter().map(|i| source(i.get_ref(), folder)).collect(),
        None => vec![source(value, folder)],
    };
    Ok(lists.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
}

fn source(value: &DeValue, folder: &Path) -> Result<Vec<Secret>, String> {
    if let Some(text) = value.as_str() {
        // Taken literally, "${API_KEY}" would be a key that anyone can guess.
        if let Some(name) = variable_reference(text) {
            return Err(format!(r#"is not expanded; write {{ env = "{name}" }}"#));
        }
        return Ok(vec![text.parse()?]);
    }
    let table = value.as_table().filter(|table| table.len() == 1);
    let (kind, name) = table.and_then(|table| table.iter().next()).ok_or(FORMS)?;
    let (origin, text) = match (kind.get_ref().as_ref(), name.get_ref().as_str()) {
        ("env", Some(name)) => (
            format!("the environment variable {name}"),
            std::env::var(name).map_err(|_| "is not set".to_owned()),
        ),
        ("file", Some(path)) => (
            format!("the file {}", folder.join(path).display()),
            crate::read_text(&folder.join(path)).map_err(|e| format!("cannot be read: {e}")),
        ),
        _ => return Err(FORMS.into()),
    };
    let keys = text.and_then(|text| keys_in(&text));
    keys.map_err(|why| format!("{origin} {why}"))
}

fn variable_reference(text: &str) -> Option<&str> {
    let name = text.strip_prefix('$')?.trim_matches(['{', '}']);
    let is_name = |byte: u8| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_';
    name.bytes().all(is_name).then_some(name)
}

fn keys_in(text: &str) -> Result<Vec<Secret>, String> {
    let lines = text.lines().map(str::trim).zip(1..);
    let keys = lines
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, number)| line.parse().map_err(|why| format!("line {number}: {why}")))
        .collect::<Result<Vec<_>, _>>()?;
    if keys.is_empty() {
        return Err("holds no key".into());
    }
    Ok(keys)
}
