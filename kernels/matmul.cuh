// What the two matmul kernels share: their arguments and their rows.
//
// To fix the order of summation, K is cut into `splits` equal runs, a number that depends only on the
// weights' shape. Each run is one chain of `mma`s from zero, and the runs are added
// in order. Several blocks may share an output's runs, and the last of them to finish adds them.
#pragma once
#include "cache.cuh"
#include "codes.cuh"
#include "norm.cuh"

enum Activation { IDENTITY, SILU, GELU, GELU_TANH, CLAMPED_SWIGLU };
// HALF means 16 bits and FULL means f32. PLACE_HEADS applies RoPE and writes the queries and the KV cache.
// NORM_HEADS does the same, but parks queries and keys in the output until a whole head can be normed.
// MIX_EXPERTS stores as STORE_FULL does, and adds a row's results up once all its experts have finished.
enum Destination { STORE_HALF, STORE_FULL, ADD_FULL, PLACE_HEADS, NORM_HEADS, MIX_EXPERTS };

// Rows that are multiplied by the same block of the matrix, such as one expert's weights.
struct Group {
    int block;
    int first;
    int count;
};

// A member is a pair of a row and one of its `chosen` experts. Member m belongs to row m / chosen.
struct Mixture {
    const float* weights;
    // Its rows have the stride of the matmul's output.
    float* hidden;
    // This is indexed by [row][block of outputs].
    u32* counters;
    int chosen;
};

struct Matmul {
    Weights weights;
    // There is a bias for each padded output of each block, unless this is null.
    const float* bias;
    // The input is 16-bit, or f32 if there is a norm, which only the streaming kernel applies.
    const void* input;
    void* output;
    // These are null except for experts. A group is a run of `members`. Member m reads row
    // m / fan_out of the input and writes row m of the output.
    const Group* groups;
    const int* members;
    Norm norm;
    Placement placement;
    // NORM_HEADS uses these RMS norms of whole heads, and counters indexed by [group][head].
    Norm query_norm;
    Norm key_norm;
    u32* head_counters;
    Mixture mixture;
    // Blocks that share runs leave their sums here, and count themselves.
    float* run_sums;
    u32* run_counters;
    // The streaming kernel prefetches these first bytes of the next matmul's weights into L2.
    const char* next_weights;
    int next_bytes;
    // This is a `Specialisation` that matches the weights' coding.
    int specialisation;
    int fan_out;
    int rows;
    // This counts one block's inputs, padded to a multiple of 8.
    int inputs;
    // This counts one block's outputs, after gating.
    int outputs;
    int splits;
    // The runs are shared evenly among this many blocks of threads.
    int shares;
    // A block of threads takes this many packed outputs.
    int block_outputs;
    // A stage of a ring holds one step's weights and inputs. Each warp of the streaming kernel has
    // its own ring, of `ring_bytes`.
    int stages;
    int stage_bytes;
    int ring_bytes;
    int input_stride;
    int output_stride;
    int output_column;
    int activation;
    int gated;
    int destination;
};

// The grid is [group of rows][block of outputs][block of the matrix, then share].
DEVICE int matrix_block(const Matmul& m) { return blockIdx.z / m.shares; }
DEVICE int block_runs(const Matmul& m) { return m.splits / m.shares; }
DEVICE int first_run(const Matmul& m) { return blockIdx.z % m.shares * block_runs(m); }
DEVICE int run_steps(const Matmul& m) { return divide_up(m.weights.steps, m.splits); }

DEVICE Group find_group(const Matmul& m, int most_rows) {
    if (m.groups) return m.groups[blockIdx.x];
    int first = blockIdx.x * most_rows;
    return {matrix_block(m), first, min(most_rows, m.rows - first)};
}

DEVICE int output_row(const Matmul& m, const Group& group, int i) {
    return m.members ? m.members[group.first + i] : group.first + i;
}

// Returns where a row starts, in elements from the start of the input.
DEVICE u32 input_offset(const Matmul& m, const Group& group, int i) {
    int row = m.members ? m.members[group.first + i] / m.fan_out : group.first + i;
    return u32(row) * m.input_stride + matrix_block(m) * m.inputs;
}
