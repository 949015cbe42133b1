// The matmul for few rows, bound by the speed at which weights can be read.
//
// Each warp streams one run of a tile, or of half a tile, through a ring of its own in shared
// memory, so the loop has no block barrier. The inputs go through the ring too, so it never waits
// for a load from global memory. The weights arrive while the kernel before still runs.
#pragma once
#include "matmul_epilogue.cuh"

constexpr int STREAM_WARPS = NORM_WARPS;
// Registers are limited so that this many full blocks fit on a multiprocessor. Two of them then take
// half of its registers, and leave the rest to the next kernel, which may start early.
constexpr int STREAM_BLOCKS = TURING ? 3 : 4;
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

// Waits for the oldest step in a ring of `stages`. The instruction takes a constant, so the host uses
// only the depths that are tested here: 8, 4 or 2, and in a generic loop also 3 or 1.
template <bool Specialised> DEVICE void wait_for_oldest_step(int stages) {
    wait_for_copies<STREAM_STAGES - 1>();
    if (stages >= STREAM_STAGES) return;
    wait_for_copies<3>();
    if (stages >= 4) return;
    if (Specialised) wait_for_copies<1>();
    else wait_until_pending<2>(stages - 1);
}

// Each block asks for its share of the start of the next matrix. Memory then stays busy during this
// kernel's epilogue and the next one's prologue.
DEVICE void prefetch_next_matrix(const Matmul& m) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int stride = 128 * blockDim.x * gridDim.x * gridDim.y * gridDim.z;
    NO_UNROLL for (int at = 128 * (block * blockDim.x + threadIdx.x); at < m.next_bytes; at += stride) {
        prefetch(m.next_weights + at);
    }
}

// Leaves the sums of the block's runs in shared memory. Warps beyond those that have a run only help
// with the norm and the epilogue, so the host may leave them out of the launch.
template <class Format> DEVICE void stream_runs(const Matmul& m, const Group& group) {
    constexpr int PARTS = TILE_OUTPUTS / Format::OUTPUTS;
    int lane = lane_index(), warp = uniform(warp_index());
    int block_parts = m.block_outputs / Format::OUTPUTS, busy_warps = block_parts * block_runs(m);
    int part = blockIdx.y * block_parts + warp % block_parts, tile = part / PARTS;
    int first_step = (first_run(m) + warp / block_parts) * run_steps(m);
    int steps = warp < busy_warps && tile < m.weights.tiles ? min(run_steps(m), m.weights.steps - first_step) : 0;
    int ring = warp * m.ring_bytes;
    // This moves on with each record that is fetched.
    const char* record = first_record<Format>(m.weights, group.block, tile) +
                         first_step * Format::bytes(m.weights) + part % PARTS * HalfTile::OFFSET;
    NO_UNROLL for (int step = 0; step < min(m.stages, steps); step++, record += Format::bytes(m.weights)) {
        Format::fetch(m.weights, shared_memory() + ring + step * m.stage_bytes, record);
    }
    prefetch_norm(m.norm);
    prefetch_for_epilogue(m, group);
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
    int unfetched_columns = normed ? 0 : columns;
    auto fetch_inputs = [&](char* to) {
        copy_cached_async_if(unfetched_columns > 0, to, input);
        copy_cached_async_if(unfetched_columns > 32, to + half_bytes, input + 32);
        commit_copies();
        input += STEP_INPUTS, unfetched_columns -= STEP_INPUTS;
    };
    NO_UNROLL for (int step = 0; step < m.stages; step++) {
        fetch_inputs(shared_memory() + own_inputs + ring + step * m.stage_bytes);
    }

    float sums[4] = {};
    specialise(Format(), m.specialisation, [&](auto format) {
        int slot = ring, last_slot = ring + (m.stages - 1) * m.stage_bytes, normed_inputs = 0;
        NO_UNROLL for (; steps > 0; steps--, columns -= STEP_INPUTS, normed_inputs += 2 * STEP_INPUTS) {
            wait_for_oldest_step<decltype(format)::SPECIALISED>(m.stages);
            if (!Format::LANE_PRIVATE) sync_warp();
            char *stage = shared_memory() + slot, *inputs = shared_memory() + own_inputs + (normed ? normed_inputs : slot);
            format.start_record(m.weights, stage, lane);
            UNROLL for (int half = 0; half < 2; half++) {
                u32 a[2][4];
                format.unpack(m.weights, stage, half, lane, a);
                multiply_half(sums, a, columns > 32 * half ? load<uint4>(inputs + half * half_bytes) : uint4{});
            }
            if (!Format::LANE_PRIVATE) sync_warp();
            format.fetch(m.weights, stage, record, steps > m.stages);
            record += format.bytes(m.weights);
            fetch_inputs(inputs);
            slot = slot == last_slot ? ring : slot + m.stage_bytes;
        }
    });
    prefetch_next_matrix(m);

    sync_block();
    float* corner = reinterpret_cast<float*>(shared_memory()) + warp * Format::OUTPUTS;
    if (lane < 2 * Format::OUTPUTS) stage_sums<STREAM_OUTPUTS>(corner, sums);
    sync_block();
}
