// One layer's KV cache, which is laid out [page][kv head][K, V][token][HEAD_DIM].
#pragma once
#include "common.cuh"

constexpr int PAGE_ELEMENTS = PAGE * HEAD_DIM;

DEVICE u64 keys_offset(u32 page, int kv_head, int kv_heads) {
    return ((u64)page * kv_heads + kv_head) * (2 * PAGE_ELEMENTS);
}
