// Chooses each row's experts by the rule of src/device/routing.rs, and lists them by index.
// Each row has one block. Scores compare as integers, so even NaN gives a valid choice.
#include "common.cuh"

constexpr int ROUTE_WARPS = 4;

struct Route {
    const float* logits;
    const float* choice_bias;
    // This is indexed by [row][choice].
    int* choices;
    float* weights;
    int logits_stride;
    int experts;
    int chosen;
    int use_sigmoid;
    int groups;
    int groups_kept;
    int group_best;
    int normalise;
    float scale;
};

// Counts the keys that rank before the one at `own`. Ties go to the lower index.
template <class Key> DEVICE int rank_among(int count, int own, Key key) {
    u32 own_key = key(own);
    int rank = 0;
    for (int i = 0; i < count; i++) rank += key(i) > own_key || (key(i) == own_key && i < own);
    return rank;
}

DEVICE void route_row(const Route& r) {
    begin_kernel();
    void* scratch = shared_memory();
    float* scores = reinterpret_cast<float*>(shared_memory() + 128);
    float* biased = scores + r.experts;
    float* sorted = biased + r.experts;
    u32* keys = reinterpret_cast<u32*>(sorted + r.experts);
    u32* group_keys = keys + r.experts;
    u32* taken = group_keys + r.experts;
    const float* logits = r.logits + u64(blockIdx.x) * r.logits_stride;
    auto each = [](int count, auto action) {
        for (int i = threadIdx.x; i < count; i += 32 * ROUTE_WARPS) action(i);
        sync_block();
    };

    float best = -infinity(), total = 0.0f;
    if (!r.use_sigmoid) {
        each(r.experts, [&](int e) { best = fmaxf(best, logits[e]); });
        best = reduce_block<ROUTE_WARPS>(best, Max(), scratch);
        each(r.experts, [&](int e) { total += fast_exp(logits[e] - best); });
        total = reduce_block<ROUTE_WARPS>(total, Sum(), scratch);
    }
    each(r.experts, [&](int e) {
        scores[e] = r.use_sigmoid ? sigmoid(logits[e]) : fast_divide(fast_exp(logits[e] - best), total);
        biased[e] = scores[e] + (r.choice_bias ? r.choice_bias[e] : 0.0f);
        keys[e] = order_of(biased[e]);
    });

    if (r.groups_kept < r.groups) {
        int size = r.experts / r.groups;
        each(r.experts, [&](int e) {
            int start = e / size * size;
            sorted[start + rank_among(size, e - start, [&](int i) { return keys[start + i]; })] = biased[e];
        });
        each(r.groups, [&](int group) {
            float sum = 0.0f;
            for (int i = 0; i < min(r.group_best, size); i++) sum += sorted[group * size + i];
            group_keys[group] = order_of(sum);
        });
        each(r.experts, [&](int e) {
            if (rank_among(r.groups, e / size, [&](int i) { return group_keys[i]; }) >= r.groups_kept) keys[e] = 0;
        });
    }
    each(r.experts, [&](int e) {
        taken[e] = rank_among(r.experts, e, [&](int i) { return keys[i]; }) < r.chosen;
    });

    each(r.experts, [&](int e) {
        if (!taken[e]) return;
        int at = blockIdx.x * r.chosen;
        float sum = 0.0f;
        for (int i = 0; i < r.experts; i++) {
            if (taken[i]) sum += scores[i], at += i < e;
        }
        r.choices[at] = e;
        r.weights[at] = fast_divide(scores[e], r.normalise ? sum + 1e-20f : 1.0f) * r.scale;
    });
}

KERNEL(route, Route, 32 * ROUTE_WARPS, 4, route_row)
