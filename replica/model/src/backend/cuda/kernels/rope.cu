// The step before attention: head norms and rope, then the write to the KV cache.
#include "kv_cache.cuh"

constexpr int THREADS = 256;

// Normalises and rotates queries in place, and keys on their way to the cache with the values.
// A thread takes 8 pairs; a head's threads are padded to a power of two so that they can shuffle.
// `angles` has, for each position, the cosines and then the sines. It is null for a layer without
// rope, and both gains are null for one without head norms.
extern "C" __global__ void __launch_bounds__(THREADS)
    rope(bf16* qkv, bf16* cache, const TokenRow* rows, const float* angles, const float* query_gain,
         const float* key_gain, int tokens, int heads, int kv_heads, float epsilon) {
    constexpr int HALF = HEAD_DIM / 2;
    constexpr int LANES = HALF > 32 ? 8 : HALF > 16 ? 4 : HALF / 8;
    let_next_kernel_start();
    const u32 item = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES,
              all_heads = heads + 2 * kv_heads;
    const int token = item / all_heads, head = item % all_heads, column = threadIdx.x % LANES * 8;
    const TokenRow row = rows[min(token, tokens - 1)];
    const bool active = token < tokens && column < HALF && row.page >= 0;
    const bool query_or_key = active && head < heads + kv_heads;
    float low[8] = {}, high[8] = {}, cosine[8] = {}, sine[8] = {};
    if (query_or_key && angles) {
        load(cosine, angles + (u64)row.position * HEAD_DIM + column);
        load(sine, angles + (u64)row.position * HEAD_DIM + HALF + column);
    }
    await_earlier_kernels();

    bf16* place = qkv + (u64)item * HEAD_DIM + column;
    if (active) {
        load(low, place);
        load(high, place + HALF);
    }
    if (query_gain) {
        float squares = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; ++i) squares += low[i] * low[i] + high[i] * high[i];
        const float scale = rsqrtf(reduce_lanes<LANES>(squares, Sum()) / HEAD_DIM + epsilon);
        if (query_or_key) {
            float low_gain[8], high_gain[8];
            load(low_gain, (head < heads ? query_gain : key_gain) + column);
            load(high_gain, (head < heads ? query_gain : key_gain) + HALF + column);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                low[i] *= scale * low_gain[i];
                high[i] *= scale * high_gain[i];
            }
        }
    }
    if (!active) return;
    if (query_or_key && angles) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float rotated = low[i] * cosine[i] - high[i] * sine[i];
            high[i] = high[i] * cosine[i] + low[i] * sine[i];
            low[i] = rotated;
        }
    }
    if (head >= heads)
        place = cache + keys_offset(row.page, (head - heads) % kv_heads, kv_heads) +
                (query_or_key ? 0 : PAGE_ELEMENTS) + row.position % PAGE * HEAD_DIM + column;
    store(place, low);
    store(place + HALF, high);
}
