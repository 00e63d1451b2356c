// Attention for sequences with one new token. It is bound by reading the cache, so each KV head
// is read once for its whole group of queries, and long sequences are split between blocks.
//
// Each warp streams its own pages with no block barrier. The block merges its warps' results,
// and the last block of a sequence to finish merges the blocks'.
#include "partial.cuh"

constexpr int WARPS = 4;
constexpr int STAGES = 2;
constexpr int STAGE_ELEMENTS = 2 * PAGE * PITCH;

// Mirrors `DecodeSplit` in plan/attention.rs. The splits of a sequence are neighbours; padding has
// no parts.
struct DecodeSplit {
    SequenceSpan span;
    int part;
    int parts;
};

// `partials` has a record for each query of each block. `arrivals` has a counter for each block,
// and is all zeros between launches.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 3)
    decode(bf16* out, const bf16* qkv, const bf16* cache, const DecodeSplit* splits,
           const u32* pages, Quad* partials, u32* arrivals, int kv_heads, int group, int window,
           float scale) {
    let_next_kernel_start();
    const int kv_head = blockIdx.x % kv_heads;
    const DecodeSplit split = splits[blockIdx.x / kv_heads];
    if (split.parts == 0) return;
    const SequenceSpan span = split.span;

    const int first_key = max(span.length - window, 0);
    const int visible_pages = (span.length + PAGE - 1) / PAGE - first_key / PAGE;
    const int begin = first_key / PAGE + visible_pages * split.part / split.parts + warp();
    const int end = first_key / PAGE + visible_pages * (split.part + 1) / split.parts;

    bf16* const rings = (bf16*)dynamic_shared();
    bf16* const ring = rings + warp() * STAGES * STAGE_ELEMENTS;
    bf16* const queries = rings + WARPS * STAGES * STAGE_ELEMENTS;

    auto locate = [&](int page) { return page < end ? pages[span.table + page] : 0; };
    // Commits a group even when there is no page, so that waits can count groups.
    auto fetch = [&](int stage, int page, u32 place) {
        if (page < end) {
            const bf16* from = cache + keys_offset(place, kv_head, kv_heads);
            bf16* to = ring + stage * STAGE_ELEMENTS;
            copy_page(to, from, HEAD_DIM, span.length - page * PAGE);
            copy_page(to + PAGE * PITCH, from + PAGE_ELEMENTS, HEAD_DIM, span.length - page * PAGE);
        }
        commit_copies();
    };

    u32 places[STAGES];
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) places[stage] = locate(begin + stage * WARPS);
    await_earlier_kernels();
    if (warp() == 0)
        copy_page(queries,
                  qkv + ((u64)span.first_row * (group + 2) * kv_heads + kv_head * group) * HEAD_DIM,
                  HEAD_DIM, group);
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) fetch(stage, begin + stage * WARPS, places[stage]);
    await_copies<STAGES - 1>();
    __syncthreads();

    Softmax<1, PAGE> softmax;
    for (int page = begin, stage = 0; page < end; page += WARPS, stage = (stage + 1) % STAGES) {
        const u32 place = locate(page + STAGES * WARPS);
        await_copies<STAGES - 1>();
        __syncwarp();
        softmax.score(queries, ring + stage * STAGE_ELEMENTS);
#pragma unroll
        for (int half = 0; half < 2; ++half)
            softmax.mask(0, half, first_key - page * PAGE, span.length - 1 - page * PAGE);
        softmax.exponentiate(scale);
        softmax.accumulate(ring + stage * STAGE_ELEMENTS + PAGE * PITCH);
        __syncwarp();
        fetch(stage, page + STAGES * WARPS, place);
    }

    // No copy is in flight any more, so the ring can hold the warp's records.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int query = softmax.row(0, half);
        store_record(query < group ? (Quad*)ring + query * RECORD_QUADS : nullptr, softmax, 0,
                     half);
    }
    __syncthreads();

    out += ((u64)span.first_row * kv_heads + kv_head) * group * HEAD_DIM;
    for (int i = threadIdx.x; i < group * SUM_QUADS; i += WARPS * 32) {
        const int query = i / SUM_QUADS, quad = i % SUM_QUADS;
        const Merged merged =
            merge((Quad*)rings + query * RECORD_QUADS, STAGES * STAGE_ELEMENTS / 8, WARPS, quad);
        if (split.parts == 1) {
            finish(out + i * 4, merged);
        } else {
            Quad* record = partials + ((u64)blockIdx.x * group + query) * RECORD_QUADS;
            record[quad] = merged.sums;
            if (quad == 0) record[SUM_QUADS] = Quad{{merged.maximum, merged.total}};
        }
    }
    if (split.parts == 1) return;

    const int first_block = blockIdx.x - split.part * kv_heads;
    __threadfence();
    __syncthreads();
    // The counter wraps to zero as the last block arrives.
    const bool last =
        threadIdx.x == 0 && atomicInc(arrivals + first_block, split.parts - 1) == split.parts - 1u;
    if (!__syncthreads_or(last)) return;
    __threadfence();
    for (int i = threadIdx.x; i < group * SUM_QUADS; i += WARPS * 32) {
        const Quad* records = partials + ((u64)first_block * group + i / SUM_QUADS) * RECORD_QUADS;
        finish(out + i * 4,
               merge(records, kv_heads * group * RECORD_QUADS, split.parts, i % SUM_QUADS));
    }
}
