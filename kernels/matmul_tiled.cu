// The matmul for many rows, bound by the tensor cores.
//
// A block takes a square of outputs and rows through every step, with both operands staged in
// shared memory. It adds up the splits itself, in a second set of registers.
#include "matmul_finish.cuh"

template <int Size, int RowWarps, int Stages, bool Splits> struct Tiling {
    // A block takes this many rows and this many outputs.
    static constexpr int SIZE = Size;
    static constexpr int ROW_WARPS = RowWarps;
    static constexpr int WARPS = 2 * RowWarps;
    static constexpr int STAGES = Stages;
    static constexpr bool SPLITS = Splits;
    static constexpr int WARP_TILES = Size / TILE_OUTPUTS / 2;
    static constexpr int WARP_ROW_TILES = Size / 8 / RowWarps;
};

using Small = Tiling<64, 2, 5, true>;
using Large = Tiling<128, 4, 3, true>;
// With one split there is no second set of sums, so a warp can take twice as many.
using Unsplit = Tiling<128, 2, 3, false>;

// A quarter of a warp reads half of each of two rows. Swapping the halves of odd rows spreads
// that over all banks.
DEVICE int swizzled(int row, int chunk) { return 128 * row + 16 * (chunk ^ row % 2 * 4); }

template <class Format, class T> DEVICE void multiply_tiles(const Matmul& m) {
    constexpr int BLOCK_TILES = T::SIZE / TILE_OUTPUTS;
    constexpr int WEIGHT_BYTES = (BLOCK_TILES * Format::BYTES + 127) / 128 * 128;
    constexpr int STAGE_BYTES = WEIGHT_BYTES + 128 * T::SIZE;
    constexpr int ROWS_AT_ONCE = 4 * T::WARPS;
    begin_kernel();
    Group group = find_group(m, T::SIZE);
    if (group.count == 0) return;
    int lane = lane_index(), warp = warp_index(), steps = m.weights.steps;

    // Past an edge, the last row or tile is fetched again and its sums are dropped.
    u32 offsets[T::SIZE / ROWS_AT_ONCE];
    UNROLL for (int i = 0; i < T::SIZE / ROWS_AT_ONCE; i++) {
        offsets[i] = input_offset(m, group, min(i * ROWS_AT_ONCE + int(threadIdx.x) / 8, group.count - 1));
    }
    auto fetch = [&](int step, int slot) {
        if (step < steps) {
            char* stage = shared_memory() + slot * STAGE_BYTES;
            UNROLL for (int i = 0; i < BLOCK_TILES; i += T::WARPS) {
                int tile = min(int(blockIdx.y) * BLOCK_TILES + i + warp, m.weights.tiles - 1);
                Format::fetch(stage + (i + warp) * Format::BYTES,
                              first_record<Format>(m.weights, group.block, tile) + step * Format::BYTES);
            }
            int column = step * STEP_INPUTS + lane % 8 * 8;
            bool present = column < m.inputs;
            const Half* input = static_cast<const Half*>(m.input) + (present ? column : 0);
            char* to = stage + WEIGHT_BYTES + swizzled(threadIdx.x / 8, lane % 8);
            UNROLL for (int i = 0; i < T::SIZE / ROWS_AT_ONCE; i++) {
                copy_async_or_zero(to + 128 * ROWS_AT_ONCE * i, input + offsets[i], present);
            }
        }
        commit_copies();
    };
    NO_UNROLL for (int step = 0; step < T::STAGES - 1; step++) fetch(step, step);
    prefetch_finish(m, group, T::SIZE);

    int first_tile = warp / T::ROW_WARPS * T::WARP_TILES;
    int first_row = warp % T::ROW_WARPS * T::WARP_ROW_TILES * 8;
    float sums[T::WARP_TILES][T::WARP_ROW_TILES][4] = {};
    float totals[T::WARP_TILES][T::WARP_ROW_TILES][4] = {};
    int run = divide_up(steps, m.splits), run_end = run, slot = 0;
    NO_UNROLL for (int step = 0; step < steps; step++) {
        wait_for_copies<T::STAGES - 2>();
        sync_block();
        fetch(step + T::STAGES - 1, (slot ? slot : T::STAGES) - 1);
        const char* stage = shared_memory() + slot * STAGE_BYTES;
        slot = slot + 1 == T::STAGES ? 0 : slot + 1;
        if (first_row >= group.count) continue;
        UNROLL for (int half = 0; half < 2; half++) {
            const char* inputs = stage + WEIGHT_BYTES + swizzled(first_row + lane / 4, 4 * half + lane % 4);
            uint4 x[T::WARP_ROW_TILES];
            UNROLL for (int r = 0; r < T::WARP_ROW_TILES; r++) x[r] = load<uint4>(inputs + 1024 * r);
            UNROLL for (int t = 0; t < T::WARP_TILES; t++) {
                u32 a[2][4];
                Format::unpack(stage + (first_tile + t) * Format::BYTES, half, lane, a);
                UNROLL for (int r = 0; r < T::WARP_ROW_TILES; r++) multiply_half(sums[t][r], a, x[r]);
            }
        }
        if (T::SPLITS && step + 1 == min(run_end, steps)) {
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
    float* staged = reinterpret_cast<float*>(shared_memory());
    UNROLL for (int t = 0; t < T::WARP_TILES; t++) {
        UNROLL for (int r = 0; r < T::WARP_ROW_TILES; r++) {
            float* corner = staged + (first_row + 8 * r) * STAGING_PITCH<T::SIZE> + (first_tile + t) * TILE_OUTPUTS;
            stage_sums<T::SIZE>(corner, T::SPLITS ? totals[t][r] : sums[t][r]);
        }
    }
    sync_block();
    finish_staged<T::SIZE, 8>(m, group, T::SIZE, 1);
}

KERNEL(small_plain, Matmul, 32 * Small::WARPS, 2, multiply_tiles<Plain, Small>)
KERNEL(small_int8, Matmul, 32 * Small::WARPS, 2, multiply_tiles<Int8, Small>)
KERNEL(small_int4, Matmul, 32 * Small::WARPS, 2, multiply_tiles<Int4, Small>)
KERNEL(large_plain, Matmul, 32 * Large::WARPS, 1, multiply_tiles<Plain, Large>)
KERNEL(large_int8, Matmul, 32 * Large::WARPS, 1, multiply_tiles<Int8, Large>)
KERNEL(large_int4, Matmul, 32 * Large::WARPS, 1, multiply_tiles<Int4, Large>)
KERNEL(unsplit_plain, Matmul, 32 * Unsplit::WARPS, 2, multiply_tiles<Plain, Unsplit>)
KERNEL(unsplit_int8, Matmul, 32 * Unsplit::WARPS, 2, multiply_tiles<Int8, Unsplit>)
KERNEL(unsplit_int4, Matmul, 32 * Unsplit::WARPS, 2, multiply_tiles<Int4, Unsplit>)
