// A mixture's router, in one launch. Its blocks stream the router's matrix for eight rows each.
// The last block of those rows chooses their experts, and the last of all groups the choices.
#include "choose_experts.cuh"
#include "group_experts.cuh"
#include "matmul_stream.cuh"

struct Route {
    Matmul logits;
    Routing routing;
    GroupExperts grouping;
    // This is indexed by [row][choice].
    float* weights;
    // The first counts groups of rows, and each of the others counts one group's blocks.
    u32* counters;
};

DEVICE void route_rows(const Route& r) {
    static_assert(STREAM_ROWS <= STREAM_WARPS, "each row has a warp");
    const Matmul& m = r.logits;
    let_next_start();
    Group group = find_group(m, STREAM_ROWS);
    stream_runs<Plain>(m, group);
    epilogue_f32<1>(m, StagedSums<STREAM_OUTPUTS, 4>{group, m.block_outputs, m.splits});
    if (!arrives_last(r.counters + 1 + blockIdx.x, 1, gridDim.y)) return;
    if (warp_index() < group.count) {
        int row = group.first + warp_index(), first = row * r.routing.chosen;
        const float* logits = static_cast<const float*>(m.output) + u64(row) * m.output_stride;
        choose_experts(r.routing, logits, r.grouping.choices + first, r.weights + first);
    }
    if (arrives_last(r.counters, 1, gridDim.x)) group_choices(r.grouping);
}

KERNEL(route, Route, 32 * STREAM_WARPS, 3, route_rows)
