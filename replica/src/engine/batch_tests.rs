//! Drives the loop with a decoder that keeps tokens where a real one keeps keys and values, so that
//! a wrong block, position or `InputTokens::Previous` changes the output. Only a GPU overlaps steps.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use plimsoll_model::{InputTokens, Logprobs, Sampled, SequenceOutput};
use plimsoll_scheduler::BlockHash;

use super::*;
use crate::engine::queue::Queue;
use crate::engine::{GenerationOptions, Generator, SequenceEnd, TokenStream};
use crate::text::{Grammars, Shape, Vocabulary};

const BLOCKS: usize = 12;
const STOP: u32 = 0;
const POISON: u32 = 999;

fn next_token(context: &[u32]) -> u32 {
    context.iter().fold(7, |hash, token| (hash * 31 + token) % 100_003) % 61
}

#[derive(Default)]
struct Recorder {
    cache: BTreeMap<usize, u32>,
    /// Each sequence's tokens, as the latest forward pass found them in the cache.
    contexts: Vec<Vec<u32>>,
    latest: Vec<SequenceOutput>,
    in_flight: VecDeque<Vec<SequenceOutput>>,
    /// Rows that took their token from the step in flight.
    overlapped: Arc<AtomicUsize>,
}

impl Recorder {
    fn attend(&mut self, part: &plimsoll_model::SequenceInput) -> anyhow::Result<Vec<u32>> {
        let tokens = match part.input {
            InputTokens::Tokens(tokens) => tokens.to_vec(),
            InputTokens::Previous(row) => {
                self.overlapped.fetch_add(1, Relaxed);
                vec![self.latest[row].sampled.as_ref().unwrap().token]
            }
        };
        anyhow::ensure!(!tokens.contains(&POISON), "the device is lost");
        let slot =
            |at: usize| part.blocks[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS;
        self.cache.extend((part.position..).map(slot).zip(tokens));
        Ok((0..part.end()).map(|at| self.cache[&slot(at)]).collect())
    }
}

/// Samples the first token from [`next_token`] on that the mask allows.
fn pick(part: &plimsoll_model::SequenceInput, context: &[u32]) -> SequenceOutput {
    assert_eq!(part.end(), context.len());
    let sampled = part.sampling.map(|sampling| {
        assert_eq!([sampling.prompt, sampling.output].concat(), context);
        let allows = |&token: &u32| {
            sampling.allowed.is_none_or(|mask| mask[token as usize / 32] >> (token % 32) & 1 == 1)
        };
        Sampled { token: (next_token(context)..).find(allows).unwrap(), logprobs: None }
    });
    let targets = part.prompt_logprobs.map_or(&[][..], |asked| asked.targets);
    let score = |&target: &u32| Logprobs { logprob: target as f32, top: Vec::new() };
    SequenceOutput { sampled, prompt_logprobs: targets.iter().map(score).collect() }
}

impl Decoder for Recorder {
    fn limits(&self) -> plimsoll_model::ModelLimits {
        let max_model_len = BLOCKS * BLOCK_TOKENS;
        plimsoll_model::ModelLimits {
            vocab_size: 1000,
            max_model_len,
            max_step_tokens: 24,
            max_sequences: 6,
        }
    }

    fn kv_blocks(&self) -> usize {
        BLOCKS
    }

    fn steps_in_flight(&self) -> usize {
        2
    }

    fn forward(&mut self, step: &[plimsoll_model::SequenceInput]) -> anyhow::Result<()> {
        assert!(self.in_flight.len() < 2 && self.contexts.is_empty());
        self.contexts = step.iter().map(|part| self.attend(part)).collect::<Result<_, _>>()?;
        Ok(())
    }

    fn sample(&mut self, step: &[plimsoll_model::SequenceInput]) -> anyhow::Result<()> {
        assert_eq!(step.len(), self.contexts.len());
        let rows = step.iter().zip(self.contexts.drain(..));
        self.latest = rows.map(|(part, context)| pick(part, &context)).collect();
        self.in_flight.push_back(self.latest.clone());
        Ok(())
    }

    fn collect(&mut self) -> anyhow::Result<Vec<SequenceOutput>> {
        Ok(self.in_flight.pop_front().unwrap())
    }
}

fn generate(generator: &Generator, tokens: Vec<u32>, case: u32) -> TokenStream {
    let options = GenerationOptions {
        repetition_penalty: 1.1,
        prompt_logprobs: case.is_multiple_of(3),
        is_watched: case.is_multiple_of(2),
        stop_tokens: vec![STOP],
        ..GenerationOptions::default()
    };
    let prompt = generator.prompt(tokens, 60, BlockHash::default());
    generator.generate(vec![prompt], 1, options, Instant::now()).unwrap()
}

#[tokio::test]
async fn overlapped_steps_give_the_tokens_of_a_plain_loop_through_preemption_and_cancelling() {
    let metrics = Arc::new(Metrics::new(true));
    let (generator, commands) = Generator::new(Queue::new(100, &metrics, None), true);
    let prompt =
        |case: u32| (0..1 + case * 13 % 70).map(|at| 1 + at + case % 2).collect::<Vec<_>>();
    let generations: Vec<_> =
        (0..60).map(|case| generate(&generator, prompt(case), case)).collect();
    let overlapped = Arc::<AtomicUsize>::default();
    let recorder = Recorder { overlapped: overlapped.clone(), ..Recorder::default() };
    let shared = metrics.clone();
    let engine = std::thread::spawn(move || Batch::new(Box::new(recorder), shared).run(&commands));

    for (case, mut generation) in (0u32..).zip(generations).filter(|(case, _)| case % 5 != 4) {
        let mut context = prompt(case);
        for count in 1.. {
            let token = generation.next().await.unwrap();
            if let Some(start) = token.start.filter(|_| case.is_multiple_of(3)) {
                let scored = start.prompt_logprobs.iter().map(|scores| scores.logprob as u32);
                assert_eq!(scored.collect::<Vec<_>>(), context[1..], "case {case}");
            }
            assert_eq!(token.id, next_token(&context), "case {case}");
            context.push(token.id);
            let stopped = (token.id == STOP).then_some(SequenceEnd::StopToken);
            assert!(token.finish == stopped.or((count == 60).then_some(SequenceEnd::Length)));
            if token.finish.is_some() {
                break;
            }
        }
    }
    drop(generator);
    engine.join().unwrap().unwrap();
    let stats = *metrics.stats.lock();
    assert_eq!((stats.running, stats.waiting, stats.kv_tokens_used), (0, 0, 0));
    assert!(stats.preemptions_total > 0 && stats.cached_tokens_total > 0);
    assert!(overlapped.load(Relaxed) > 100);
}

#[tokio::test]
async fn steps_overlap_under_quick_and_slow_grammars_and_each_token_has_its_own_mask() {
    const SIZE: usize = 5000;
    let grammars = Grammars::new(&Vocabulary::numeric(SIZE), SIZE, &[POISON], None).unwrap();
    // Odd and even tokens by turns. Single characters make the second one's masks slow.
    let lark = "start: (d* /[13579]/ \" \" d* /[02468]/ \" \")*\nd: /[0-9]/";
    let shapes = [Shape::Regex("([0-9]?[13579] [0-9]?[02468] )*".into()), Shape::Lark(lark.into())];
    let shapes = shapes.map(|shape| grammars.compile(Some(shape), None, None).unwrap());
    let metrics = Arc::new(Metrics::new(true));
    let (generator, commands) = Generator::new(Queue::new(100, &metrics, None), true);
    let prompt = |case: u32| vec![case; 25 + case as usize];
    let generations = (0..8).map(|case| {
        let grammar = Some(shapes[usize::from(case % 3 == 0)].clone());
        let options =
            GenerationOptions { grammar, is_watched: true, ..GenerationOptions::default() };
        let prompt = generator.prompt(prompt(case), 12, BlockHash::default());
        generator.generate(vec![prompt], 1, options, Instant::now()).unwrap()
    });
    let generations: Vec<_> = generations.collect();
    let overlapped = Arc::<AtomicUsize>::default();
    let recorder = Recorder { overlapped: overlapped.clone(), ..Recorder::default() };
    let engine = std::thread::spawn(move || Batch::new(Box::new(recorder), metrics).run(&commands));

    for (case, mut generation) in (0..).zip(generations) {
        let mut context = prompt(case);
        for count in 1..=12 {
            let token = generation.next().await.unwrap();
            let expected = (next_token(&context)..).find(|token| token % 2 == count % 2);
            assert_eq!(Some(token.id), expected, "case {case}");
            assert_eq!(token.finish.is_some(), count == 12);
            context.push(token.id);
        }
    }
    drop(generator);
    engine.join().unwrap().unwrap();
    assert!(overlapped.load(Relaxed) > 40);
}

#[tokio::test]
async fn a_fatal_error_fails_running_waiting_and_later_requests() {
    let metrics = Arc::new(Metrics::new(true));
    let (generator, commands) = Generator::new(Queue::new(100, &metrics, None), true);
    let open = [vec![1], vec![POISON], vec![2; 100]].map(|prompt| generate(&generator, prompt, 1));
    let ended = Batch::new(Box::new(Recorder::default()), metrics).run(&commands);
    drop(commands);
    assert_eq!(ended.unwrap_err().to_string(), "the device is lost");
    for mut generation in open {
        assert_eq!(generation.next().await.err().unwrap().status, 500);
    }
    let prompt = generator.prompt(vec![1], 1, BlockHash::default());
    let later = generator.generate(vec![prompt], 1, GenerationOptions::default(), Instant::now());
    assert_eq!(later.err().unwrap().status, 500);
}
