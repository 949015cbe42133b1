// Chooses a row's experts by the rule of routing.rs in crates/device, in one warp, and lists them by
// index. Scores compare as integers, so even NaN gives a valid choice.
#pragma once
#include "common.cuh"

struct Routing {
    const float* choice_bias;
    int experts;
    int chosen;
    int use_sigmoid;
    int groups;
    int groups_kept;
    int group_best;
    int normalise;
    float scale;
};

// A warp's lists in shared memory.
struct ExpertLists {
    float* scores;
    u32* orders;
    u32* group_orders;
    int* taken;

    DEVICE ExpertLists(const Routing& r)
        : scores(reinterpret_cast<float*>(shared_memory()) + warp_index() * (2 * r.experts + r.groups + r.chosen)),
          orders(reinterpret_cast<u32*>(scores + r.experts)), group_orders(orders + r.experts),
          taken(reinterpret_cast<int*>(group_orders + r.groups)) {}
};

template <class Action> DEVICE void each_in_warp(int count, Action action) {
    for (int i = lane_index(); i < count; i += 32) action(i);
    sync_warp();
}

DEVICE float biased_score(const Routing& r, const ExpertLists& lists, int expert) {
    return lists.scores[expert] + (r.choice_bias ? r.choice_bias[expert] : 0.0f);
}

// Returns the best key below `limit` among every `stride`th entry from `first` up to `end`.
DEVICE u64 best_below(u64 limit, const u32* orders, int first, int end, int stride) {
    u64 best = 0;
    for (int i = first; i < end; i += stride) {
        u64 key = rank_key(i, orders[i]);
        if (key < limit) best = max(best, key);
    }
    return best;
}

DEVICE void score_experts(const Routing& r, const ExpertLists& lists, const float* logits) {
    float* scores = lists.scores;
    float best = -infinity(), total = 0.0f;
    each_in_warp(r.experts, [&](int e) { best = fmaxf(best, scores[e] = load_fresh<float>(logits + e)); });
    if (!r.use_sigmoid) {
        best = reduce_warp(best, Max());
        UNROLL for (int chain = 0; chain < 4; chain++) {
            float sum = 0.0f;
            for (int e = 32 * chain + lane_index(); e < r.experts; e += 128) sum += fast_exp(scores[e] - best);
            total += reduce_warp(sum, Sum());
        }
    }
    each_in_warp(r.experts, [&](int e) {
        scores[e] = r.use_sigmoid ? sigmoid(scores[e]) : fast_divide(fast_exp(scores[e] - best), total);
        lists.orders[e] = order_of(biased_score(r, lists, e));
    });
}

DEVICE void keep_best_groups(const Routing& r, const ExpertLists& lists) {
    int size = r.experts / r.groups;
    each_in_warp(r.groups, [&](int group) {
        float sum = 0.0f;
        u64 key = ~u64(0);
        for (int i = 0; i < min(r.group_best, size); i++) {
            key = best_below(key, lists.orders, group * size, (group + 1) * size, 1);
            sum += biased_score(r, lists, key_index(key));
        }
        lists.group_orders[group] = order_of(sum);
    });
    u64 last_kept = ~u64(0);
    for (int i = 0; i < r.groups_kept; i++) last_kept = best_below(last_kept, lists.group_orders, 0, r.groups, 1);
    each_in_warp(r.experts, [&](int e) {
        if (rank_key(e / size, lists.group_orders[e / size]) < last_kept) lists.orders[e] = 0;
    });
}

DEVICE void choose_experts(const Routing& r, const float* logits, int* choices, float* weights) {
    ExpertLists lists(r);
    score_experts(r, lists, logits);
    if (r.groups_kept < r.groups) keep_best_groups(r, lists);
    u64 key = ~u64(0);
    NO_UNROLL for (int i = 0; i < r.chosen; i++) {
        key = reduce_warp(best_below(key, lists.orders, lane_index(), r.experts, 32), Max());
        if (lane_index() == 0) lists.taken[i] = key_index(key);
    }
    sync_warp();
    // The orders are no longer needed, so their memory is reused for the chosen experts, sorted by index.
    u32* sorted = lists.orders;
    each_in_warp(r.chosen, [&](int i) {
        int place = 0;
        for (int other = 0; other < r.chosen; other++) place += lists.taken[other] < lists.taken[i];
        sorted[place] = lists.taken[i];
    });
    each_in_warp(r.chosen, [&](int i) {
        float sum = 0.0f;
        for (int other = 0; other < r.chosen; other++) sum += lists.scores[sorted[other]];
        store(choices + i, sorted[i]);
        store(weights + i, fast_divide(lists.scores[sorted[i]], r.normalise ? sum + 1e-20f : 1.0f) * r.scale);
    });
}
