//! Checks a step. Back ends index memory with a step's numbers, so none reaches them unchecked.

use anyhow::{Result, ensure};

use super::step::{InputTokens, SequenceInput};
use crate::options::ModelLimits;
use crate::sampling::MAX_TOP_LOGPROBS;
use crate::shapes::BLOCK_TOKENS;

pub fn validate_step(step: &[SequenceInput], limits: ModelLimits, kv_blocks: usize) -> Result<()> {
    ensure!(
        (1..=limits.max_sequences).contains(&step.len()),
        "a step has {} sequences; the limit is {}",
        step.len(),
        limits.max_sequences
    );
    let tokens: usize = step.iter().map(SequenceInput::new_tokens).sum();
    ensure!(
        tokens <= limits.max_step_tokens,
        "a step has {tokens} tokens; the limit is {}",
        limits.max_step_tokens
    );
    step.iter().try_for_each(|sequence| {
        validate_positions(sequence, limits.max_model_len, kv_blocks)?;
        validate_tokens(sequence, limits.vocab_size)
    })
}

fn validate_positions(sequence: &SequenceInput, max_len: usize, kv_blocks: usize) -> Result<()> {
    let end = sequence.end();
    ensure!(sequence.input_tokens() > 0, "a sequence has no new tokens");
    ensure!(end <= max_len, "a sequence has {end} tokens; the limit is {max_len}");
    let is_in_cache = |&block: &u32| (block as usize) < kv_blocks;
    let blocks = sequence.blocks.get(..end.div_ceil(BLOCK_TOKENS));
    ensure!(
        blocks.is_some_and(|blocks| blocks.iter().all(is_in_cache)),
        "a block table is too short or names a block outside the cache"
    );
    Ok(())
}

fn validate_tokens(sequence: &SequenceInput, vocab_size: usize) -> Result<()> {
    let check = |tokens: &[u32]| {
        let largest = tokens.iter().copied().max().unwrap_or(0) as usize;
        ensure!(largest < vocab_size, "token {largest} is outside the vocabulary of {vocab_size}");
        Ok(())
    };
    if let InputTokens::Known(tokens) = sequence.input {
        check(tokens)?;
    }
    check(sequence.draft)?;
    let mut top = 0;
    if let Some(asked) = sequence.prompt_logprobs {
        let rows = sequence.input_tokens() - usize::from(sequence.sampling.is_some());
        let targets = asked.targets.len();
        ensure!(targets <= rows, "{targets} targets for {rows} prompt rows");
        check(asked.targets)?;
        top = asked.top;
    }
    if let Some(sampling) = sequence.sampling {
        if sampling.has_penalties() {
            check(sampling.prompt)?;
            check(sampling.output)?;
        }
        check(sampling.banned)?;
        sampling.logit_bias.iter().try_for_each(|&(token, _)| check(&[token]))?;
        top = top.max(sampling.logprobs.unwrap_or(0));
    } else {
        ensure!(sequence.draft.is_empty(), "a sequence that does not sample has a draft");
    }
    let most = MAX_TOP_LOGPROBS.min(vocab_size);
    ensure!(top <= most, "{top} top log-probabilities; the limit is {most}");
    Ok(())
}
