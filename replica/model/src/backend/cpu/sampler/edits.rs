//! Biases, bans and penalties, gathered by token.

use crate::sampling::{BANNED, Sampling};

/// Everything that biases, bans and penalties do to one token's logit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LogitEdit {
    pub token: u32,
    pub bias: f32,
    pub repetition: f32,
    pub subtract: f32,
}

impl LogitEdit {
    pub fn apply(&self, logit: f32) -> f32 {
        let biased = logit + self.bias;
        let scaled = if biased > 0.0 { biased / self.repetition } else { biased * self.repetition };
        scaled - self.subtract
    }
}

/// Turns a row's biases, bans and history into one [`LogitEdit`] for each token that they touch.
pub struct LogitEdits {
    edits: Vec<LogitEdit>,
    /// For each token, 1 more than its index in `edits`, or 0.
    slots: Vec<u32>,
}

impl LogitEdits {
    pub fn new(vocab_size: usize) -> Self {
        Self { edits: Vec::new(), slots: vec![0; vocab_size] }
    }

    pub fn gather(&mut self, sampling: &Sampling) -> &[LogitEdit] {
        for edit in self.edits.drain(..) {
            self.slots[edit.token as usize] = 0;
        }
        if sampling.has_penalties() {
            for &token in sampling.output {
                let is_first = self.slots[token as usize] == 0;
                let edit = self.entry(token);
                edit.repetition = sampling.repetition_penalty;
                edit.subtract += sampling.frequency_penalty;
                if is_first {
                    edit.subtract += sampling.presence_penalty;
                }
            }
        }
        if sampling.repetition_penalty != 1.0 {
            for &token in sampling.prompt {
                self.entry(token).repetition = sampling.repetition_penalty;
            }
        }
        for &(token, bias) in sampling.logit_bias {
            self.entry(token).bias += bias;
        }
        for &token in sampling.banned {
            *self.entry(token) = LogitEdit { token, bias: BANNED, repetition: 1.0, subtract: 0.0 };
        }
        &self.edits
    }

    fn entry(&mut self, token: u32) -> &mut LogitEdit {
        let slot = &mut self.slots[token as usize];
        if *slot == 0 {
            self.edits.push(LogitEdit { token, bias: 0.0, repetition: 1.0, subtract: 0.0 });
            *slot = self.edits.len() as u32;
        }
        &mut self.edits[*slot as usize - 1]
    }
}
