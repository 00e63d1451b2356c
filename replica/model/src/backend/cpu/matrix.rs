//! A projection: weights times rows, then the bias and the activation.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::memory::Grid;
use super::panels::Panels;
use super::pool::Pool;
use super::product::{GROUP, PANEL, Product, side_by_side};
use super::simd::Simd;
use crate::backend::Activation;

/// The most input rows in one task.
const BLOCK_ROWS: usize = 128;
/// How much of a panel is used for all of a task's rows before moving on: 128 KiB, to stay in L2.
const BLOCK_PAIRS: usize = 1024;
/// With few rows memory is the limit, and fetching this far ahead keeps it busy.
const STREAM_AHEAD_PAIRS: usize = 64;

pub struct Matrix {
    panels: Arc<Panels>,
    /// In the panels' order.
    bias: Option<Vec<f32>>,
}

/// Where a projection goes: f32 without an activation, and otherwise into another projection.
pub enum Output<'a, E> {
    Wide(&'a mut Grid<f32>),
    Activated(&'a mut Grid<E>),
}

impl Matrix {
    pub fn new(panels: Arc<Panels>, bias: Option<&[f32]>) -> Self {
        let bias = bias.map(|bias| {
            let mut packed = vec![0.0; panels.count * PANEL];
            for (group, packed) in packed.chunks_mut(GROUP).enumerate() {
                let rows = panels.group_rows(group);
                packed[..rows.len()].copy_from_slice(&bias[rows]);
            }
            packed
        });
        Self { panels, bias }
    }

    /// Adds row `index` of an embedding table to `output`.
    pub fn add_row(&self, index: usize, output: &mut [f32]) -> Result<()> {
        let reader = self.panels.reader();
        let panel = reader.panel(index / PANEL)?;
        let pairs = panel[index % PANEL..].iter().step_by(PANEL);
        for (output, pair) in output.chunks_exact_mut(2).zip(pairs) {
            output[0] += pair[0].to_f32();
            output[1] += pair[1].to_f32();
        }
        Ok(())
    }

    /// Projects `rows` of `input` into the first rows of `output`.
    pub fn multiply<S: Simd>(
        &self,
        simd: S,
        pool: &mut Pool,
        input: &Grid<S::Element>,
        rows: Range<usize>,
        output: Output<S::Element>,
    ) -> Result<()> {
        let (panels, reader) = (&*self.panels, self.panels.reader());
        assert!(input.width >= 2 * panels.pairs);
        let blocks = rows.len().div_ceil(BLOCK_ROWS);
        let block_rows =
            rows.len().div_ceil(blocks.max(1)).next_multiple_of(S::TILE_ROWS).min(BLOCK_ROWS);
        pool.try_run(blocks * panels.count, &|task, _| {
            let (first, panel) = (task / panels.count * block_rows, task % panels.count);
            let count = block_rows.min(rows.len().saturating_sub(first));
            if count == 0 {
                return Ok(());
            }
            let weights = reader.panel(panel)?;
            let left = input.pointer(rows.start + first, count);
            let mut staged = MaybeUninit::<Staged>::uninit();
            let (sums, stride) = match &output {
                Output::Wide(grid) => {
                    assert!(grid.width >= panels.count * PANEL);
                    (grid.pointer(first, count).wrapping_add(panel * PANEL), grid.stride)
                }
                Output::Activated(_) => (staged.as_mut_ptr().cast(), PANEL),
            };
            for start in (0..panels.pairs).step_by(BLOCK_PAIRS) {
                let pairs = BLOCK_PAIRS.min(panels.pairs - start);
                let right = weights[start * PANEL..].as_ptr();
                let ahead = if count <= S::TILE_ROWS { STREAM_AHEAD_PAIRS } else { pairs };
                let product = Product {
                    rows: count,
                    left: left.wrapping_add(2 * start),
                    left_stride: input.stride,
                    segments: &[side_by_side(right)],
                    pairs,
                    right_stride: PANEL,
                    output: sums,
                    output_stride: stride,
                    accumulate: start > 0,
                    upcoming: &[side_by_side(right.wrapping_add(ahead * PANEL))],
                };
                // SAFETY: the shapes are checked above, and each task has its own rows and columns.
                unsafe { product.run(simd) };
            }
            if self.bias.is_some() || panels.activation != Activation::None {
                simd.enable(
                    #[inline(always)]
                    || {
                        for row in 0..count {
                            // SAFETY: the product has just written these sums.
                            let sums =
                                unsafe { &mut *sums.add(row * stride).cast::<[f32; PANEL]>() };
                            self.finish(simd, sums, panel, first + row, &output);
                        }
                    },
                );
            }
            Ok(())
        })
    }

    /// Applies the bias and the activation to one row of a task.
    #[inline(always)]
    fn finish<S: Simd>(
        &self,
        simd: S,
        sums: &mut [f32; PANEL],
        panel: usize,
        row: usize,
        output: &Output<S::Element>,
    ) {
        if let Some(bias) = &self.bias {
            for (sum, bias) in sums.iter_mut().zip(&bias[panel * PANEL..][..PANEL]) {
                *sum += bias;
            }
        }
        let Output::Activated(grid) = output else { return };
        let is_gated = self.panels.activation == Activation::SiluGate;
        let width = if is_gated { GROUP } else { PANEL };
        // SAFETY: each task has its own rows and columns.
        let output = unsafe { grid.part_mut(row, panel * width, width) };
        for column in (0..width).step_by(S::LANES) {
            let x = simd.load(&sums[column..]);
            let value = if is_gated {
                simd.mul(silu(simd, x), simd.load(&sums[GROUP + column..]))
            } else {
                gelu(simd, x)
            };
            simd.store_elements(&mut output[column..], value);
        }
    }
}

#[repr(align(64))]
struct Staged {
    _sums: [f32; BLOCK_ROWS * PANEL],
}

#[inline(always)]
fn silu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let exponent = simd.min(simd.splat(100.0), simd.mul(x, simd.splat(-LOG2_E)));
    simd.div(x, simd.add(simd.splat(1.0), simd.exp2(exponent)))
}

/// `max(x, 0) - |x| / 2 * erfc(|x| / sqrt 2)`, with Abramowitz and Stegun's formula 7.1.26 for `erfc`.
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let size = simd.max(x, simd.sub(zero, x));
    let t = simd.div(one, simd.mul_add(size, simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let mut series = simd.splat(1.061_405_4);
    for coefficient in [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0] {
        series = simd.mul_add(series, t, simd.splat(coefficient));
    }
    let erfc = simd.mul(series, simd.exp2(simd.mul(simd.mul(x, x), simd.splat(-0.5 * LOG2_E))));
    simd.mul_add(simd.mul(size, simd.splat(-0.5)), erfc, simd.max(zero, x))
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::super::memory::Arena;
    use super::super::panels::read_stacked;
    use super::super::simd::Portable;
    use super::*;
    use crate::TensorStore;

    /// Larger than a block in every direction, and a multiple of nothing.
    #[test]
    fn a_large_ragged_projection_matches_plain_sums_and_packing_changes_no_bit() {
        let (rows, inputs, half) = (BLOCK_ROWS + 3, 4 * BLOCK_PAIRS + 6, 21);
        let random = |name, shape: &[usize]| TensorStore::random().tensor(name, shape).unwrap();
        let parts = ["gate", "up"].map(|name| random(name, &[half, inputs]));
        let mut weights = vec![bf16::ZERO; 2 * half * inputs];
        read_stacked(&parts, 0..2 * half, &mut weights).unwrap();
        let bias = random("bias", &[2 * half]).to_f32().unwrap();
        let mut input = Grid::<f32>::padded(rows, inputs).unwrap();
        for (row, values) in
            random("bias", &[rows * inputs]).to_f32().unwrap().chunks(inputs).enumerate()
        {
            input.row_mut(row)[..inputs].copy_from_slice(values);
        }
        let sum = |row: usize, output: usize| {
            let products = weights[output * inputs..][..inputs].iter().zip(input.row(row));
            products.map(|(weight, x)| weight.to_f32() * x).sum::<f32>() + bias[output]
        };
        let (mut pool, mut arena) = (Pool::new(3).unwrap(), Arena::new(0).unwrap());
        let [plain, gated] = [Activation::None, Activation::SiluGate].map(|activation| {
            let panels = Arc::new(Panels::new(&mut arena, &parts, activation).unwrap());
            let matrix = Matrix::new(panels.clone(), Some(&bias));
            let [early, late] = [false, true].map(|is_packed| {
                if is_packed {
                    panels.pack(&mut pool).unwrap();
                }
                let mut grid = Grid::padded(rows, 2 * half).unwrap();
                let output = match activation {
                    Activation::None => Output::Wide(&mut grid),
                    _ => Output::Activated(&mut grid),
                };
                matrix.multiply(Portable, &mut pool, &input, 0..rows, output).unwrap();
                grid
            });
            assert!((0..rows).all(|row| early.row(row) == late.row(row)));
            late
        });
        for (row, column) in (0..rows).flat_map(|row| (0..half).map(move |column| (row, column))) {
            let (gate, up) = (sum(row, column), sum(row, half + column));
            assert!(
                (plain.row(row)[column] - gate).abs() < 1e-5
                    && (plain.row(row)[half + column] - up).abs() < 1e-5
            );
            assert!((gated.row(row)[column] - gate / (1.0 + (-gate).exp()) * up).abs() < 1e-5);
        }
    }
}
