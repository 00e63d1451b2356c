// Attention over a part of a sequence's keys, and the merge of such parts (as in Flash-Decoding).
#pragma once
#include "softmax.cuh"

// A record is one query's unnormalised result: HEAD_DIM sums, then a quad that holds its maximum
// and total. If the query saw no key, the maximum is minus infinity and the rest is zero.
constexpr int SUM_QUADS = HEAD_DIM / 4;
constexpr int RECORD_QUADS = SUM_QUADS + 1;

// Stores this lane's share of one row, unless `record` is null. The whole warp must call it.
template <int TILES, int KEYS>
DEVICE void store_record(Quad* record, const Softmax<TILES, KEYS>& softmax, int tile, int half) {
    struct alignas(8) Pair {
        float low, high;
    };
    const float total = reduce_lanes<4>(softmax.total[tile][half], Sum());
    if (!record) return;
#pragma unroll
    for (int i = 0; i < ROW_OCTETS; ++i) {
        const float (&sums)[4] = softmax.output[tile][i];
        ((Pair*)record)[i * 4 + lane() % 4] = Pair{sums[half * 2], sums[half * 2 + 1]};
    }
    if (lane() % 4 == 0) record[SUM_QUADS] = Quad{{softmax.maximum[tile][half], total}};
}

struct Merged {
    Quad sums;
    float maximum, total;
};

// Merges one quad of `count` records that lie `stride` quads apart. Branch-free, so that the
// loads of several records are in flight together.
DEVICE Merged merge(const Quad* records, int stride, int count, int quad) {
    Merged merged = {{}, minus_infinity(), 0.0f};
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
        const Quad sums = records[i * stride + quad], tail = records[i * stride + SUM_QUADS];
        const float maximum = fmaxf(merged.maximum, tail.at[0]);
        const float origin = maximum == minus_infinity() ? 0.0f : maximum;
        const float rescale = fast_exp2(merged.maximum - origin),
                    weight = fast_exp2(tail.at[0] - origin);
#pragma unroll
        for (int j = 0; j < 4; ++j)
            merged.sums.at[j] = merged.sums.at[j] * rescale + sums.at[j] * weight;
        merged.total = merged.total * rescale + tail.at[1] * weight;
        merged.maximum = maximum;
    }
    return merged;
}

DEVICE void finish(bf16* out, const Merged& merged) {
    const float share = __fdividef(1.0f, merged.total);
    const float (&sums)[4] = merged.sums.at;
    *(u64*)out =
        pack(sums[0] * share, sums[1] * share) | (u64)pack(sums[2] * share, sums[3] * share) << 32;
}
