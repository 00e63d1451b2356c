//! The step before attention: head norms and rope, then the write to the KV cache.

use super::kv_cache::LayerKv;
use super::memory::Grid;
use super::norm::normalize_head;
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use crate::backend::NormWeights;
use crate::shapes::{AttentionShape, BLOCK_TOKENS};

pub struct KvWrite<'a> {
    pub cache: LayerKv<'a>,
    /// Each row's place in the cache. No two are the same.
    pub slots: &'a [usize],
    /// The head norms of the queries and of the keys.
    pub norms: Option<&'a [NormWeights<Vec<f32>>; 2]>,
    /// Each row's cosines and sines.
    pub rotations: Option<&'a [f32]>,
}

impl KvWrite<'_> {
    /// Transforms queries and keys in place, and copies keys and values to the cache.
    pub fn run<S: Simd>(&self, simd: S, threads: &mut ThreadPool, qkv: &mut Grid<f32>) {
        let (qkv, rows, shape) = (&*qkv, self.slots.len(), self.cache.shape);
        let width = shape.query_width() + 2 * shape.kv_width();
        threads.run(rows.div_ceil(BLOCK_TOKENS), &|task, _| {
            simd.enable(
                #[inline(always)]
                || {
                    for row in task * BLOCK_TOKENS..rows.min((task + 1) * BLOCK_TOKENS) {
                        // SAFETY: each task has its own rows.
                        self.write_row(simd, row, unsafe { qkv.part_mut(row, 0, width) });
                    }
                },
            );
        });
    }

    #[inline(always)]
    fn write_row<S: Simd>(&self, simd: S, row: usize, qkv: &mut [f32]) {
        let AttentionShape { heads, kv_heads, head_size, .. } = self.cache.shape;
        let (rotated, values) = qkv.split_at_mut((heads + kv_heads) * head_size);
        for (index, head) in rotated.chunks_exact_mut(head_size).enumerate() {
            if let Some([query, key]) = self.norms {
                normalize_head(simd, head, if index < heads { query } else { key });
            }
            if let Some(rotations) = self.rotations {
                rotate(simd, head, &rotations[row * head_size..][..head_size]);
            }
        }
        let keys = rotated[heads * head_size..].chunks_exact(head_size);
        for (head, (key, value)) in keys.zip(values.chunks_exact(head_size)).enumerate() {
            // SAFETY: each row has its own slot, and nothing reads the cache meanwhile.
            unsafe { self.cache.write(self.slots[row], head, key, value) };
        }
    }
}

#[inline(always)]
fn rotate<S: Simd>(simd: S, head: &mut [f32], rotation: &[f32]) {
    let half = head.len() / 2;
    let ((first, second), (cosines, sines)) = (head.split_at_mut(half), rotation.split_at(half));
    let whole = half / S::LANES * S::LANES;
    for at in (0..whole).step_by(S::LANES) {
        let (x, y) = (simd.load(&first[at..]), simd.load(&second[at..]));
        let (cos, sin) = (simd.load(&cosines[at..]), simd.load(&sines[at..]));
        simd.store(&mut first[at..], simd.sub(simd.mul(x, cos), simd.mul(y, sin)));
        simd.store(&mut second[at..], simd.mul_add(x, sin, simd.mul(y, cos)));
    }
    for at in whole..half {
        (first[at], second[at]) = (
            first[at] * cosines[at] - second[at] * sines[at],
            first[at] * sines[at] + second[at] * cosines[at],
        );
    }
}
