//! Finds where a JSON string, array or object ends, without decoding or validating it.

use memchr::memchr;

/// The deepest nesting accepted. Python's parser, and serde's, recurse once per level.
pub const MAX_DEPTH: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScanError {
    Malformed,
    TooDeep,
}

/// The offset after the quote that closes the string whose content starts at `start`, which is not 0.
pub fn string_end(bytes: &[u8], start: usize) -> Result<usize, ScanError> {
    let mut from = start;
    loop {
        let quote = from + find_quote(&bytes[from..]).ok_or(ScanError::Malformed)?;
        let before = bytes[start..quote].iter().rev();
        if before.take_while(|&&byte| byte == b'\\').count() % 2 == 0 {
            return Ok(quote + 1);
        }
        from = skip_escaped_quotes(bytes, quote + 1);
    }
}

/// Passes over blocks in which every quote follows a lone backslash. Code and JSON in a prompt
/// have a quote every few words, and stopping at each would cost more than the rest of the proxy.
fn skip_escaped_quotes(bytes: &[u8], mut at: usize) -> usize {
    const BLOCK: usize = 64;
    while let Some(block) = bytes[at - 2..].first_chunk::<{ BLOCK + 2 }>() {
        // Without branches, so that it is vectorised.
        let may_close = (0..BLOCK).fold(false, |found, i| {
            found | (block[i + 2] == b'"') & ((block[i + 1] != b'\\') | (block[i] == b'\\'))
        });
        if may_close {
            break;
        }
        at += BLOCK;
    }
    at
}

/// Most strings are keys, too short to repay a call to `memchr`.
fn find_quote(bytes: &[u8]) -> Option<usize> {
    let (near, far) = bytes.split_at(bytes.len().min(16));
    let found = near.iter().position(|&byte| byte == b'"');
    found.or_else(|| Some(near.len() + memchr(b'"', far)?))
}

/// Passes over blocks with no quote or bracket, which is most of an embedding or a list of ids.
fn skip_numbers(bytes: &[u8], mut at: usize) -> usize {
    const BLOCK: usize = 32;
    // Without branches, so that it is vectorised. The mask makes each brace a square bracket.
    let has_mark = |block: &[u8; BLOCK]| {
        block.iter().fold(false, |found, &byte| {
            found | (byte == b'"') | (byte & !0x20 == b'[') | (byte & !0x20 == b']')
        })
    };
    while bytes[at..].first_chunk().is_some_and(|block| !has_mark(block)) {
        at += BLOCK;
    }
    at
}

/// The length of the array or object that `bytes` starts with, a value in an enclosing object.
pub fn container_end(bytes: &[u8]) -> Result<usize, ScanError> {
    let mut depth = 0;
    let mut at = 0;
    while let Some(byte) = bytes.get(at) {
        at += 1;
        match byte {
            b'"' => at = string_end(bytes, at)?,
            // The enclosing object is one level more.
            b'{' | b'[' if depth + 1 == MAX_DEPTH => return Err(ScanError::TooDeep),
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth == 1 => return Ok(at),
            b'}' | b']' => depth -= 1,
            // Likely a list of numbers, with or without a space or a sign after each comma.
            b',' if matches!(bytes.get(at + 1), Some(b'0'..=b'9' | b'.' | b'-')) => {
                at = skip_numbers(bytes, at);
            }
            _ => {}
        }
    }
    Err(ScanError::Malformed)
}
