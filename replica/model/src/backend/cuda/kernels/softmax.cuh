// Attention on tensor cores with an online softmax: the part that decode and prefill share.
#pragma once
#include "kv_cache.cuh"

// Rows in shared memory are 16 bytes apart modulo the banks, so ldmatrix has no conflicts.
constexpr int PITCH = HEAD_DIM + 8;
constexpr int ROW_OCTETS = HEAD_DIM / 8;

// Mirrors `SequenceSpan` in plan/attention.rs.
struct alignas(16) SequenceSpan {
    int first_row;  // of the step's activations
    int rows;
    int length;  // keys in all, those of this step included
    int table;   // where its pages start in the step's page list
};

// A warp starts copying 16 keys or values, with zeros after the first `valid`: what lies past a
// sequence's end may be NaN, which a weight of zero would not cancel.
DEVICE void copy_page(bf16* shared, const bf16* global, int stride, int valid) {
    constexpr int LANES = ROW_OCTETS > 8 ? 16 : ROW_OCTETS > 4 ? 8 : ROW_OCTETS;
    const int row = lane() / LANES, column = lane() % LANES * 8;
    if (LANES > ROW_OCTETS && column >= HEAD_DIM) return;
    shared += row * PITCH + column;
    global += row * stride + column;
#pragma unroll
    for (int i = 0; i < PAGE; i += 32 / LANES)
        copy_async(shared, i * PITCH, global + i * stride, i < valid - row);
}

// One warp's 16 * TILES queries, taking KEYS keys at a time. A lane holds rows g and g + 8 of
// each tile, which are its two "halves".
template <int TILES, int KEYS>
struct Softmax {
    float output[TILES][HEAD_DIM / 8][4];
    float scores[TILES][KEYS / 8][4];
    float maximum[TILES][2];  // the largest scaled score so far
    float total[TILES][2];    // this lane's share of the weights, relative to the maximum

    DEVICE Softmax() : output{}, total{} {
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
            maximum[tile][0] = maximum[tile][1] = minus_infinity();
    }

    DEVICE static int row(int tile, int half) { return tile * 16 + half * 8 + lane() / 4; }

    DEVICE void score(const bf16* queries, const bf16* keys) {
        queries += lane() % 16 * PITCH + lane() / 16 * 8;
        keys += (lane() % 8 + lane() / 16 * 8) * PITCH + lane() / 8 % 2 * 8;
#pragma unroll
        for (int i = 0; i < TILES * KEYS / 2; ++i)
            scores[i / (KEYS / 2)][i / 4 % (KEYS / 8)][i % 4] = 0.0f;
#pragma unroll
        for (int dim = 0; dim < HEAD_DIM; dim += 16) {
            u32 q[TILES][4];
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile)
                load_matrices(q[tile], queries + tile * 16 * PITCH + dim);
#pragma unroll
            for (int page = 0; page < KEYS / 16; ++page) {
                u32 k[4];
                load_matrices(k, keys + page * 16 * PITCH + dim);
#pragma unroll
                for (int tile = 0; tile < TILES; ++tile) {
                    mma(scores[tile][2 * page], q[tile], k[0], k[1]);
                    mma(scores[tile][2 * page + 1], q[tile], k[2], k[3]);
                }
            }
        }
    }

    // Hides from one row the keys outside first..=last, counted from the first key scored.
    DEVICE void mask(int tile, int half, int first, int last) {
        first -= lane() % 4 * 2;
        last -= lane() % 4 * 2;
#pragma unroll
        for (int i = 0; i < KEYS / 4; ++i) {
            const int key = i / 2 * 8 + i % 2;
            if (key < first || key > last) scores[tile][i / 2][half * 2 + i % 2] = minus_infinity();
        }
    }

    // Turns scores into weights. `scale` includes log2(e).
    DEVICE void exponentiate(float scale) {
#pragma unroll
        for (int r = 0; r < 2 * TILES; ++r) {
            const int tile = r / 2, half = r % 2;
            float best = minus_infinity();
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i)
                best = fmaxf(best, scores[tile][i / 2][half * 2 + i % 2]);
            best = fmaxf(maximum[tile][half], reduce_lanes<4>(best, Max()) * scale);
            // A row that has seen no key yet must not compute infinity minus infinity.
            const float origin = best == minus_infinity() ? 0.0f : best;
            const float rescale = fast_exp2(maximum[tile][half] - origin);
            maximum[tile][half] = best;
            total[tile][half] *= rescale;
#pragma unroll
            for (int i = 0; i < HEAD_DIM / 4; ++i) output[tile][i / 2][half * 2 + i % 2] *= rescale;
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) {
                float& score = scores[tile][i / 2][half * 2 + i % 2];
                score = fast_exp2(score * scale - origin);
                total[tile][half] += score;
            }
        }
    }

    DEVICE void accumulate(const bf16* values) {
        values += lane() % 16 * PITCH + lane() / 16 * 8;
#pragma unroll
        for (int page = 0; page < KEYS / 16; ++page) {
            // Two neighbouring result fragments have the layout of one left operand.
            u32 weights[TILES][4];
#pragma unroll
            for (int i = 0; i < TILES * 4; ++i) {
                const float (&from)[4] = scores[i / 4][2 * page + i % 4 / 2];
                weights[i / 4][i % 4] = pack(from[i % 2 * 2], from[i % 2 * 2 + 1]);
            }
#pragma unroll
            for (int dim = 0; dim < HEAD_DIM; dim += 16) {
                u32 v[4];
                load_matrices_transposed(v, values + page * 16 * PITCH + dim);
#pragma unroll
                for (int tile = 0; tile < TILES; ++tile) {
                    mma(output[tile][dim / 8], weights[tile], v[0], v[1]);
                    mma(output[tile][dim / 8 + 1], weights[tile], v[2], v[3]);
                }
            }
        }
    }
};
