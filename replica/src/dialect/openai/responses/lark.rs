//! Rewrites a custom tool's Lark grammar as a regular expression.
//!
//! The model writes the tool's input inside a JSON string, where only a pattern can bind it. Lark's
//! operators are those of regular expressions, so a grammar without recursion becomes one when each
//! name is replaced by its definition.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use fancy_regex::{Captures, Regex};

use crate::text::MAX_PATTERN_BYTES;

const MAX_SOURCE_BYTES: usize = 8 * MAX_PATTERN_BYTES;
const MAX_DEPTH: usize = 64;

/// The terminals that `%import common.NAME` may name.
const COMMON: &[(&str, &str)] = &[
    ("CNAME", "[_A-Za-z][_A-Za-z0-9]*"),
    ("CR", r"\r"),
    ("DIGIT", "[0-9]"),
    ("ESCAPED_STRING", r#""(?:[^"\\\n]|\\.)*""#),
    ("HEXDIGIT", "[0-9A-Fa-f]"),
    ("INT", "[0-9]+"),
    ("LETTER", "[A-Za-z]"),
    ("LF", r"\n"),
    ("NEWLINE", r"(?:\r?\n)+"),
    ("NUMBER", r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("SIGNED_INT", "[+-]?[0-9]+"),
    ("WORD", "[A-Za-z]+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
];

/// Matches one token at the start of a text. What has no group is skipped: space, comments, aliases.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let alternatives = [
        r"\s+|(?://|#)[^\n]*|-> *\w+",
        r"%import +common\.(?<import>\w+)(?: *-> *(?<alias>\w+))?",
        r"(?<defined>\w+)(?:\.\d+)?[ \t]*:",
        r"(?<name>\w+)",
        r#""(?<first>[^"\\])" *\.\. *"(?<last>[^"\\])""#,
        r#"(?<string>"(?:[^"\\\n]|\\.)*")(?<any_case>i)?"#,
        r"/(?<regex>(?:[^/\\\n]|\\.)+)/(?<flags>[isu]*)",
        r"~ *(?<min>\d+)(?: *\.\. *(?<max>\d+))?",
        r"(?<operator>[()\[\]|?*+]|\{\d+(?:,\d*)?\})",
    ];
    Regex::new(&format!("^(?:{})", alternatives.join("|"))).expect("the pattern is valid")
});

enum Symbol<'a> {
    Name(&'a str),
    Regex(String),
}

type Definitions<'a> = HashMap<&'a str, Vec<Symbol<'a>>>;

/// The pattern is one group, without anchors.
pub fn to_regex(source: &str) -> Result<String> {
    ensure!(source.len() <= MAX_SOURCE_BYTES, "it has over {MAX_SOURCE_BYTES} bytes");
    // A rule may be marked for the shape of its parse tree, which changes no text.
    let lines = source.lines().map(|line| line.trim_start().trim_start_matches(['?', '!']));
    let source = Vec::from_iter(lines).join("\n");
    let mut pattern = String::new();
    expand("start", &definitions(&source)?, &mut Vec::new(), &mut pattern)?;
    check(&pattern)?;
    Ok(pattern)
}

/// Like [`to_regex`], for a grammar that is a regular expression already.
pub fn whole_regex(source: &str) -> Result<String> {
    check(source)?;
    Ok(format!("(?:{source})"))
}

fn check(pattern: &str) -> Result<()> {
    ensure!(pattern.len() <= MAX_PATTERN_BYTES, "it has over {MAX_PATTERN_BYTES} bytes");
    let parsed = regex_syntax::ast::parse::Parser::new().parse(pattern);
    parsed.map(drop).map_err(|error| anyhow::anyhow!("{}", error.kind()))
}

fn definitions(mut source: &str) -> Result<Definitions<'_>> {
    let (mut definitions, mut current) = (Definitions::new(), None);
    while !source.is_empty() {
        let line = || source.lines().next().unwrap_or_default();
        let token =
            TOKEN.captures(source)?.with_context(|| format!("`{}` is not supported", line()))?;
        let group = |name| token.name(name).map(|found| found.as_str());
        let mut define = |name, symbols| {
            ensure!(definitions.insert(name, symbols).is_none(), "`{name}` is defined twice");
            Ok(())
        };
        if let Some(name) = group("import") {
            let (_, regex) = (COMMON.iter().find(|(common, _)| *common == name))
                .with_context(|| format!("`common.{name}` is not supported"))?;
            define(group("alias").unwrap_or(name), vec![Symbol::Regex((*regex).to_owned())])?;
            current = None;
        } else if let Some(name) = group("defined") {
            define(name, Vec::new())?;
            current = Some(name);
        } else if let Some(symbol) = symbol(&token)? {
            let symbols = current.and_then(|name| definitions.get_mut(name));
            symbols.with_context(|| format!("`{}` is not a rule", line()))?.push(symbol);
        }
        source = &source[token[0].len()..];
    }
    Ok(definitions)
}

fn symbol<'a>(token: &Captures<'a, str>) -> Result<Option<Symbol<'a>>> {
    let group = |name| token.name(name).map(|found| found.as_str());
    let regex = if let Some(string) = group("string") {
        let text: String = serde_json::from_str(string)?;
        format!("(?{}:{})", group("any_case").unwrap_or(""), regex_syntax::escape(&text))
    } else if let Some((regex, flags)) = group("regex").zip(group("flags")) {
        format!("(?{flags}:{regex})")
    } else if let Some((first, last)) = group("first").zip(group("last")) {
        format!("[{}-{}]", regex_syntax::escape(first), regex_syntax::escape(last))
    } else if let Some(min) = group("min") {
        format!("{{{min},{}}}", group("max").unwrap_or(min))
    } else {
        match group("operator") {
            Some("(" | "[") => "(?:".to_owned(),
            Some("]") => ")?".to_owned(),
            Some(operator) => operator.to_owned(),
            None => return Ok(group("name").map(Symbol::Name)),
        }
    };
    Ok(Some(Symbol::Regex(regex)))
}

/// Each symbol lengthens the pattern, so the limit on its length bounds the time too.
fn expand<'a>(
    name: &'a str,
    definitions: &Definitions<'a>,
    enclosing: &mut Vec<&'a str>,
    pattern: &mut String,
) -> Result<()> {
    ensure!(!enclosing.contains(&name), "`{name}` is recursive");
    ensure!(enclosing.len() < MAX_DEPTH, "its rules are nested over {MAX_DEPTH} deep");
    let Some(symbols) = definitions.get(name) else { bail!("`{name}` is not defined") };
    enclosing.push(name);
    pattern.push_str("(?:");
    for symbol in symbols {
        match symbol {
            Symbol::Name(name) => expand(name, definitions, enclosing, pattern)?,
            Symbol::Regex(regex) => pattern.push_str(regex),
        }
        ensure!(pattern.len() <= MAX_PATTERN_BYTES, "it expands to over {MAX_PATTERN_BYTES} bytes");
    }
    pattern.push(')');
    enclosing.pop();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pattern_matches_what_the_grammar_does() {
        let grammar = r##"
            // A comment.
            ?start: head line+ ["end"i] -> whole
                | "a".."c" ~ 2..3
            head.2: "** \"#\"" LF
            line: ("+" | "-") /[^\/\n]*/ EOL
            %import common.LF
            %import common.NEWLINE -> EOL
        "##;
        let regex = Regex::new(&format!("^{}$", to_regex(grammar).unwrap())).unwrap();
        for text in ["** \"#\"\n+x\n", "** \"#\"\n-\n\n+y\nEND", "ab", "cab"] {
            assert!(regex.is_match(text).unwrap(), "{text}");
        }
        for text in ["", "** \"#\"\n", "** \"#\"\n+/\n", "a", "abca", "ad"] {
            assert!(!regex.is_match(text).unwrap(), "{text}");
        }
    }

    #[test]
    fn what_no_pattern_can_say_is_refused() {
        let doubling: String = (0..60).map(|at| format!("r{at}: r{0} r{0}\n", at + 1)).collect();
        for (grammar, reason) in [
            (r#"start: "(" start ")" | "x""#, "`start` is recursive"),
            ("start: \"x\"\n%ignore \" \"", "`%ignore \" \"` is not supported"),
            ("start: other", "`other` is not defined"),
            ("start: (\"x\"", "unclosed group"),
            (&format!("start: r0\n{doubling}r60:"), "it expands to over 8192 bytes"),
        ] {
            assert_eq!(to_regex(grammar).unwrap_err().to_string(), reason);
        }
    }
}
