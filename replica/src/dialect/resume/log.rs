//! How tokens and digests are spelled in resume points: as numbers of fixed width, six bits a byte.

use crate::inference::RecordedToken;

const DIGIT_BITS: u32 = 6;
const FIRST_DIGIT: u8 = b'0';
const DIGEST_DIGITS: u32 = 8;
/// Starts the count of cached tokens that belongs to the next token. It is not a digit.
const CACHED_MARK: u8 = b'#';
const CACHED_DIGITS: u32 = 5;

/// A token and its choice are one number. With 262,144 tokens in the vocabulary that takes three
/// bytes for one choice, and five for the most choices that a request may have.
#[derive(Clone, Copy)]
pub struct TokenFormat {
    token_bits: u32,
    digits: u32,
}

impl TokenFormat {
    pub fn new(vocabulary_size: usize, choices: usize) -> Self {
        let bits = |count: usize| count.next_power_of_two().ilog2();
        let token_bits = bits(vocabulary_size).max(1);
        Self { token_bits, digits: (token_bits + bits(choices)).div_ceil(DIGIT_BITS) }
    }

    pub fn write(self, token: RecordedToken, log: &mut Vec<u8>) {
        if token.cached_tokens > 0 {
            log.push(CACHED_MARK);
            log.extend(digits(token.cached_tokens as u64, CACHED_DIGITS));
        }
        let number = (token.choice as u64) << self.token_bits | u64::from(token.id);
        log.extend(digits(number, self.digits));
    }

    /// Takes one token from the front of `log`.
    pub fn read(self, log: &mut &[u8]) -> Option<RecordedToken> {
        let mut cached_tokens = 0;
        if let Some(rest) = log.strip_prefix(&[CACHED_MARK]) {
            *log = rest;
            cached_tokens = take_number(log, CACHED_DIGITS)? as usize;
        }
        let number = take_number(log, self.digits)?;
        let id = (number & ((1 << self.token_bits) - 1)) as u32;
        Some(RecordedToken { choice: (number >> self.token_bits) as usize, id, cached_tokens })
    }
}

/// A digest as a point has it.
pub type DigestText = [u8; DIGEST_DIGITS as usize];

pub fn digest_text(digest: u64) -> DigestText {
    std::array::from_fn(|place| digit(digest, place as u32))
}

fn digit(number: u64, place: u32) -> u8 {
    FIRST_DIGIT + (number >> (place * DIGIT_BITS)) as u8 % (1 << DIGIT_BITS)
}

fn digits(number: u64, count: u32) -> impl Iterator<Item = u8> {
    (0..count).map(move |place| digit(number, place))
}

fn take_number(log: &mut &[u8], digits: u32) -> Option<u64> {
    log.split_off(..digits as usize)?.iter().rev().try_fold(0, |number, byte| {
        let value = byte.checked_sub(FIRST_DIGIT).filter(|&value| value < 1 << DIGIT_BITS)?;
        Some(number << DIGIT_BITS | u64::from(value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inference::MAX_SEQUENCES;

    #[test]
    fn the_largest_token_of_the_last_choice_takes_at_most_five_bytes() {
        for (size, choices, bytes) in [(1, 1, 1), (151_936, 1, 3), (262_144, MAX_SEQUENCES, 5)] {
            let format = TokenFormat::new(size, choices);
            for (cached_tokens, extra) in [(0, 0), (10_000_000, 6)] {
                let id = size as u32 - 1;
                let token = RecordedToken { choice: choices - 1, id, cached_tokens };
                let mut log = Vec::new();
                format.write(token, &mut log);
                assert!(log.len() == bytes + extra && log.iter().all(u8::is_ascii_graphic));
                assert_eq!(format.read(&mut &log[..]), Some(token));
                assert_eq!(format.read(&mut &log[..log.len() - 1]), None);
            }
        }
    }
}
