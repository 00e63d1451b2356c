// Attention for sequences with several new tokens: causal over the paged cache, or, with
// BIDIRECTIONAL set, over all of a sequence's own rows.
//
// A sequence's queries for one KV head are numbered token * group + head, so that the heads of
// a group share each key that a block loads. A block takes a tile of QUERIES of them.
//
// Where tiles are too few to fill the card, each is split by keys between several blocks. Those
// leave records in `partials`, laid out [slot][kv head][query], for `merge_tiles`.
#include "partial.cuh"

constexpr int WARPS = 4;
constexpr int TILES = 2;
constexpr int QUERIES = WARPS * TILES * 16;  // and as many threads
constexpr int KEYS = WARPS * PAGE;           // each warp fetches one page

// Mirrors `PrefillTile` in plan/attention.rs.
struct PrefillTile {
    SequenceSpan span;
    int first_query;
    int part, parts;
    int first_slot;  // in `partials`, of the tile's first part
};

DEVICE u64 first_record(const PrefillTile& tile, int kv_head, int kv_heads) {
    return ((u64)(tile.first_slot + tile.part) * kv_heads + kv_head) * QUERIES;
}

// Where a query's result goes, in heads from the start of the output.
DEVICE int output_head(const SequenceSpan& span, int query, int kv_head, int kv_heads, int group) {
    return ((span.first_row + query / group) * kv_heads + kv_head) * group + query % group;
}

// What the block knows of each query. It lives in shared memory because the sums fill the
// registers.
struct Query {
    int first_key, last_key;
    int input, output;  // in heads from the start of their buffers; negative for padding
};

extern "C" __global__ void __launch_bounds__(QUERIES, 2)
    prefill(bf16* out, const bf16* qkv, const bf16* cache, const PrefillTile* tiles,
            const u32* pages, Quad* partials, int kv_heads, int group, int window, float scale) {
    __shared__ Query query_info[QUERIES];
    let_next_kernel_start();
    const int kv_head = blockIdx.x % kv_heads;
    const PrefillTile& work = tiles[blockIdx.x / kv_heads];
    const SequenceSpan span = work.span;
    const int qkv_stride = (group + 2) * kv_heads * HEAD_DIM;
    {
        const int query = work.first_query + threadIdx.x;
        const int token = min(query / group, span.rows - 1), head = kv_head * group + query % group;
        const int position = span.length - span.rows + token, row = span.first_row + token;
        const bool real = query < span.rows * group;
        query_info[threadIdx.x] =
            Query{max(position - window + 1, 0), BIDIRECTIONAL ? span.length - 1 : position,
                  real ? row * (group + 2) * kv_heads + head : -1,
                  real ? output_head(span, query, kv_head, kv_heads, group) : -1};
    }
    __syncthreads();
    // The plan makes no more parts than there are rounds of KEYS keys, so none is empty.
    const int first_round = query_info[0].first_key / KEYS,
              last_key = query_info[QUERIES - 1].last_key;
    const int rounds = last_key / KEYS + 1 - first_round;
    const int begin = (first_round + rounds * work.part / work.parts) * KEYS;
    const int end = min((first_round + rounds * (work.part + 1) / work.parts) * KEYS, last_key + 1);
    const Query* const own = query_info + warp() * TILES * 16;

    bf16* const queries = (bf16*)dynamic_shared() + warp() * TILES * 16 * PITCH;
    bf16* const keys = (bf16*)dynamic_shared() + QUERIES * PITCH;
    bf16* const values = keys + KEYS * PITCH;

    // The page that this warp fetches for the keys from `key` on, or with BIDIRECTIONAL its row.
    auto locate = [&](int key) -> u32 {
        key = min(key + warp() * PAGE, end - 1);
        return BIDIRECTIONAL ? span.first_row + key : pages[span.table + key / PAGE];
    };
    auto fetch = [&](bf16* shared, int key, u32 place, int is_value) {
        const bf16* from = BIDIRECTIONAL ? qkv + (u64)place * qkv_stride +
                                               ((group + is_value) * kv_heads + kv_head) * HEAD_DIM
                                         : cache + keys_offset(place, kv_head, kv_heads) +
                                               is_value * PAGE_ELEMENTS;
        copy_page(shared + warp() * PAGE * PITCH, from, BIDIRECTIONAL ? qkv_stride : HEAD_DIM,
                  end - key - warp() * PAGE);
        commit_copies();
    };

    u32 place = locate(begin);
    await_earlier_kernels();
    for (int i = lane(); i < TILES * 16 * ROW_OCTETS; i += 32) {
        const int row = i / ROW_OCTETS, column = i % ROW_OCTETS * 8;
        copy_async(queries, row * PITCH + column,
                   qkv + (u64)max(own[row].input, 0) * HEAD_DIM + column, own[row].input >= 0);
    }
    fetch(keys, begin, place, 0);

    // Values arrive while keys are scored, and the next keys while values are summed.
    Softmax<TILES, KEYS> softmax;
    for (int key = begin; key < end; key += KEYS) {
        await_copies<0>();
        __syncthreads();
        fetch(values, key, place, 1);
        place = locate(key + KEYS);
        softmax.score(queries, keys);

        await_copies<0>();
        __syncthreads();
        if (key + KEYS < end) fetch(keys, key + KEYS, place, 0);
        if (key < own[TILES * 16 - 1].first_key || key + KEYS - 1 > own[0].last_key) {
#pragma unroll
            for (int r = 0; r < 2 * TILES; ++r) {
                const Query& query = own[softmax.row(r / 2, r % 2)];
                softmax.mask(r / 2, r % 2, query.first_key - key, query.last_key - key);
            }
        }
        softmax.exponentiate(scale);
        softmax.accumulate(values);
    }

    if (!BIDIRECTIONAL && work.parts > 1) {
        partials += (first_record(work, kv_head, kv_heads) + warp() * TILES * 16) * RECORD_QUADS;
#pragma unroll
        for (int r = 0; r < 2 * TILES; ++r) {
            const int row = softmax.row(r / 2, r % 2);
            store_record(own[row].output >= 0 ? partials + row * RECORD_QUADS : nullptr, softmax,
                         r / 2, r % 2);
        }
        return;
    }

    // Results pass through the warp's own query rows, to leave in 16-byte pieces.
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
        const int tile = r / 2, half = r % 2;
        const float share = __fdividef(1.0f, reduce_lanes<4>(softmax.total[tile][half], Sum()));
#pragma unroll
        for (int i = 0; i < ROW_OCTETS; ++i) {
            const float (&sums)[4] = softmax.output[tile][i];
            *(u32*)(queries + softmax.row(tile, half) * PITCH + i * 8 + lane() % 4 * 2) =
                pack(sums[half * 2] * share, sums[half * 2 + 1] * share);
        }
    }
    __syncwarp();
    for (int i = lane(); i < TILES * 16 * ROW_OCTETS; i += 32) {
        const int row = i / ROW_OCTETS, column = i % ROW_OCTETS * 8;
        if (own[row].output >= 0)
            *(Octet*)(out + (u64)own[row].output * HEAD_DIM + column) =
                *(const Octet*)(queries + row * PITCH + column);
    }
}

// `tiles` has the first part of each tile that was split. A thread takes one quad of one query.
// Merging in the last block to finish, as `decode` does, would leave one block megabytes to read.
// Asking for few blocks at once leaves the compiler registers to load eight records together.
extern "C" __global__ void __launch_bounds__(QUERIES, 4)
    merge_tiles(bf16* out, const Quad* partials, const PrefillTile* tiles, int kv_heads,
                int group) {
    let_next_kernel_start();
    const PrefillTile tile = tiles[blockIdx.x / SUM_QUADS / kv_heads];
    const int kv_head = blockIdx.x / SUM_QUADS % kv_heads;
    const int item = blockIdx.x % SUM_QUADS * QUERIES + threadIdx.x;
    const int row = item / SUM_QUADS, quad = item % SUM_QUADS, query = tile.first_query + row;
    await_earlier_kernels();
    if (query >= tile.span.rows * group) return;
    const Quad* records = partials + (first_record(tile, kv_head, kv_heads) + row) * RECORD_QUADS;
    out += (u64)output_head(tile.span, query, kv_head, kv_heads, group) * HEAD_DIM;
    finish(out + quad * 4, merge(records, kv_heads * QUERIES * RECORD_QUADS, tile.parts, quad));
}
