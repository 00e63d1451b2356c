//! Turns a step into the lists that kernels read. No I/O.
//!
//! A graph fixes its launches' sizes and addresses. So in a step of only decodes, the lengths of
//! the lists before `pages` depend on nothing but the padded number of rows.

use bytemuck::{Pod, Zeroable};

use super::kernels::TILE_QUERIES;
use crate::{BLOCK_TOKENS, EncoderInput, InputTokens, SequenceInput, picks};

/// The shortest split: two pages for each of its warps, which are fetched at once.
const MIN_SPLIT_KEYS: usize = 8 * BLOCK_TOKENS;

/// The shortest part of a tile: four of `prefill`'s rounds, to outweigh the merge.
const MIN_PART_KEYS: usize = 16 * BLOCK_TOKENS;

/// A larger step takes so long that launching it plainly costs nothing.
pub const MAX_GRAPH_ROWS: usize = 512;

/// The rows that a step of `tokens` runs on. Few sizes mean few graphs and cuBLASLt plans.
pub fn padded(tokens: usize) -> usize {
    if tokens <= 16 { tokens.next_power_of_two() } else { tokens.next_multiple_of(16) }
}

/// Mirrors the struct in common.cuh.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    token: i32,
    position: u32,
    page: i32,
    token_type: u32,
}

const PADDING: Row = Row { token: 0, position: 0, page: -1, token_type: 0 };

/// Mirrors the struct in softmax.cuh.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Span {
    first_row: u32,
    rows: u32,
    length: u32,
    table: u32,
}

/// Mirrors the struct in prefill.cu.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    span: Span,
    first_query: u32,
    part: u32,
    parts: u32,
    first_slot: u32,
}

impl Tile {
    /// The keys that its first query sees in a decoder.
    fn keys(&self, group: usize, window: usize) -> usize {
        let cached = (self.span.length - self.span.rows) as usize;
        window.min(cached + self.first_query as usize / group + 1)
    }
}

/// Mirrors the struct in decode.cu.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Split {
    span: Span,
    part: u32,
    parts: u32,
    padding: [u32; 2],
}

#[derive(Default)]
pub struct Plan {
    pub rows: Vec<Row>,
    pub splits: Vec<Split>,
    /// The splits before padding.
    pub live_splits: usize,
    pub tiles: Vec<Tile>,
    /// The first part of each tile that has several.
    pub merges: Vec<Tile>,
    pub pages: Vec<u32>,
    /// Where each sequence's pages start.
    pub tables: Vec<u32>,
    /// The rows that need logits, if they are few enough to run the last layer's rest alone.
    pub kept: Vec<u32>,
    /// Rows before padding.
    pub tokens: usize,
    decodes: Vec<Span>,
    /// Query heads for each KV head.
    group: usize,
    window: usize,
    /// How many splits there may be beyond one for each sequence.
    spare_splits: usize,
    /// How many parts the tiles that are split may have in all.
    slots: usize,
}

impl Plan {
    pub fn new(group: usize, window: usize, spare_splits: usize, slots: usize) -> Self {
        Self { group, window, spare_splits, slots, ..Self::default() }
    }

    pub fn split_count(&self, decodes: usize) -> usize {
        padded(decodes) + self.spare_splits
    }

    /// The numbers of splits to capture this step's graphs with. A graph fixes its grid, so a small
    /// batch gets a graph for each halving, and then at least half of the blocks have work.
    pub fn graph_splits(&self) -> Vec<usize> {
        let rows = self.rows.len();
        let halve = |&splits: &usize| (rows <= 16 && splits > rows).then(|| splits.div_ceil(2));
        std::iter::successors(Some(self.splits.len()), halve).collect()
    }

    /// The most bytes in each of [`Plan::lists`].
    pub fn capacity(&self, tokens: usize, sequences: usize, length: usize) -> [usize; 6] {
        [
            padded(tokens) * size_of::<Row>(),
            self.split_count(sequences) * size_of::<Split>(),
            (tokens * self.group / TILE_QUERIES + sequences + self.slots) * size_of::<Tile>(),
            self.slots * size_of::<Tile>(),
            sequences * length.div_ceil(BLOCK_TOKENS) * size_of::<u32>(),
            sequences * size_of::<u32>(),
        ]
    }

    pub fn lists(&self) -> [&[u8]; 6] {
        use bytemuck::cast_slice as bytes;
        [
            bytes(&self.rows),
            bytes(&self.splits),
            bytes(&self.tiles),
            bytes(&self.merges),
            bytes(&self.pages),
            bytes(&self.kept),
        ]
    }

    pub fn for_decoder(&mut self, step: &[SequenceInput]) {
        self.clear();
        for sequence in step {
            let span = self.next_span(sequence.new_tokens(), sequence.end());
            self.tables.push(span.table);
            self.pages.extend(&sequence.blocks[..sequence.end().div_ceil(BLOCK_TOKENS)]);
            self.rows.extend((sequence.position..sequence.end()).map(|position| Row {
                token: match sequence.input {
                    InputTokens::Tokens(tokens) => tokens[position - sequence.position] as i32,
                    InputTokens::Previous(index) => !(index as i32),
                },
                position: position as u32,
                page: sequence.blocks[position / BLOCK_TOKENS] as i32,
                token_type: 0,
            }));
            if span.rows == 1 { self.decodes.push(span) } else { self.add_tiles(span) }
        }
        self.split_decodes();
        self.split_tiles();
        if !self.tiles.is_empty() && picks(step).nth(step.len()).is_none() {
            self.kept.extend(picks(step).map(|(_, row, _)| row as u32));
            // With no picks any row will do, since a launch cannot be empty.
            self.kept.resize(self.kept.len().max(1), 0);
        }
        self.finish();
    }

    pub fn for_encoder(&mut self, batch: &[EncoderInput]) {
        self.clear();
        for input in batch {
            self.add_tiles(self.next_span(input.tokens.len(), input.tokens.len()));
            let tokens = input.tokens.iter().zip(input.token_types).zip(0..);
            self.rows.extend(tokens.map(|((&token, &token_type), position)| Row {
                token: token as i32,
                position,
                token_type,
                ..PADDING
            }));
        }
        self.finish();
    }

    fn clear(&mut self) {
        self.rows.clear();
        self.splits.clear();
        self.live_splits = 0;
        self.tiles.clear();
        self.merges.clear();
        self.pages.clear();
        self.tables.clear();
        self.kept.clear();
        self.decodes.clear();
    }

    fn next_span(&self, rows: usize, length: usize) -> Span {
        let (first_row, table) = (self.rows.len() as u32, self.pages.len() as u32);
        Span { first_row, rows: rows as u32, length: length as u32, table }
    }

    fn add_tiles(&mut self, span: Span) {
        let starts = (0..span.rows * self.group as u32).step_by(TILE_QUERIES);
        self.tiles.extend(starts.map(|first_query| Tile {
            span,
            first_query,
            parts: 1,
            ..Tile::zeroed()
        }));
    }

    /// Shares the slots among tiles by their keys, so that a few tokens after a long prefix use
    /// the whole card. Shares round down, since one block too many would take a second wave.
    fn split_tiles(&mut self) {
        let (group, window) = (self.group, self.window);
        let total: usize = self.tiles.iter().map(|tile| tile.keys(group, window)).sum();
        let mut first_slot = 0;
        for index in 0..self.tiles.len() {
            let keys = self.tiles[index].keys(group, window);
            let parts = (keys * self.slots / total).min(keys / MIN_PART_KEYS) as u32;
            if parts > 1 {
                let first = Tile { parts, first_slot, ..self.tiles[index] };
                self.tiles[index] = first;
                self.tiles.extend((1..parts).map(|part| Tile { part, ..first }));
                self.merges.push(first);
                first_slot += parts;
            }
        }
    }

    /// Cuts sequences into pieces of about equal work, so that one long context among short ones
    /// still uses the whole card.
    fn split_decodes(&mut self) {
        if self.decodes.is_empty() {
            return;
        }
        let keys = |span: &Span| self.window.min(span.length as usize);
        let total: usize = self.decodes.iter().map(keys).sum();
        let split_keys = total.div_ceil(self.spare_splits).max(MIN_SPLIT_KEYS);
        self.decodes.sort_unstable_by_key(|span| std::cmp::Reverse(span.length));
        for &span in &self.decodes {
            let parts = keys(&span).div_ceil(split_keys) as u32;
            self.splits.extend((0..parts).map(|part| Split { span, part, parts, padding: [0; 2] }));
        }
        self.live_splits = self.splits.len();
        self.splits.resize(self.split_count(self.decodes.len()), Split::zeroed());
    }

    fn finish(&mut self) {
        // Blocks start in order, so the longest go first and the short ones fill the gaps.
        self.tiles.sort_unstable_by_key(|tile| {
            std::cmp::Reverse(tile.keys(self.group, self.window) / tile.parts as usize)
        });
        self.tokens = self.rows.len();
        self.rows.resize(padded(self.tokens), PADDING);
    }
}

#[cfg(test)]
mod tests;
