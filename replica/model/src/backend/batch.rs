//! One step as a back end sees it: a row for each new token, and what to do with rows of logits.

use std::ops::Range;

use crate::sampling::Sampling;
use crate::shapes::BLOCK_TOKENS;

#[derive(Debug, Clone, Copy)]
pub enum RowToken {
    Known(u32),
    /// The result of the [`LogitsRequest`] at this index in the step before, which may still run.
    Sampled(u32),
}

/// One sequence's part of a [`Batch`].
#[derive(Debug, Clone)]
pub struct SequenceRows {
    pub rows: Range<usize>,
    /// The position of the first row's token in its sequence.
    pub position: usize,
    /// Where the sequence's block table lies in [`Batch::blocks`].
    pub table: Range<usize>,
}

impl SequenceRows {
    /// The positions of the rows' tokens. They end at the sequence's length.
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.rows.len()
    }
}

#[derive(Debug, Clone, Default)]
pub struct Batch {
    pub sequences: Vec<SequenceRows>,
    /// All block tables, one after another. Empty for an encoder.
    pub blocks: Vec<u32>,
    /// One for each row.
    pub tokens: Vec<RowToken>,
    /// One for each row of an encoder, and otherwise empty.
    pub token_types: Vec<u32>,
    /// The rows that need logits, ascending.
    pub logit_rows: Vec<usize>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.sequences.clear();
        self.blocks.clear();
        self.tokens.clear();
        self.token_types.clear();
        self.logit_rows.clear();
    }

    /// Adds a sequence, and returns its rows. Blocks past its last token are left out.
    pub fn push(
        &mut self,
        tokens: impl Iterator<Item = RowToken>,
        position: usize,
        blocks: &[u32],
    ) -> Range<usize> {
        let (first_row, first_block) = (self.tokens.len(), self.blocks.len());
        self.tokens.extend(tokens);
        let rows = first_row..self.tokens.len();
        let used = (position + rows.len()).div_ceil(BLOCK_TOKENS).min(blocks.len());
        self.blocks.extend_from_slice(&blocks[..used]);
        let table = first_block..self.blocks.len();
        self.sequences.push(SequenceRows { rows: rows.clone(), position, table });
        rows
    }

    pub fn block_table(&self, sequence: usize) -> &[u32] {
        &self.blocks[self.sequences[sequence].table.clone()]
    }
}

/// What to do with one row of logits. The requests of one sequence that sample are neighbours, and
/// have the same mask, biases and bans.
#[derive(Debug, Clone, Copy)]
pub struct LogitsRequest<'a> {
    /// The row's sequence, as an index into [`Batch::sequences`].
    pub sequence: usize,
    pub action: LogitsAction<'a>,
}

#[derive(Debug, Clone, Copy)]
pub enum LogitsAction<'a> {
    /// Chooses the token at `position`, as [`crate::sampling`] describes.
    Sample { sampling: Sampling<'a>, position: usize },
    /// Gives `target` with its log-probability, and the `top` likeliest tokens.
    Score { target: u32, top: usize },
}
