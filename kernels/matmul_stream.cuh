// The matmul for few rows, bound by the speed at which weights can be read.
//
// Each warp streams one run of a tile, or of half a tile, through a ring of its own in shared
// memory, so the loop has no block barrier. The inputs go through the ring too, so it never waits
// for a load from global memory. The weights arrive while the kernel before still runs.
#pragma once
#include "matmul_finish.cuh"

constexpr int STREAM_WARPS = NORM_WARPS;
constexpr int STREAM_ROWS = 8;
constexpr int STREAM_STAGES = 8;
constexpr int STREAM_OUTPUTS = STREAM_WARPS * TILE_OUTPUTS;
// Puts neighbouring normed rows in different banks.
constexpr int NORMED_ROW_PADDING = 32;

// Norms the group's rows into shared memory.
DEVICE const Half* normalise_group(const Matmul& m, const Group& group, char* memory, int pitch) {
    Half* normed = reinterpret_cast<Half*>(memory + 128);
    NO_UNROLL for (int i = 0; i < group.count; i++) {
        const float* row = static_cast<const float*>(m.input) + input_offset(m, group, i);
        normalise_row(m.norm, row, normed + i * pitch, memory);
    }
    sync_block();
    return normed;
}

// Leaves the sums of the block's runs staged.
template <class Format> DEVICE void stream_runs(const Matmul& m, const Group& group) {
    constexpr int PARTS = TILE_OUTPUTS / Format::OUTPUTS;
    int lane = lane_index(), warp = warp_index();
    int block_parts = m.block_outputs / Format::OUTPUTS, busy_warps = block_parts * block_runs(m);
    int part = blockIdx.y * block_parts + warp % block_parts, tile = part / PARTS;
    int first_step = (first_run(m) + warp / block_parts) * run_steps(m);
    int steps = warp < busy_warps && tile < m.weights.tiles ? min(run_steps(m), m.weights.steps - first_step) : 0;
    const char* records = first_record<Format>(m.weights, group.block, tile) +
                          first_step * Format::bytes(m.weights) + part % PARTS * HalfTile::OFFSET;
    int ring = warp * m.ring_bytes;
    auto fetch_weights = [&](int step, int stage) {
        if (step < steps) Format::fetch(m.weights, shared_memory() + stage, records + step * Format::bytes(m.weights));
    };
    NO_UNROLL for (int step = 0; step < m.stages; step++) fetch_weights(step, ring + step * m.stage_bytes);
    prefetch_norm(m.norm);
    prefetch_finish(m, group);
    wait_for_inputs();

    // A lane multiplies eight inputs of one row in each half of a step, and fetches them itself.
    bool normed = m.norm.weight;
    int row = min(lane / 4, group.count - 1), first_column = first_step * STEP_INPUTS + lane % 4 * 8;
    int columns = lane / 4 < group.count ? min(m.inputs - first_column, steps * STEP_INPUTS) : 0;
    int fetched_bytes = Format::bytes(m.weights) / PARTS;
    int own_inputs = fetched_bytes + 16 * lane, half_bytes = (m.stage_bytes - fetched_bytes) / 2;
    if (normed) {
        int pitch = m.weights.steps * STEP_INPUTS + NORMED_ROW_PADDING;
        const Half* rows = normalise_group(m, group, shared_memory() + busy_warps * m.ring_bytes, pitch);
        own_inputs = reinterpret_cast<const char*>(rows + row * pitch + first_column) - shared_memory();
        half_bytes = STEP_INPUTS;
    }
    const Half* input = static_cast<const Half*>(m.input) + input_offset(m, group, row) + first_column;
    auto fetch_inputs = [&](int step, int stage) {
        UNROLL for (int half = 0; half < 2; half++) {
            int column = step * STEP_INPUTS + 32 * half;
            char* to = shared_memory() + stage + own_inputs + half * half_bytes;
            if (!normed && column < columns) copy_cached_async(to, input + column);
        }
        commit_copies();
    };
    NO_UNROLL for (int step = 0; step < m.stages; step++) fetch_inputs(step, ring + step * m.stage_bytes);

    float sums[4] = {};
    int stage = ring, last_stage = ring + (m.stages - 1) * m.stage_bytes;
    NO_UNROLL for (int step = 0; step < steps; step++) {
        wait_until_pending<STREAM_STAGES - 1>(m.stages - 1);
        if (!Format::LANE_PRIVATE) sync_warp();
        const char* inputs = shared_memory() + own_inputs + (normed ? 2 * STEP_INPUTS * step : stage);
        UNROLL for (int half = 0; half < 2; half++) {
            u32 a[2][4];
            Format::unpack(m.weights, shared_memory() + stage, half, lane, a);
            bool present = step * STEP_INPUTS + 32 * half < columns;
            multiply_half(sums, a, present ? load<uint4>(inputs + half * half_bytes) : uint4{});
        }
        if (!Format::LANE_PRIVATE) sync_warp();
        fetch_weights(step + m.stages, stage);
        fetch_inputs(step + m.stages, stage);
        stage = stage == last_stage ? ring : stage + m.stage_bytes;
    }

    sync_block();
    float* corner = reinterpret_cast<float*>(shared_memory()) + warp * Format::OUTPUTS;
    if (lane < 2 * Format::OUTPUTS) stage_sums<STREAM_OUTPUTS>(corner, sums);
    sync_block();
}
