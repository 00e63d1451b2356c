// The sampling rule of sampling.rs, and log-probabilities. One block for each row of logits.
//
// Nothing is sorted: this is a radix select. A token's distance below the best, in nats, is kept
// in fixed point, and top_k and top_p each find their largest distance digit by digit from
// histograms. Sums are integers, so the order in which threads add cannot change a seeded result.
#include "adjust.cuh"

constexpr int THREADS = 1024;
constexpr int BINS = 2 * THREADS;
constexpr float UNITS_IN_NAT = 134217728.0f;  // 2^27
// The noise spans less than this many nats, so a token further down cannot win.
constexpr float MAX_NATS = 26.0f;

// Mirrors `Draw` in draws.rs.
struct Draw {
    int target;         // the token to score, or negative to sample
    int top;            // how many of the likeliest to list, or negative for no log-probabilities
    u32 result;         // where its token, log-probability and (token, log-probability) pairs go
    u32 index;          // where in `sampled` the next step looks for its token
    float temperature;  // 0 is greedy
    u32 top_k;
    float top_p;
    float min_p;
    u32 noise[2];
    Adjustment adjustment;
};

// A key that orders tokens by value, and then by lowest id. No token's rank is 0.
DEVICE u64 rank(float value, u32 token) {
    const u32 bits = __float_as_uint(value + 0.0f);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~token;
}

DEVICE u32 token_of(u64 rank) { return ~(u32)rank; }

DEVICE float value_of(u64 rank) {
    const u32 bits = rank >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

struct Logits {
    float* values;
    int count;

    // Calls `function` on this thread's share, four loads at a time. The row's padding is
    // skipped.
    template <typename Function>
    DEVICE void each(Function function) const {
#pragma unroll 1
        for (int first = threadIdx.x * 4; first < count; first += THREADS * 16) {
            Quad quads[4] = {};
#pragma unroll
            for (int i = 0; i < 4; ++i)
                if (first + i * THREADS * 4 < count)
                    quads[i] = *(const Quad*)(values + first + i * THREADS * 4);
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const int token = first + i / 4 * THREADS * 4 + i % 4;
                if (token < count) function(token, quads[i / 4].at[i % 4]);
            }
        }
    }

    DEVICE u64 own_best_below(u64 ceiling) const {
        u64 best = 0;
        each([&](u32 token, float logit) {
            const u64 ranked = rank(logit, token);
            if (ranked < ceiling && ranked > best) best = ranked;
        });
        return best;
    }
};

// Lists the likeliest tokens, and returns the logarithm of the sum of exponentials.
DEVICE float list_likeliest(const Logits& logits, int top, u32* pairs) {
    u64 own = logits.own_best_below(~0ull), best = reduce_block(own, Max());
    const float maximum = value_of(best);
    float sum = 0.0f;
    logits.each([&](u32, float logit) { sum += __expf(logit - maximum); });
    const float normaliser = maximum + logf(reduce_block(sum, Sum()));
    for (int i = 0; i < top; ++i) {
        if (own == best) {
            pairs[2 * i] = token_of(best);
            pairs[2 * i + 1] = __float_as_uint(value_of(best) - normaliser);
            if (i + 1 < top) own = logits.own_best_below(best);
        }
        if (i + 1 < top) best = reduce_block(own, Max());
    }
    return normaliser;
}

// The tokens that can still be chosen: those at most `limit` below the maximum.
struct Candidates {
    Logits logits;
    float maximum, inverse_temperature;
    u32 limit;

    template <typename Function>
    DEVICE void each(Function function) const {
        logits.each([&](u32 token, float logit) {
            const float nats = (maximum - logit) * inverse_temperature;
            if (nats < MAX_NATS && (u32)(nats * UNITS_IN_NAT) <= limit) function(token, nats);
        });
    }

    // Keeps the `count` best tokens or, if `count` is 0, the fewest that hold `share` of the
    // probability. Tokens tied with the last are kept too.
    DEVICE void keep(u32 count, float share) {
        __shared__ u32 low[BINS], high[BINS], found_digit;
        __shared__ u64 of_warp[32], found_rest;
        u64 wanted = count;
        u32 prefix = 0;
#pragma unroll 1
        for (int round = 0; round < 3; ++round) {
            const int shift = round < 2 ? 21 - 11 * round : 0, known = 32 - 11 * round;
            const int bin = 2 * threadIdx.x;
            low[bin] = low[bin + 1] = high[bin] = high[bin + 1] = 0;
            __syncthreads();
            each([&](u32, float nats) {
                const u32 rest = (u32)(nats * UNITS_IN_NAT) ^ prefix;
                if ((u64)rest >> known) return;
                const u32 amount = count ? 1 : (u32)(__expf(-nats) * 2147483648.0f + 0.5f);
                // Shared memory adds only 32 bits in one instruction, so the carry is made here.
                if (atomicAdd(&low[rest >> shift], amount) + amount < amount)
                    atomicAdd(&high[rest >> shift], 1u);
            });
            __syncthreads();

            const u64 first = (u64)high[bin] << 32 | low[bin],
                      second = (u64)high[bin + 1] << 32 | low[bin + 1];
            u64 through = first + second;
#pragma unroll
            for (int distance = 1; distance < 32; distance *= 2) {
                const u64 earlier = __shfl_up_sync(ALL_LANES, through, distance);
                if (lane() >= distance) through += earlier;
            }
            if (lane() == 31) of_warp[warp()] = through;
            __syncthreads();
            through += reduce_lanes<32>(lane() < warp() ? of_warp[lane()] : 0ull, Sum());
            if (round == 0) {
                const u64 total = reduce_lanes<32>(of_warp[lane()], Sum());
                if (count == 0) wanted = Max()((u64)ceil((double)total * share), 1ull);
                if (wanted > total) {
                    __syncthreads();
                    return;
                }
            }
            const u64 before = through - first - second;
            if (before < wanted && wanted <= through) {
                const bool in_second = before + first < wanted;
                found_digit = bin + in_second;
                found_rest = wanted - before - (in_second ? first : 0);
            }
            __syncthreads();
            prefix |= found_digit << shift;
            wanted = found_rest;
        }
        limit = prefix;
    }
};

// `Noise::uniform` in sampling.rs.
DEVICE float uniform(const Draw& draw, u32 token) {
    const u32 bits = mix32(mix32(token ^ draw.noise[0]) + draw.noise[1]);
    return fminf(((float)bits + 0.5f) * (1.0f / 4294967296.0f), 0.99999994f);
}

DEVICE u32 gumbel_max(const Logits& logits, const Draw& draw, u64 likeliest) {
    Candidates candidates = {logits, value_of(likeliest), 1.0f / draw.temperature, ~0u};
    if (draw.min_p > 0.0f)
        candidates.limit = (u32)(fminf(-logf(draw.min_p), MAX_NATS) * UNITS_IN_NAT);
#pragma unroll 1
    for (int by_share = 0; by_share < 2; ++by_share)
        if (by_share ? draw.top_p < 1.0f : draw.top_k > 0)
            candidates.keep(by_share ? 0 : draw.top_k, draw.top_p);

    auto finish = [](u32 token, float nats, float u) {
        return rank(-nats - logf(-log1pf(-u)), token);
    };
    u64 best = finish(token_of(likeliest), 0.0f, uniform(draw, token_of(likeliest)));
    const float threshold = value_of(best);
    candidates.each([&](u32 token, float nats) {
        // The exponential draw is at least u, which rules out nearly every token without a
        // logarithm.
        const float u = uniform(draw, token);
        if (u <= 1.01f * __expf(-nats - threshold)) best = Max()(best, finish(token, nats, u));
    });
    return token_of(reduce_block(best, Max()));
}

// `originals` and `counts` have a row as long as the logits' for each block.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample(u32* results, u32* sampled, float* rows, const Draw* draws, const u32* masks,
           const TokenBias* biases, const u32* pages, const u32* cached_tokens, float* originals,
           u32* counts, int vocabulary, int stride) {
    begin_kernel();
    const Draw& draw = draws[blockIdx.x];
    const u64 row = (u64)blockIdx.x * stride;
    const Logits logits = {rows + row, vocabulary};
    u32* const result = results + draw.result;
    const float normaliser = draw.top >= 0 ? list_likeliest(logits, draw.top, result + 2) : 0.0f;

    u32 token = draw.target;
    const float* raw = logits.values;
    if (draw.target < 0) {
        if (draw.top >= 0) {
            // The log-probability is of the logit before any adjustment.
            logits.each([&](u32 token, float logit) { originals[row + token] = logit; });
            raw = originals + row;
            __syncthreads();
        }
        adjust(logits.values, vocabulary, draw.adjustment, masks, biases, pages, cached_tokens,
               counts + row);
        const u64 likeliest = reduce_block(logits.own_best_below(~0ull), Max());
        token = draw.temperature > 0.0f ? gumbel_max(logits, draw, likeliest) : token_of(likeliest);
        if (threadIdx.x == 0) sampled[draw.index] = token;
    }
    if (threadIdx.x == 0) {
        result[0] = token;
        result[1] = __float_as_uint(raw[token] - normaliser);
    }
}
