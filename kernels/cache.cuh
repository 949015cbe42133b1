// The layout of the paged KV cache and of the queries, and the rotary embedding (RoPE).
//
// A layer's cache is [page][KV head][slot][key | value] and the queries are [row][head][query].
// Each part is padded to a multiple of 16 with zeros that nothing overwrites.
#pragma once
#include "common.cuh"

constexpr int PAGE_TOKENS = 32;

struct Heads {
    Half* cache;
    Half* queries;
    int heads;
    int kv_heads;
    int key_size;
    int value_size;
    int key_pitch;
    int slot_pitch;
    // A slot's value starts at `key_pitch`, or at 0 where a value is the start of its key.
    int value_start;
};

struct Rope {
    const float* frequencies;
    int offset;
    int pairs;
    int adjacent;
    float scale;
};

struct RowPlace {
    int position;
    // A slot is the page's number times PAGE_TOKENS, plus the token's place in the page.
    int slot;
    float query_scale;
};

struct Placement {
    Heads heads;
    Rope rope;
    const RowPlace* rows;
    // These flags are zero when a step starts: one for the whole step, and then one for each row.
    int* overflows;
};

DEVICE Half* query_address(const Heads& h, int row, int head) {
    return h.queries + (u64(row) * h.heads + head) * h.key_pitch;
}

DEVICE Half* page_address(const Heads& h, int page, int kv_head) {
    return h.cache + (u64(page) * h.kv_heads + kv_head) * PAGE_TOKENS * h.slot_pitch;
}

// `head` counts through the queries, the keys and then the values.
DEVICE Half* head_address(const Heads& h, int row, int slot, int head) {
    if (head < h.heads) return query_address(h, row, head);
    bool is_value = head >= h.heads + h.kv_heads;
    int kv_head = head - h.heads - (is_value ? h.kv_heads : 0);
    return page_address(h, slot / PAGE_TOKENS, kv_head) + slot % PAGE_TOKENS * h.slot_pitch +
           (is_value ? h.value_start : 0);
}

// Masked positions are multiplied by zero, and 0 * NaN is NaN, so cached values must always be finite.
// What does not fit the 16-bit type becomes zero, and its row is flagged for poison_overflowed_keys().
template <int Count> DEVICE void keep_finite(const Placement& p, int row, float (&v)[Count]) {
    constexpr float LARGEST = WINGBEAT_F16 ? 65504.0f : 3.38e38f;
    bool fits = true;
    UNROLL for (int i = 0; i < Count; i++) fits &= fabsf(v[i]) <= LARGEST;
    if (fits) return;
    p.overflows[0] = p.overflows[1 + row] = 1;
    UNROLL for (int i = 0; i < Count; i++) v[i] = 0.0f;
}

// Puts NaN in the keys of the flagged rows. So exactly the rows that attend to one of them fail, in
// this step or a later one. Every block that reads a head's keys writes the same.
DEVICE void poison_overflowed_keys(const Placement& p, int rows, int kv_head) {
    constexpr Half NOT_A_NUMBER = 0x7fff;
    if (!load_fresh<int>(p.overflows)) return;
    NO_UNROLL for (int row = threadIdx.x; row < rows; row += blockDim.x) {
        Half* key = head_address(p.heads, row, p.rows[row].slot, p.heads.heads + kv_head);
        // A key's last dimension is no part of a value, even in latent attention.
        if (load_fresh<int>(p.overflows + 1 + row)) key[p.heads.key_size - 1] = NOT_A_NUMBER;
    }
    fence();
    sync_block();
}

DEVICE void rotate(const Rope& rope, int position, int pair, float& x, float& y) {
    float angle = float(position) * rope.frequencies[pair];
    // 2 pi in two parts keeps the remainder exact to 1e-6 for a million positions.
    float turns = rintf(angle * 0.15915494f);
    angle = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
    float cosine = fast_cos(angle) * rope.scale, sine = fast_sin(angle) * rope.scale;
    float rotated = x * cosine - y * sine;
    y = y * cosine + x * sine;
    x = rotated;
}
