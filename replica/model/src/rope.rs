//! Rotary position embeddings (rope): the angles by which a position turns a query or key head.

use std::sync::Arc;

/// Pair `i` of a head is its elements `i` and `i + head_size / 2`.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// Radians for each position, for each pair.
    frequencies: Arc<[f32]>,
    /// YaRN's factor on the cosines and sines.
    magnitude: f32,
}

impl Rope {
    pub(crate) fn new(frequencies: &[f64], magnitude: f64) -> Self {
        let frequencies = frequencies.iter().map(|&frequency| frequency as f32).collect();
        Self { frequencies, magnitude: magnitude as f32 }
    }

    pub fn head_size(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Appends a row of `head_size` values for each position: each pair's cosine, then its sine.
    pub fn extend_table(&self, positions: impl Iterator<Item = usize>, table: &mut Vec<f32>) {
        table.reserve(positions.size_hint().0 * self.head_size());
        for position in positions {
            let start = table.len();
            table.resize(start + self.head_size(), 0.0);
            let (cosines, sines) = table[start..].split_at_mut(self.frequencies.len());
            for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(&*self.frequencies)
            {
                // The angle is rounded to f32 because the models were trained that way.
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                (*cosine, *sine) = (cos * self.magnitude, sin * self.magnitude);
            }
        }
    }
}
