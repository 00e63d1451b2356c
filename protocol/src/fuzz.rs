//! A mutation fuzzer for the workspace's tests.
//!
//! By default a run is short and the same every time. With `FUZZ_SECONDS` set, it starts from a
//! random seed and lasts that long. A failure prints its input, to be kept as a plain test.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

const MAX_INPUT_BYTES: usize = 4096;
/// How many inputs are kept for further mutation, beside the examples.
const MAX_KEPT_INPUTS: usize = 1024;

/// Calls `case` either `cases` times or for `FUZZ_SECONDS`. It suits a test that generates its own
/// inputs, whose assertions should then print them.
pub fn repeat(cases: usize, mut case: impl FnMut(&mut SmallRng)) {
    let deadline = std::env::var("FUZZ_SECONDS").ok().map(|seconds| {
        Instant::now() + Duration::from_secs(seconds.parse().expect("FUZZ_SECONDS is a count"))
    });
    let mut rng = SmallRng::seed_from_u64(deadline.map_or(0, |_| rand::random()));
    let mut done = 0;
    while deadline.map_or(done < cases, |deadline| Instant::now() < deadline) {
        case(&mut rng);
        done += 1;
    }
    eprintln!("fuzzed {done} cases");
}

/// Makes inputs by mutating examples.
pub struct Fuzzer<'a> {
    /// Well-formed inputs. They are checked first, and then mutated.
    pub examples: &'a [&'a str],
    /// Fragments of the syntax, which mutations insert whole.
    pub dictionary: &'a [&'a str],
    /// How many mutated inputs to check when `FUZZ_SECONDS` is not set.
    pub cases: usize,
}

impl Fuzzer<'_> {
    /// Calls `check` with each input. It panics on a fault, and returns whether the input is worth
    /// mutating further, which usually means that it was well-formed.
    pub fn run(&self, mut check: impl FnMut(&[u8]) -> bool) {
        let mut check = |input: &[u8]| {
            catch_unwind(AssertUnwindSafe(|| check(input))).unwrap_or_else(|panic| {
                eprintln!("failing input: b\"{}\"", input.escape_ascii());
                resume_unwind(panic)
            })
        };
        let mut corpus: Vec<Vec<u8>> = self.examples.iter().map(|&text| text.into()).collect();
        for example in &corpus {
            check(example);
        }
        repeat(self.cases, |rng| {
            let mut input = corpus.choose(rng).expect("there are examples").clone();
            for _ in 0..rng.random_range(1..=4) {
                self.mutate(&mut input, &corpus, rng);
            }
            if check(&input) {
                corpus.push(input);
            }
            // Kept inputs drift away from the examples' structure, so the search restarts.
            if corpus.len() > self.examples.len() + MAX_KEPT_INPUTS {
                corpus.truncate(self.examples.len());
            }
        });
    }

    /// Replaces a short range of `input`, perhaps an empty one.
    fn mutate(&self, input: &mut Vec<u8>, corpus: &[Vec<u8>], rng: &mut SmallRng) {
        let start = rng.random_range(0..=input.len());
        let removed = *[0, 0, 0, 1, 1, 2, 4, 16].choose(rng).expect("not empty");
        let mut end = input.len().min(start + removed);
        let fragment = self.dictionary.choose(rng).map_or(&[][..], |text| text.as_bytes());
        let inserted = match rng.random_range(0..16) {
            0..6 => fragment.to_vec(),
            // Long runs cross the block sizes and limits of the code under test.
            6 => fragment.repeat(rng.random_range(2..140)),
            7..10 => vec![rng.random()],
            10..13 => {
                let other = corpus.choose(rng).expect("there are examples");
                let from = rng.random_range(0..=other.len());
                other[from..other.len().min(from + rng.random_range(1..64))].to_vec()
            }
            13..15 => Vec::new(),
            _ => {
                end = input.len();
                Vec::new()
            }
        };
        input.splice(start..end, inserted);
        input.truncate(MAX_INPUT_BYTES);
    }
}

/// Cuts `input` into pieces, as a network might. The cuts depend only on `input`, so that a
/// printed input reproduces its failure.
pub fn pieces(mut input: &[u8]) -> Vec<&[u8]> {
    let seed = input.iter().fold(0, |hash: u64, &byte| hash.rotate_left(5) ^ u64::from(byte));
    let mut rng = SmallRng::seed_from_u64(seed);
    let longest = 1 << rng.random_range(0..9);
    std::iter::from_fn(|| {
        let length = rng.random_range(1..=longest).min(input.len());
        input.split_off(..length).filter(|piece| !piece.is_empty())
    })
    .collect()
}

/// Like [`pieces`], but it cuts only between characters, as a tokenizer's decoder does.
pub fn text_pieces(text: &str) -> Vec<&str> {
    let (mut start, mut cut) = (0, 0);
    let ends = pieces(text.as_bytes()).into_iter().map(|piece| {
        cut += piece.len();
        text.ceil_char_boundary(cut)
    });
    ends.map(|end| &text[std::mem::replace(&mut start, end)..end]).collect()
}
