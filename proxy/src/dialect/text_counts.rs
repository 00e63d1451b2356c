//! Counts the words of a JSON string, and its bytes by class.
//!
//! A prompt may be megabytes long, so it is counted as written, in loops that the compiler
//! vectorises. The counts are then corrected for each escape.

/// A count over this many bytes fits in a byte.
const BLOCK: usize = 224;
const NON_ASCII: usize = 4;
const OTHER: usize = 5;

#[derive(Debug, Default, PartialEq)]
pub struct TextCounts {
    /// Lower case, upper case, digits, spaces, bytes beyond ASCII, and all others. An escape counts
    /// as its character's bytes in UTF-8, and as one of the others if that is ASCII.
    pub bytes: [u64; 6],
    /// The spaces that are followed by neither a space nor an escape.
    pub words: u64,
}

impl TextCounts {
    /// `escaped` is the content of a JSON string.
    pub fn of(escaped: &[u8]) -> Self {
        let mut bytes = [0; 6];
        for block in escaped.chunks(BLOCK) {
            let mut counts = [0_u8; OTHER];
            for &byte in block {
                counts.iter_mut().zip(classes(byte)).for_each(|(sum, is)| *sum += u8::from(is));
            }
            bytes.iter_mut().zip(counts).for_each(|(sum, count)| *sum += u64::from(count));
        }
        bytes[OTHER] = escaped.len() as u64 - bytes.iter().sum::<u64>();

        let mut rest = escaped;
        while let Some(at) = memchr::memchr(b'\\', rest) {
            let (length, class, count) = match rest[at + 1..] {
                [b'u', b'0', b'0', b'0'..=b'7', ..] => (6, OTHER, 1),
                [b'u', b'0', b'0'..=b'7', ..] => (6, NON_ASCII, 2),
                [b'u', ..] => (6, NON_ASCII, 3),
                _ => (2, OTHER, 1),
            };
            let escape;
            (escape, rest) = rest[at..].split_at(length.min(rest.len() - at));
            for &byte in escape {
                bytes[classes(byte).iter().position(|&is| is).unwrap_or(OTHER)] -= 1;
            }
            bytes[class] += count;
        }
        Self { bytes, words: count_words(escaped) }
    }
}

#[inline(always)]
fn classes(byte: u8) -> [bool; OTHER] {
    [
        byte.is_ascii_lowercase(),
        byte.is_ascii_uppercase(),
        byte.is_ascii_digit(),
        byte == b' ',
        !byte.is_ascii(),
    ]
}

fn count_words(text: &[u8]) -> u64 {
    let starts_word =
        |(&before, &byte)| u8::from((before == b' ') & (byte != b' ') & (byte != b'\\'));
    let blocks = text.chunks(BLOCK).zip(text.get(1..).unwrap_or_default().chunks(BLOCK));
    blocks
        .map(|(before, block)| u64::from(before.iter().zip(block).map(starts_word).sum::<u8>()))
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_hold_across_blocks_and_escapes() {
        let text = r"Ab  7, é \n\\\u0041\u00e9\u4e2d.";
        for repeats in [0, 1, 100] {
            let bytes = [1, 1, 1, 4, 7, 5].map(|count| count * repeats);
            let counts = TextCounts::of(text.repeat(repeats as usize).as_bytes());
            assert_eq!(counts, TextCounts { bytes, words: 2 * repeats });
        }
        assert_eq!(TextCounts::of(br"\u4").bytes, [0, 0, 0, 0, 3, 0]);
    }
}
