// What masks, biases, penalties and bans do to a row of logits before the draw, in place.
#pragma once
#include "common.cuh"

// `BANNED` in sampling.rs.
constexpr float BANNED = -1e20f;

// Mirrors `Adjustment` in draws.rs.
struct Adjustment {
    int mask;  // the mask's first word in `masks`, or negative for none
    int first_bias;
    int biases;
    int bans;  // how many; they follow the biases in the same list
    float repetition;
    float frequency;
    float presence;
    int table;  // where the sequence's pages start in the step's page list
    int first_penalized;
    int prompt;  // the prompt's length
    int length;
};

// Mirrors `TokenBias` in draws.rs.
struct TokenBias {
    u32 token;
    float amount;
};

// Applies the penalties to the tokens that `embed` left in the sequence's pages. `counts` has a
// word for each token of the vocabulary, and is all zeros between launches.
DEVICE void penalize(float* logits, const Adjustment& wanted, const u32* pages,
                     const u32* cached_tokens, u32* counts) {
    const int first = wanted.first_penalized + threadIdx.x, length = wanted.length;
    auto token_at = [&](int at) { return cached_tokens[(u64)pages[at / PAGE] * PAGE + at % PAGE]; };
    for (int at = first; at < length; at += blockDim.x) {
        // The low bit stands for the prompt, and the others count the output.
        if (at < wanted.prompt)
            atomicOr(counts + token_at(at), 1u);
        else
            atomicAdd(counts + token_at(at), 2u);
    }
    __syncthreads();
    for (int at = first; at < length; at += blockDim.x) {
        // Of the threads that hold the same token, one gets its count.
        const u32 token = token_at(at), count = atomicExch(counts + token, 0u);
        if (count == 0) continue;
        const float logit = logits[token];
        logits[token] = (logit > 0.0f ? logit / wanted.repetition : logit * wanted.repetition) -
                        (count > 1 ? (count / 2) * wanted.frequency + wanted.presence : 0.0f);
    }
}

// The whole block must call this, and may read the logits when it returns.
DEVICE void adjust(float* logits, int vocabulary, const Adjustment& wanted, const u32* masks,
                   const TokenBias* biases, const u32* pages, const u32* cached_tokens,
                   u32* counts) {
    if (wanted.mask >= 0) {
        const u32* const mask = masks + wanted.mask;
        for (int t = threadIdx.x; t < vocabulary; t += blockDim.x)
            if (!(mask[t / 32] >> t % 32 & 1)) logits[t] = minus_infinity();
    }
    __syncthreads();
    biases += wanted.first_bias;
    for (int i = threadIdx.x; i < wanted.biases; i += blockDim.x)
        atomicAdd(logits + biases[i].token, biases[i].amount);
    penalize(logits, wanted, pages + wanted.table, cached_tokens, counts);
    __syncthreads();
    for (int i = threadIdx.x; i < wanted.bans; i += blockDim.x) {
        float& logit = logits[biases[wanted.biases + i].token];
        logit = fminf(logit, BANNED);
    }
    __syncthreads();
}
