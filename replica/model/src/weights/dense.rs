//! Unquantised weights: bf16, f16 or f32 tensors, read as bf16.

use std::ops::Range;

use anyhow::Result;
use half::bf16;

use crate::checkpoint::{Tensor, TensorScope};

/// Equally wide tensors, seen as one matrix that stacks their rows.
#[derive(Clone)]
pub struct DenseWeights {
    /// At least one.
    parts: Vec<Tensor>,
}

impl DenseWeights {
    /// Each module comes with its number of rows.
    pub fn read(scope: &TensorScope, modules: &[(&str, usize)], columns: usize) -> Result<Self> {
        let part = |&(module, rows): &(&str, usize)| {
            scope.tensor(&format!("{module}.weight"), &[rows, columns])
        };
        Ok(Self { parts: modules.iter().map(part).collect::<Result<_>>()? })
    }

    pub fn parts(&self) -> &[Tensor] {
        &self.parts
    }

    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    pub fn columns(&self) -> usize {
        self.parts[0].columns
    }

    /// Fills the start of `output` with `rows`, which may span several tensors.
    pub fn read_rows(&self, rows: Range<usize>, output: &mut [bf16]) -> Result<()> {
        let mut first = 0;
        for part in &self.parts {
            let (start, end) = (rows.start.max(first), rows.end.min(first + part.rows));
            if start < end {
                let place = (start - rows.start) * part.columns..(end - rows.start) * part.columns;
                part.read_bf16(start - first, &mut output[place])?;
            }
            first += part.rows;
        }
        Ok(())
    }
}
