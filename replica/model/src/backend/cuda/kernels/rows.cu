// Kernels that pass once over each row: embeddings, norms, activations and row copies.
// Every width is a multiple of 8, and a thread moves 8 values at a time.
#include "common.cuh"

constexpr int THREADS = 256;

// One block for each row. Only an encoder has `positions` and `token_types`. Only a decoder has
// `cached_tokens`, which keeps the token of each slot of the KV cache.
extern "C" __global__ void __launch_bounds__(THREADS)
    embed(float* residual, const TokenRow* rows, const u32* sampled, u32* cached_tokens,
          const bf16* words, const bf16* positions, const bf16* token_types, int width) {
    begin_kernel();
    const TokenRow row = rows[blockIdx.x];
    const u32 token = row.token < 0 ? sampled[~row.token] : row.token;
    if (threadIdx.x == 0 && row.page >= 0)
        cached_tokens[(u64)row.page * PAGE + row.position % PAGE] = token;
    for (int column = threadIdx.x * 8; column < width; column += THREADS * 8) {
        float sum[8];
        load(sum, words + (u64)token * width + column);
        if (positions) {
            add(sum, token_types + (u64)row.token_type * width + column);
            add(sum, positions + (u64)row.position * width + column);
        }
        store(residual + (u64)blockIdx.x * width + column, sum);
    }
}

// residual += delta, then out = norm(residual). With a bias it is a LayerNorm, whose result also
// replaces the residual; without, an RMS norm. One block for each row, held in registers.
extern "C" __global__ void __launch_bounds__(1024)
    add_norm(bf16* out, float* residual, const bf16* delta, const float* weight, const float* bias,
             int width, float epsilon) {
    constexpr int OCTETS = 2;
    let_next_kernel_start();
    const u64 row = (u64)blockIdx.x * width;
    auto column = [](int octet) -> int { return (octet * blockDim.x + threadIdx.x) * 8; };
    float x[OCTETS][8] = {}, gain[OCTETS][8] = {};
#pragma unroll
    for (int o = 0; o < OCTETS; ++o)
        if (column(o) < width) load(gain[o], weight + column(o));
    await_earlier_kernels();

    float sum = 0.0f, squares = 0.0f;
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
        if (column(o) >= width) continue;
        load(x[o], residual + row + column(o));
        if (delta) add(x[o], delta + row + column(o));
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += x[o][i];
    }
    const float mean = bias ? reduce_block(sum, Sum()) / width : 0.0f;
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
        if (column(o) >= width) continue;
        if (delta && !bias) store(residual + row + column(o), x[o]);
#pragma unroll
        for (int i = 0; i < 8; ++i) squares += (x[o][i] - mean) * (x[o][i] - mean);
    }
    const float scale = rsqrtf(reduce_block(squares, Sum()) / width + epsilon);
#pragma unroll
    for (int o = 0; o < OCTETS; ++o) {
        if (column(o) >= width) continue;
#pragma unroll
        for (int i = 0; i < 8; ++i) x[o][i] = (x[o][i] - mean) * scale * gain[o][i];
        if (bias) {
            add(x[o], bias + column(o));
            store(residual + row + column(o), x[o]);
        }
        store(out + row + column(o), x[o]);
    }
}

// out = silu(gate) * up from rows of twice the width, or out = gelu(in), which may be in place.
extern "C" __global__ void __launch_bounds__(THREADS)
    activate(bf16* out, const bf16* in, int width, int gated) {
    begin_kernel();
    const int blocks_in_row = (width / 8 + THREADS - 1) / THREADS;
    const u64 row = (u64)(blockIdx.x / blocks_in_row) * width;
    const int column = (blockIdx.x % blocks_in_row * THREADS + threadIdx.x) * 8;
    if (column >= width) return;
    float x[8], up[8];
    if (gated) {
        load(x, in + 2 * row + column);
        load(up, in + 2 * row + width + column);
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = silu(x[i]) * up[i];
    } else {
        load(x, in + row + column);
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = gelu(x[i]);
    }
    store(out + row + column, x);
}

// Moves row `chosen[i]` up to row i, in place. The list ascends and a thread keeps to one column,
// so no row is overwritten before it has been moved.
extern "C" __global__ void __launch_bounds__(THREADS)
    compact(Octet* rows, const u32* chosen, int count, int octets) {
    begin_kernel();
    const int column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= octets) return;
    for (int i = 0; i < count; ++i)
        if ((int)chosen[i] != i)
            rows[(u64)i * octets + column] = rows[(u64)chosen[i] * octets + column];
}

// Copies row `chosen[i]` to row i of another buffer. One block for each row.
extern "C" __global__ void __launch_bounds__(THREADS)
    gather(Octet* out, const Octet* in, const u32* chosen, int octets) {
    begin_kernel();
    const u64 row = chosen[blockIdx.x];
    for (int i = threadIdx.x; i < octets; i += THREADS)
        out[(u64)blockIdx.x * octets + i] = in[row * octets + i];
}

// The made-up weights of `Tensor`, value for value. One block for each row.
extern "C" __global__ void __launch_bounds__(THREADS)
    fill_random(bf16* out, int width, u32 seed, float centre, float spread) {
    begin_kernel();
    for (int column = threadIdx.x * 8; column < width; column += THREADS * 8) {
        const u64 index = (u64)blockIdx.x * width + column;
        float x[8];
#pragma unroll
        for (int i = 0; i < 8; ++i)
            x[i] = centre +
                   spread * ((int)mix32((u32)(index + i) * 0x9e3779b9u ^ seed) / 2147483648.0f);
        store(out + index, x);
    }
}
