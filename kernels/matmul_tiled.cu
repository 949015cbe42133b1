// The matmul for more than a few rows.
//
// A block takes a rectangle of outputs and rows, with both operands staged in shared memory. It
// takes either one run, or all of them, which it adds up in a second set of registers.
#include "matmul_epilogue.cuh"

template <int Rows, int Outputs, int RowWarps, int ColumnWarps, int Stages, bool Splits> struct Tiling {
    // A block takes at most this many rows, outputs and stages.
    static constexpr int ROWS = Rows;
    static constexpr int OUTPUTS = Outputs;
    static constexpr int STAGES = Stages;
    static constexpr int ROW_WARPS = RowWarps;
    static constexpr int COLUMN_WARPS = ColumnWarps;
    static constexpr int WARPS = RowWarps * ColumnWarps;
    static constexpr bool SPLITS = Splits;
    // Tiles are dealt to the warps in turn. A block with fewer outputs lacks only some warps' last.
    static constexpr int WARP_TILES = Outputs / TILE_OUTPUTS / ColumnWarps;
    static constexpr int WARP_ROW_TILES = Rows / 8 / RowWarps;
};

using Short = Tiling<32, 64, 1, 4, 8, true>;
using Small = Tiling<64, 64, 2, 2, 5, true>;
using Large = Tiling<128, 128, 4, 2, 3, true>;
// With one run there is no second set of sums, so a warp can take twice as many.
using Unsplit = Tiling<128, 128, 2, 2, 3, false>;

// A quarter of a warp reads half of each of two rows. Swapping the halves of odd rows spreads
// that over all banks.
DEVICE int swizzled(int row, int chunk) { return 128 * row + 16 * (chunk ^ row % 2 * 4); }

// Fetches a block's operands into stages, each of which holds the inputs and then the weights.
template <class Format, class T> struct TileFetcher {
    static constexpr int INPUT_BYTES = 128 * T::ROWS;
    static constexpr int ROWS_AT_ONCE = 4 * T::WARPS;
    const Matmul& m;
    const Group& group;
    int end_step;
    u32 offsets[T::ROWS / ROWS_AT_ONCE] = {};

    // Past an edge, the last row or tile is fetched again and its sums are dropped.
    DEVICE void find_rows() {
        UNROLL for (int i = 0; i < T::ROWS / ROWS_AT_ONCE; i++) {
            offsets[i] = input_offset(m, group, min(i * ROWS_AT_ONCE + int(threadIdx.x) / 8, group.count - 1));
        }
    }

    DEVICE void fetch_weights(int step, char* stage) const {
        int block_tiles = m.block_outputs / TILE_OUTPUTS, first_tile = blockIdx.y * block_tiles;
        const char* records = first_record<Format>(m.weights, group.block, first_tile);
        UNROLL for (int start = 0; start < T::OUTPUTS / TILE_OUTPUTS; start += T::WARPS) {
            int i = start + warp_index(), tile = min(i, m.weights.tiles - 1 - first_tile);
            if (step >= end_step || i >= block_tiles) continue;
            Format::fetch(m.weights, stage + INPUT_BYTES + i * Format::bytes(m.weights),
                          records + u32(tile * m.weights.steps + step) * Format::bytes(m.weights));
        }
    }

    DEVICE void fetch_inputs(int step, char* stage) const {
        if (step < end_step) {
            int column = step * STEP_INPUTS + lane_index() % 8 * 8;
            bool present = column < m.inputs;
            const Half* input = static_cast<const Half*>(m.input) + (present ? column : 0);
            char* to = stage + swizzled(threadIdx.x / 8, lane_index() % 8);
            UNROLL for (int i = 0; i < T::ROWS / ROWS_AT_ONCE; i++) {
                if (needs_row(ROWS_AT_ONCE * i)) {
                    copy_async_or_zero(to + 128 * ROWS_AT_ONCE * i, input + offsets[i], present);
                }
            }
        }
        commit_copies();
    }

    // Where every warp takes all rows, they skip the absent ones by sixteens.
    DEVICE bool needs_row(int row) const { return T::ROW_WARPS > 1 || row < 16 || row / 16 * 16 < group.count; }
};

template <class Format, class T> DEVICE void multiply_tiles(const Matmul& m) {
    let_next_start();
    if (m.groups) wait_for_inputs();
    Group group = find_group(m, T::ROWS);
    if (group.count == 0) return;
    int run = run_steps(m), first_step = first_run(m) * run;
    int end_step = min(first_step + block_runs(m) * run, m.weights.steps);
    TileFetcher<Format, T> fetcher = {m, group, end_step};
    auto stage_at = [&](int slot) { return shared_memory() + slot * m.stage_bytes; };
    NO_UNROLL for (int slot = 0; slot < m.stages - 1; slot++) fetcher.fetch_weights(first_step + slot, stage_at(slot));
    prefetch_for_epilogue(m, group);
    wait_for_inputs();
    fetcher.find_rows();
    NO_UNROLL for (int slot = 0; slot < m.stages - 1; slot++) fetcher.fetch_inputs(first_step + slot, stage_at(slot));

    int lane = lane_index(), first_tile = warp_index() / T::ROW_WARPS;
    int first_row = warp_index() % T::ROW_WARPS * T::WARP_ROW_TILES * 8;
    bool has_last_tile = (first_tile + (T::WARP_TILES - 1) * T::COLUMN_WARPS) * TILE_OUTPUTS < m.block_outputs;
    float sums[T::WARP_TILES][T::WARP_ROW_TILES][4] = {};
    float totals[T::WARP_TILES][T::WARP_ROW_TILES][4] = {};
    int run_end = first_step + run, slot = 0;
    NO_UNROLL for (int step = first_step; step < end_step; step++) {
        wait_until_pending<T::STAGES - 2>(m.stages - 2);
        sync_block();
        char* free_stage = stage_at((slot ? slot : m.stages) - 1);
        fetcher.fetch_weights(step + m.stages - 1, free_stage);
        fetcher.fetch_inputs(step + m.stages - 1, free_stage);
        const char* stage = stage_at(slot);
        slot = slot + 1 == m.stages ? 0 : slot + 1;
        if (first_row >= group.count) continue;
        UNROLL for (int half = 0; half < 2; half++) {
            const char* inputs = stage + swizzled(first_row + lane / 4, 4 * half + lane % 4);
            uint4 x[T::WARP_ROW_TILES] = {};
            UNROLL for (int r = 0; r < T::WARP_ROW_TILES; r++) {
                if (fetcher.needs_row(8 * r)) x[r] = load<uint4>(inputs + 1024 * r);
            }
            UNROLL for (int t = 0; t < T::WARP_TILES; t++) {
                if (t == T::WARP_TILES - 1 && !has_last_tile) break;
                u32 a[2][4];
                int tile = first_tile + t * T::COLUMN_WARPS;
                Format::unpack(m.weights, stage + fetcher.INPUT_BYTES + tile * Format::bytes(m.weights), half, lane, a);
                UNROLL for (int r = 0; r < T::WARP_ROW_TILES; r++) {
                    if (fetcher.needs_row(8 * r)) multiply_half(sums[t][r], a, x[r]);
                }
            }
        }
        if (T::SPLITS && step + 1 == min(run_end, end_step)) {
            run_end += run;
            UNROLL for (int t = 0; t < T::WARP_TILES; t++) {
                UNROLL for (int r = 0; r < T::WARP_ROW_TILES; r++) {
                    UNROLL for (int i = 0; i < 4; i++) {
                        totals[t][r][i] += sums[t][r][i];
                        sums[t][r][i] = 0.0f;
                    }
                }
            }
        }
    }

    sync_block();
    float* staged = reinterpret_cast<float*>(shared_memory()) + first_row * STAGING_PITCH<T::OUTPUTS>;
    UNROLL for (int t = 0; t < T::WARP_TILES; t++) {
        UNROLL for (int r = 0; r < T::WARP_ROW_TILES; r++) {
            int tile = first_tile + t * T::COLUMN_WARPS;
            float* corner = staged + 8 * r * STAGING_PITCH<T::OUTPUTS> + tile * TILE_OUTPUTS;
            stage_sums<T::OUTPUTS>(corner, T::SPLITS ? totals[t][r] : sums[t][r]);
        }
    }
    sync_block();
    run_epilogue<T::OUTPUTS, T::ROWS>(m, group, 1);
}

KERNEL(short_plain, Matmul, 32 * Short::WARPS, 4, multiply_tiles<Plain, Short>)
KERNEL(short_bytes, Matmul, 32 * Short::WARPS, 4, multiply_tiles<Bytes, Short>)
KERNEL(short_planes, Matmul, 32 * Short::WARPS, 4, multiply_tiles<Planes, Short>)
KERNEL(small_plain, Matmul, 32 * Small::WARPS, 2, multiply_tiles<Plain, Small>)
KERNEL(small_bytes, Matmul, 32 * Small::WARPS, 2, multiply_tiles<Bytes, Small>)
KERNEL(small_planes, Matmul, 32 * Small::WARPS, 2, multiply_tiles<Planes, Small>)
// Turing's shared memory cannot hold the sums of these.
#if !TURING
KERNEL(large_plain, Matmul, 32 * Large::WARPS, 1, multiply_tiles<Plain, Large>)
KERNEL(large_bytes, Matmul, 32 * Large::WARPS, 1, multiply_tiles<Bytes, Large>)
KERNEL(large_planes, Matmul, 32 * Large::WARPS, 1, multiply_tiles<Planes, Large>)
KERNEL(unsplit_plain, Matmul, 32 * Unsplit::WARPS, 2, multiply_tiles<Plain, Unsplit>)
KERNEL(unsplit_bytes, Matmul, 32 * Unsplit::WARPS, 2, multiply_tiles<Bytes, Unsplit>)
KERNEL(unsplit_planes, Matmul, 32 * Unsplit::WARPS, 2, multiply_tiles<Planes, Unsplit>)
#endif
