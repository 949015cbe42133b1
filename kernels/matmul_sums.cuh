// Moves a block's sums from registers to shared memory, and adds up split-K sums across blocks.
#pragma once
#include "matmul.cuh"

constexpr int MOST_SPLITS = 8;

// The sums pass through shared memory as [row][output], with this many floats to a row. The
// padding spreads both the writes and the reads over all banks.
template <int Outputs> constexpr int STAGING_PITCH = Outputs + 4;

// Writes one `mma`'s sums, whose first row and output are at `corner`.
template <int Outputs> DEVICE void stage_sums(float* corner, const float (&sums)[4]) {
    float* at = corner + lane_index() % 4 * 2 * STAGING_PITCH<Outputs> + lane_index() / 4 * 2;
    store(at, float2{sums[0], sums[2]});
    store(at + STAGING_PITCH<Outputs>, float2{sums[1], sums[3]});
}

// Each row of a block's sums in shared memory is `splits` runs of `outputs`. A thread takes `Count`
// outputs of a row. Eight neighbouring threads take eight rows, which lie in different banks.
template <int Staged, int Count> struct StagedSums {
    const Group& group;
    int outputs;
    int splits;

    DEVICE int pieces() const { return divide_up(group.count, 8) * 8 * (outputs / Count); }
    DEVICE int row(u32 piece) const { return piece / (8 * outputs / Count) * 8 + piece % 8; }
    DEVICE int first(u32 piece) const { return piece / 8 % (outputs / Count) * Count; }
    DEVICE int column(u32 piece) const { return blockIdx.y * outputs + first(piece); }

    DEVICE float* at(u32 piece) const {
        return reinterpret_cast<float*>(shared_memory()) + row(piece) * STAGING_PITCH<Staged> + first(piece);
    }

    DEVICE void add_up(int piece, float (&v)[Count]) const {
        const float* from = at(piece);
        NO_UNROLL for (int split = 0; split < splits; split++) {
            UNROLL for (int i = 0; i < Count; i += 4) {
                float part[4];
                load_4(from + split * outputs + i, part);
                UNROLL for (int j = 0; j < 4; j++) v[i + j] += part[j];
            }
        }
    }
};

// Writes the sums of the block's runs to global memory. The last block to do so gets true, and then has
// the total of all runs in shared memory. A group has up to `Rows` rows, and a thread loads `AtOnce`
// pieces at a time.
template <int Staged, int Rows, int AtOnce> DEVICE bool gather_runs(const Matmul& m, const Group& group) {
    StagedSums<Staged, 4> sums = {group, m.block_outputs, block_runs(m)};
    int slot = (matrix_block(m) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int run_floats = Rows * sums.outputs;
    auto runs_of = [&](int piece) {
        return m.run_sums + (slot * m.splits * Rows + sums.row(piece)) * sums.outputs + sums.first(piece);
    };
    NO_UNROLL for (int piece = threadIdx.x; piece < sums.pieces(); piece += blockDim.x) {
        if (sums.row(piece) >= group.count) continue;
        float* to = runs_of(piece) + first_run(m) * run_floats;
        NO_UNROLL for (int run = 0; run < sums.splits; run++) {
            store(to + run * run_floats, load<float4>(sums.at(piece) + run * sums.outputs));
        }
    }
    if (!arrives_last(m.run_counters + slot, 1, m.shares)) return false;

    NO_UNROLL for (int start = threadIdx.x; start < sums.pieces(); start += AtOnce * blockDim.x) {
        float runs[AtOnce][MOST_SPLITS][4] = {};
        UNROLL for (int i = 0; i < AtOnce; i++) {
            int piece = start + i * blockDim.x;
            const float* from = runs_of(piece);
            UNROLL for (int run = 0; run < MOST_SPLITS; run++) {
                if (run >= m.splits || sums.row(piece) >= group.count) continue;
                spread(load_fresh<float4>(from + run * run_floats), runs[i][run]);
            }
        }
        UNROLL for (int i = 0; i < AtOnce; i++) {
            int piece = start + i * blockDim.x;
            float v[4] = {};
            UNROLL for (int j = 0; j < 4 * MOST_SPLITS; j++) v[j % 4] += runs[i][j / 4][j % 4];
            if (sums.row(piece) < group.count) store(sums.at(piece), float4{v[0], v[1], v[2], v[3]});
        }
    }
    sync_block();
    return true;
}
