//! Finds every broken line. The parser's own recovery drops the rest of the file after some errors,
//! so each broken line is recorded and blanked, and the text parsed again.

use std::ops::Range;

use toml::de::{DeTable, DeValue};

use crate::mistakes::MAX_SHOWN;

/// The most bytes parsed in the search for further broken lines, so that a large file fails quickly.
const MAX_PARSED_BYTES: usize = 32 << 20;

/// A syntax error: its offset, and what to tell the user.
pub type SyntaxError = (Option<usize>, String);

/// Blanks the broken lines of `text`, keeping every offset. If it still does not parse afterwards,
/// an error spans lines, and what follows that cannot be judged.
pub fn blank_broken_lines(text: &mut String) -> Vec<SyntaxError> {
    let mut broken = Vec::new();
    while broken.len() < MAX_SHOWN && broken.len() * text.len() < MAX_PARSED_BYTES {
        let (_, errors) = DeTable::parse_recoverable(text);
        let start = |error: &toml::de::Error| error.span().map(|span| span.start);
        let Some(first) = errors.iter().min_by_key(|error| start(error)) else { break };
        let range = line_at(text, start(first).unwrap_or(text.len()));
        let line = text[range.clone()].trim_ascii();
        let is_at_fault = DeTable::parse(line).is_err() || first.message().contains("duplicate");
        let advice = advice(line).filter(|_| is_at_fault);
        broken.push((start(first), advice.unwrap_or(first.message()).to_owned()));
        if !is_at_fault {
            break;
        }
        // Without their header, a section's keys would be taken for the section before.
        let end = match line.starts_with('[') {
            true => text[range.end..].find("\n[").map_or(text.len(), |at| range.end + at),
            false => range.end,
        };
        let blank = |byte| if byte == b'\n' { '\n' } else { ' ' };
        let blanks: String = text[range.start..end].bytes().map(blank).collect();
        text.replace_range(range.start..end, &blanks);
    }
    broken
}

fn line_at(text: &str, offset: usize) -> Range<usize> {
    let (before, after) = text.split_at(text.floor_char_boundary(offset));
    before.rfind('\n').map_or(0, |at| at + 1)
        ..before.len() + after.find('\n').unwrap_or(after.len())
}

/// Names the cause of a common syntax error, where the parser says only what it expected.
fn advice(line: &str) -> Option<&'static str> {
    let code = line.split('#').next()?;
    if code.contains(['\u{a0}', '\u{200b}', '\u{202f}', '\u{3000}', '\u{feff}']) {
        return Some("this line holds a no-break or invisible space; retype it");
    }
    if code.contains(['“', '”', '‘', '’']) {
        return Some(r#"text must be quoted with straight quotes, "like this""#);
    }
    if code.starts_with("```") {
        return Some("this is a Markdown fence; remove the line");
    }
    let Some((_, value)) = code.split_once('=') else {
        return code.contains(": ").then_some("this is TOML, so write `key = value`");
    };
    let value = value.trim();
    if value.is_empty() || value.starts_with(['"', '\'', '[', '{']) || DeValue::parse(value).is_ok()
    {
        return None;
    }
    Some(r#"text must be quoted, "like this"; other values are written like 1024, 0.5 or true"#)
}
