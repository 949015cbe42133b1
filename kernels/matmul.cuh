// What the two matmul kernels share: their arguments and their rows.
//
// To fix the order of summation, the steps are cut into `splits` equal runs, a number that the
// weights' shape alone decides. Each run is one chain of `mma`s from zero, and the runs are added
// in order.
#pragma once
#include "cache.cuh"
#include "norm.cuh"
#include "weights.cuh"

enum Activation { IDENTITY, SILU, GELU, GELU_TANH };
// NORM_HEADS places values, and leaves queries and keys in the output until their heads are whole.
enum Destination { STORE_HALF, STORE_FULL, ADD_FULL, PLACE_HEADS, NORM_HEADS };

// A group is some rows that one block of weights multiplies.
struct Group {
    int block;
    int first;
    int count;
};

struct Matmul {
    Weights weights;
    // There is a bias for each padded output, unless this is null.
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
    int fan_out;
    int rows;
    // This counts one block's inputs, padded to a multiple of 8.
    int inputs;
    // This counts one block's outputs, after gating.
    int outputs;
    int splits;
    // A warp of the streaming kernel has `stages` records in flight, in a ring of `ring_bytes`.
    int stages;
    int ring_bytes;
    int input_stride;
    int output_stride;
    int output_column;
    int activation;
    int gated;
    int destination;
};

DEVICE Group find_group(const Matmul& m, int most_rows) {
    if (m.groups) return m.groups[blockIdx.x];
    int first = blockIdx.x * most_rows;
    return {int(blockIdx.z), first, min(most_rows, m.rows - first)};
}

DEVICE int output_row(const Matmul& m, const Group& group, int i) {
    return m.members ? m.members[group.first + i] : group.first + i;
}

// Returns where a row starts, in elements from the start of the input.
DEVICE u32 input_offset(const Matmul& m, const Group& group, int i) {
    int row = m.members ? m.members[group.first + i] / m.fan_out : group.first + i;
    return u32(row) * m.input_stride + blockIdx.z * m.inputs;
}
