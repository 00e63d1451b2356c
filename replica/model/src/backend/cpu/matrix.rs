//! The interface that each weight format implements on the CPU, and the activations that they
//! share.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};
use std::ops::Range;

use anyhow::Result;

use super::gemm::{GROUP, PANEL};
use super::memory::Grid;
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use crate::shapes::Activation;

/// A linear layer's weights and bias, or an embedding table.
pub trait CpuMatrix<S: Simd>: Sync {
    fn outputs(&self) -> usize;

    /// Adds row `index` of an embedding table to `output`.
    fn add_row(&self, index: usize, output: &mut [f32]) -> Result<()>;

    /// Projects `rows` of `input` into the first rows of `output`, and adds the bias. Each output
    /// must be summed in an order that does not depend on the other rows.
    fn multiply(
        &self,
        simd: S,
        threads: &mut ThreadPool,
        input: &Grid<S::Element>,
        rows: Range<usize>,
        output: LinearOutput<S::Element>,
    ) -> Result<()>;
}

/// Where a projection's results go.
pub enum LinearOutput<'a, E> {
    Sums(&'a mut Grid<f32>),
    /// Through an activation, into the input of another projection.
    Activated(Activation, &'a mut Grid<E>),
}

/// Applies `activation` to one row of one panel. A gated panel holds 16 gates, then their 16
/// factors.
///
/// # Safety
/// Nothing else may use that row and panel of `output`.
#[inline(always)]
pub unsafe fn activate_panel<S: Simd>(
    simd: S,
    activation: Activation,
    sums: &[f32; PANEL],
    output: &Grid<S::Element>,
    (row, panel): (usize, usize),
) {
    let width = if activation.is_gated() { GROUP } else { PANEL };
    // SAFETY: the caller has this part to itself.
    let output = unsafe { output.part_mut(row, panel * width, width) };
    for column in (0..width).step_by(S::LANES) {
        let x = simd.load(&sums[column..]);
        let value = match activation {
            Activation::None => x,
            Activation::Gelu => gelu(simd, x),
            Activation::SiluGate => simd.mul(silu(simd, x), simd.load(&sums[GROUP + column..])),
        };
        simd.store_elements(&mut output[column..], value);
    }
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
