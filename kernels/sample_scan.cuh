// Adjusts a slice of a sample's logits, and finds its best tokens.
#pragma once
#include "sample.cuh"

// The list is sorted by token.
DEVICE bool names_token(const Adjustment* list, int count, int token) {
    int low = 0, high = count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (list[middle].token < token) low = middle + 1;
        else high = middle;
    }
    return low < count && list[low].token == token;
}

DEVICE void adjust_slice(const Sample& s, const Request& r) {
    const float* raw = own_row(s, s.logits).values;
    float* out = s.adjusted + u64(blockIdx.x) * s.stride;
    int first = slice_start(s, blockIdx.y), end = min(slice_start(s, blockIdx.y + 1), s.vocabulary);
    auto is_own = [&](int token) { return token >= first && token < end; };
    float banned = -infinity();
    for (int i = first + 4 * threadIdx.x; i < end; i += 4 * SELECT_THREADS) {
        int word = i / 32;
        unsigned bits = r.allowed_count ? 0u : ~0u;
        if (word < r.allowed_count) bits = unsigned(s.step_buffer[r.allowed + word]) >> (i % 32);
        float4 x = load<float4>(raw + i);
        store(out + i, float4{bits & 1 ? x.x : banned, bits & 2 ? x.y : banned, bits & 4 ? x.z : banned,
                              bits & 8 ? x.w : banned});
    }
    sync_block();
    auto adjusted = [&](float x, Adjustment a) {
        if (a.repeated) x = x < 0.0f ? x * r.repetition_penalty : x / r.repetition_penalty;
        return x + a.add;
    };
    int input = r.if_input_count ? s.step_buffer[r.input] : -1;
    // Each token is adjusted by one entry only, so the two loops need no barrier between them.
    const Adjustment* overrides = reinterpret_cast<const Adjustment*>(s.step_buffer + r.overrides);
    for (int i = threadIdx.x; i < r.adjustment_count; i += SELECT_THREADS) {
        Adjustment a = reinterpret_cast<const Adjustment*>(s.step_buffer + r.adjustments)[i];
        if (!is_own(a.token) || a.token == input || names_token(overrides, r.override_count, a.token)) continue;
        out[a.token] = adjusted(out[a.token], a);
    }
    for (int i = threadIdx.x; i < r.override_count; i += SELECT_THREADS) {
        Adjustment a = overrides[i];
        if (is_own(a.token) && a.token != input) out[a.token] = adjusted(out[a.token], a);
    }
    if (is_own(input)) {
        const Adjustment* choices = reinterpret_cast<const Adjustment*>(s.step_buffer + r.if_input);
        float x = out[input];
        sync_block();
        if (threadIdx.x == 0) out[input] = adjusted(x, choices[r.if_input_count - 1]);
        sync_block();
        for (int i = threadIdx.x; i < r.if_input_count; i += SELECT_THREADS) {
            if (choices[i].token == input) out[input] = adjusted(x, choices[i]);
        }
    }
    sync_block();
}

struct Scanned {
    u64 best;
    // Of the tokens that this thread visits.
    float own_best;
    bool finite;
};

DEVICE Scanned scan(const Sample& s, const float* rows) {
    Selector& selector = sample_memory().selector;
    Logits slice = slice_of(s, own_row(s, rows), blockIdx.y);
    float own_best = -infinity();
    int own_token = -1, first = slice_start(s, blockIdx.y);
    u32 finite = 0;
    slice.each([&](int id, float x) {
        finite += fabsf(x) < infinity();
        if (x > own_best) own_best = x, own_token = first + id;
    });
    u64 best = selector.reduce(rank_key(own_token, order_of(own_best)), Max());
    return {best, own_best, selector.reduce(finite, Sum()) == u32(slice.count)};
}

DEVICE void scan_slice(const Sample& s, const Request& r) {
    Scanned raw = scan(s, s.logits), adjusted = raw;
    if (is_adjusted(r)) {
        adjust_slice(s, r);
        adjusted = scan(s, s.adjusted);
    }
    Findings& findings = s.findings[blockIdx.x];
    if (threadIdx.x == 0) findings.scans[blockIdx.y] = {raw.best, adjusted.best, raw.finite};
    float peak = adjusted.own_best;
    for (u32 mask = 1; mask < gridDim.y; mask *= 2) peak = fmaxf(peak, shuffle_xor(peak, mask));
    if (threadIdx.x % gridDim.y == 0) findings.peaks[(blockIdx.y * SELECT_THREADS + threadIdx.x) / gridDim.y] = peak;
}
