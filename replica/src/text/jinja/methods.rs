//! Python's methods of strings, lists and dictionaries, beyond those of `pycompat`.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::{as_integer, as_text, bind, invalid};

pub fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    if let Some(text) = value.as_str()
        && let Some(result) = string_method(state, text, method, arguments)?
    {
        return Ok(result);
    }
    match (value.kind(), method, arguments) {
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy", []) => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index", [wanted]) => {
            let position = value.try_iter()?.position(|item| item == *wanted);
            position.map(Value::from).ok_or_else(|| invalid("the item is not in the list"))
        }
        // Slices and sums of lists are lazy in minijinja, and are lists in Python.
        (ValueKind::Iterable, ..) => {
            let list = value.try_iter()?.collect();
            pycompat::unknown_method_callback(state, &list, method, arguments)
        }
        _ => pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

fn string_method(
    state: &State,
    text: &str,
    method: &str,
    arguments: &[Value],
) -> Result<Option<Value>, Error> {
    let only_argument = || match arguments {
        [argument] => argument.as_str().ok_or_else(|| invalid(format!("{method} takes a string"))),
        _ => Err(invalid(format!("{method} takes one argument"))),
    };
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => strip(text, method, arguments)?.into(),
        "split" | "rsplit" => split(text, method == "rsplit", arguments)?,
        "find" | "rfind" | "index" | "rindex" | "count" => search(text, method, arguments)?,
        "ljust" | "rjust" | "center" | "zfill" => pad(state, text, method, arguments)?.into(),
        "removeprefix" => text.strip_prefix(only_argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(only_argument()?).unwrap_or(text).into(),
        "partition" | "rpartition" => {
            let separator = only_argument()?;
            let (found, otherwise) = match method {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = found.map_or(otherwise, |(before, after)| [before, separator, after]);
            Tuple::from(parts.map(Value::from)).into()
        }
        "title" => title(text).into(),
        _ => return Ok(None),
    }))
}

/// Python counts the four ASCII separators as white space too.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

fn strip<'t>(mut text: &'t str, method: &str, arguments: &[Value]) -> Result<&'t str, Error> {
    let [characters] = bind(arguments, ["chars"])?;
    let characters = as_text(&characters)?;
    let is_stripped =
        |found: char| characters.map_or(is_space(found), |listed| listed.contains(found));
    if method != "rstrip" {
        text = text.trim_start_matches(is_stripped);
    }
    Ok(if method == "lstrip" { text } else { text.trim_end_matches(is_stripped) })
}

fn split(text: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, limit] = bind(arguments, ["sep", "maxsplit"])?;
    let limit = as_integer(&limit)?.and_then(|limit| usize::try_from(limit).ok());
    let most = limit.map_or(usize::MAX, |limit| limit + 1);
    let mut parts: Vec<_> = match as_text(&separator)? {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_end => text.rsplitn(most, separator).collect(),
        Some(separator) => text.splitn(most, separator).collect(),
        None => words(text, most, from_end),
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts.into_iter().map(Value::from).collect())
}

/// Splits at whitespace into at most `most` words, of which the last takes the rest of the text.
fn words(mut rest: &str, most: usize, from_end: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        let parted = if from_end {
            rest = rest.trim_end_matches(is_space);
            rest.rsplit_once(is_space).map(|(before, word)| (word, before))
        } else {
            rest = rest.trim_start_matches(is_space);
            rest.split_once(is_space)
        };
        let Some((word, others)) = parted.filter(|_| words.len() + 1 < most) else {
            words.extend(Some(rest).filter(|rest| !rest.is_empty()));
            return words;
        };
        words.push(word);
        rest = others;
    }
}

/// Python's `find`, `index` and `count`. Positions count characters,
/// from the end if they are negative.
fn search(text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
    let wanted = as_text(&wanted)?.ok_or_else(|| invalid(format!("{method} takes a string")))?;
    let offset = |position: i64| {
        let mut offsets = text.char_indices().map(|(offset, _)| offset);
        match usize::try_from(position) {
            Ok(position) => offsets.nth(position).unwrap_or(text.len()),
            Err(_) => offsets.nth_back(!position as usize).unwrap_or(0),
        }
    };
    let start = as_integer(&start)?.map_or(0, offset);
    let part = text.get(start..as_integer(&end)?.map_or(text.len(), offset));
    let found = match method {
        "count" => return Ok(part.map_or(0, |part| part.matches(wanted).count()).into()),
        "find" | "index" => part.and_then(|part| part.find(wanted)),
        _ => part.and_then(|part| part.rfind(wanted)),
    };
    match found {
        Some(offset) => Ok(text[..start + offset].chars().count().into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("the substring was not found")),
    }
}

fn pad(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<String, Error> {
    let [width, fill] = bind(arguments, ["width", "fillchar"])?;
    let width = usize::try_from(as_integer(&width)?.unwrap_or(0)).unwrap_or(0);
    let missing = width.saturating_sub(text.chars().count());
    state.consume_fuel(missing as u64)?;
    let left = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            return Ok([sign, &"0".repeat(missing), digits].concat());
        }
        "ljust" => 0,
        "rjust" => missing,
        _ => missing / 2 + (missing & width & 1),
    };
    let fill = as_text(&fill)?.unwrap_or(" ");
    Ok([&fill.repeat(left), text, &fill.repeat(missing - left)].concat())
}

/// Unlike the filter of this name, the method starts a word after anything but a letter.
fn title(text: &str) -> String {
    let (mut titled, mut in_word) = (String::new(), false);
    for character in text.chars() {
        if in_word {
            titled.extend(character.to_lowercase());
        } else {
            titled.extend(character.to_uppercase());
        }
        in_word = character.is_lowercase() || character.is_uppercase();
    }
    titled
}
