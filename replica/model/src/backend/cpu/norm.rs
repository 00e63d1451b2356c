//! RMS norms and LayerNorms, fused with the residual add. Rows and weights are padded with zeros.

use super::memory::Grid;
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use crate::backend::NormWeights;

const TASK_ROWS: usize = 16;

/// [`Backend::add_norm`](crate::backend::Backend::add_norm) on the first `rows` rows.
pub fn add_norm<S: Simd>(
    simd: S,
    threads: &mut ThreadPool,
    rows: usize,
    residual: &mut Grid<f32>,
    delta: Option<&Grid<f32>>,
    norm: &NormWeights<Vec<f32>>,
    output: &mut Grid<S::Element>,
) {
    let (residual, output, width) = (&*residual, &*output, norm.gain.len());
    threads.run(rows.div_ceil(TASK_ROWS), &|task, _| {
        simd.enable(
            #[inline(always)]
            || {
                for row in task * TASK_ROWS..rows.min((task + 1) * TASK_ROWS) {
                    // SAFETY: each task has its own rows.
                    let (residual, output) = unsafe {
                        (residual.part_mut(row, 0, width), output.part_mut(row, 0, width))
                    };
                    add_norm_row(simd, residual, delta.map(|delta| delta.row(row)), norm, output);
                }
            },
        );
    });
}

#[inline(always)]
fn add_norm_row<S: Simd>(
    simd: S,
    residual: &mut [f32],
    delta: Option<&[f32]>,
    norm: &NormWeights<Vec<f32>>,
    output: &mut [S::Element],
) {
    let (gain, bias, width) = (norm.gain.as_slice(), norm.bias.as_deref(), norm.width);
    let (sum, mut squares) = add_and_sum(simd, residual, delta);
    if bias.is_some() {
        let mean = sum / width as f32;
        for value in &mut residual[..width] {
            *value -= mean;
        }
        (_, squares) = add_and_sum(simd, residual, None);
    }
    let scale = simd.splat((squares / width as f32 + norm.epsilon).sqrt().recip());
    for column in (0..residual.len()).step_by(S::LANES) {
        let mut value =
            simd.mul(simd.mul(simd.load(&residual[column..]), scale), simd.load(&gain[column..]));
        if let Some(bias) = bias {
            value = simd.add(value, simd.load(&bias[column..]));
            simd.store(&mut residual[column..], value);
        }
        simd.store_elements(&mut output[column..], value);
    }
}

/// An RMS norm in place, over one head of any size.
#[inline(always)]
pub fn normalize_head<S: Simd>(simd: S, head: &mut [f32], norm: &NormWeights<Vec<f32>>) {
    let (_, mut squares) = add_and_sum(simd, head, None);
    for value in head.chunks_exact(S::LANES).remainder() {
        squares += value * value;
    }
    let scale = (squares / head.len() as f32 + norm.epsilon).sqrt().recip();
    for (value, gain) in head.iter_mut().zip(&norm.gain) {
        *value *= scale * gain;
    }
}

/// Adds `delta` to `row`, and returns the sum of the row's whole vectors and of their squares.
#[inline(always)]
fn add_and_sum<S: Simd>(simd: S, row: &mut [f32], delta: Option<&[f32]>) -> (f32, f32) {
    if let Some(delta) = delta {
        for (value, delta) in row.iter_mut().zip(delta) {
            *value += delta;
        }
    }
    let (mut sum, mut squares) = (simd.splat(0.0), simd.splat(0.0));
    for chunk in row.chunks_exact(S::LANES) {
        let x = simd.load(chunk);
        (sum, squares) = (simd.add(sum, x), simd.mul_add(x, x, squares));
    }
    (simd.sum_lanes(sum), simd.sum_lanes(squares))
}
