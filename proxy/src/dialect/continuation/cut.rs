//! Chooses where to cut the text that the client was sent. The text before the cut moves into the
//! prompt. The text after it is the overlap, which the next upstream must write again to the byte.

/// The cuts to try, as offsets in `text`, latest first.
///
/// An engine holds back text that might be a stop string, so with `stops` the text may end inside a
/// token, where a model would go on as if the word had ended. Engines also look for a stop string
/// only in their own output. And many chat templates trim a message's trailing white space.
pub fn candidates(text: &str, stops: &[String], sends_whole_tokens: bool) -> Vec<usize> {
    let longest = stops.iter().map(String::len).max().unwrap_or(0);
    let opens_stop = |&at: &usize| {
        text.get(at..).is_some_and(|tail| stops.iter().any(|stop| stop.starts_with(tail)))
    };
    let stop_start = (text.len().saturating_sub(longest)..text.len()).find(opens_stop);
    let latest = match stop_start {
        None if stops.is_empty() || sends_whole_tokens => text.len(),
        _ => word_end(text, stop_start.unwrap_or(text.len())),
    };
    let trimmed = text[..latest].trim_end().len();
    if trimmed == latest { vec![latest] } else { vec![latest, word_end(text, trimmed)] }
}

/// The last place up to `limit` that tokenizers split at. They may join punctuation to the line
/// break after it, and an apostrophe or underscore to its word.
fn word_end(text: &str, limit: usize) -> usize {
    let splits = |before: char, after: char| match after {
        ' ' => !before.is_whitespace(),
        '\'' | '_' => false,
        _ => before.is_alphanumeric() && !after.is_alphanumeric(),
    };
    let mut places = text[..limit].char_indices().rev().map(|(at, it)| (at + it.len_utf8(), it));
    let is_end = |&(at, before): &(usize, char)| {
        text[at..].chars().next().is_some_and(|after| splits(before, after))
    };
    places.find(is_end).map_or(0, |(at, _)| at)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept<'a>(text: &'a str, stop: Option<&str>, sends_whole_tokens: bool) -> Vec<&'a str> {
        let stops = Vec::from_iter(stop.map(str::to_owned));
        candidates(text, &stops, sends_whole_tokens).into_iter().map(|at| &text[..at]).collect()
    }

    #[test]
    fn all_of_the_text_is_tried_first_and_then_none_of_its_trailing_space() {
        assert_eq!(kept("a small", None, false), ["a small"]);
        assert_eq!(kept("Yes.\n\n", None, false), ["Yes.\n\n", "Yes"]);
        assert_eq!(kept("\n", None, false), ["\n", ""]);
    }

    #[test]
    fn a_word_that_may_be_unfinished_is_left_out() {
        assert_eq!(kept("a small villa", Some("</s>"), false), ["a small"]);
        assert_eq!(kept("a small ", Some("</s>"), false), ["a small"]);
        assert_eq!(kept("你好，世", Some("</s>"), false), ["你好"]);
        assert_eq!(kept("a small", Some("</s>"), true), ["a small"]);
    }

    #[test]
    fn the_start_of_a_stop_string_is_left_out() {
        assert_eq!(kept("one two th", Some("two three"), true), ["one"]);
    }
}
