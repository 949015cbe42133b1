// Sorts the rows' choices by expert, and cuts them into groups for the matmul, in one block.
// The order within an expert varies from run to run, and changes no row's result.
#pragma once
#include "matmul.cuh"

struct GroupExperts {
    // This is indexed by [row][choice].
    int* choices;
    int* members;
    // Groups that are not needed are made empty.
    Group* groups;
    int count;
    int experts;
    int group_rows;
    int most_groups;
};

DEVICE void group_choices(const GroupExperts& g) {
    u32* counts = reinterpret_cast<u32*>(shared_memory());
    u32* next = counts + g.experts;
    auto each = [](int count, auto action) {
        for (int i = threadIdx.x; i < count; i += blockDim.x) action(i);
        sync_block();
    };
    each(g.experts, [&](int e) { counts[e] = 0; });
    each(g.most_groups, [&](int i) { g.groups[i] = {}; });
    each(g.count, [&](int i) { atomic_add(&counts[load_fresh<int>(g.choices + i)], 1); });
    each(g.experts, [&](int e) {
        int count = counts[e], first = 0, group = 0;
        if (count == 0) return;
        for (int i = 0; i < e; i++) first += counts[i], group += divide_up(counts[i], g.group_rows);
        next[e] = first;
        for (int done = 0; done < count; done += g.group_rows) {
            g.groups[group++] = {e, first + done, min(g.group_rows, count - done)};
        }
    });
    each(g.count, [&](int i) { g.members[atomic_add(&next[load_fresh<int>(g.choices + i)], 1)] = i; });
}
