// What the two matmul kernels share: their arguments, their rows, and all that follows the sum.
//
// The order of summation: the steps are cut into `splits` equal runs, a number that the weights'
// shape alone decides. Each run is one chain of `mma`s from zero, and the runs are added in order.
#pragma once
#include "cache.cuh"
#include "norm.cuh"
#include "weights.cuh"

enum Activation { IDENTITY, SILU, GELU, GELU_TANH };
enum Destination { STORE_HALF, STORE_FULL, ADD_FULL, PLACE_HEADS };

// Some rows that one block of weights multiplies.
struct Group {
    int block;
    int first;
    int count;
};

struct Matmul {
    Weights weights;
    // One for each of the padded outputs, or null.
    const float* bias;
    // 16-bit; but f32 if there is a norm, which only the streaming kernel applies.
    const void* input;
    void* output;
    // For experts, else null. A group is a run of `members`. Member m reads row m / fan_out of the
    // input and writes row m of the output.
    const Group* groups;
    const int* members;
    Norm norm;
    Placement placement;
    int fan_out;
    int rows;
    // Of one block. A multiple of 8.
    int inputs;
    // Of one block, after gating.
    int outputs;
    int splits;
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

// In elements from the start of the input.
DEVICE u32 input_offset(const Matmul& m, const Group& group, int i) {
    int row = m.members ? m.members[group.first + i] / m.fan_out : group.first + i;
    return u32(row) * m.input_stride + blockIdx.z * m.inputs;
}

// The sums pass through shared memory as [row][output], with this many floats to a row. The
// padding spreads both the writes and the reads over all banks.
template <int Outputs> constexpr int STAGING_PITCH = Outputs + 4;

// Writes one `mma`'s sums, whose first row and output are at `corner`.
template <int Outputs> DEVICE void stage_sums(float* corner, const float (&sums)[4]) {
    float* at = corner + lane_index() % 4 * 2 * STAGING_PITCH<Outputs> + lane_index() / 4 * 2;
    store(at, float2{sums[0], sums[2]});
    store(at + STAGING_PITCH<Outputs>, float2{sums[1], sums[3]});
}

DEVICE void load_8(const float* from, float (&to)[8]) {
    spread(load<float4>(from), to);
    spread(load<float4>(from + 4), to + 4);
}

DEVICE float activate(int activation, float x) {
    if (activation == GELU) return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    return x * sigmoid(activation == SILU ? x : 1.5957691f * fmaf(0.044715f * x * x, x, x));
}

// Head sizes are multiples of 8 here, and rotary pairs are neighbours.
DEVICE void place_8(const Placement& p, int row, int column, float (&v)[8]) {
    const Heads& h = p.heads;
    RowPlace place = p.rows[row];
    int turned_heads = h.heads + h.kv_heads, values = turned_heads * h.key_size;
    bool is_value = column >= values;
    int size = is_value ? h.value_size : h.key_size, within = is_value ? column - values : column;
    int head = within / size + (is_value ? turned_heads : 0), start = within % size;
    UNROLL for (int i = 0; i < 8; i += 2) {
        int pair = (start + i - p.rotary.offset) >> 1;
        if (!is_value && pair >= 0 && pair < p.rotary.pairs) {
            rotate(p.rotary, place.position, pair, v[i], v[i + 1]);
        }
    }
    UNROLL for (int i = 0; i < 8; i++) v[i] = is_value ? cacheable(v[i]) : v[i];
    store(head_address(h, row, place.slot, head) + start, narrow_8(v));
}

// Writes the first `Count` of `v` from output `first` on.
template <int Count> DEVICE void write_outputs(const Matmul& m, int row, int first, float (&v)[8]) {
    u64 at = u64(row) * m.output_stride + m.output_column + blockIdx.z * m.outputs + first;
    bool whole = first + Count <= m.outputs && at % Count == 0;
    if (m.destination == STORE_HALF) {
        Half* out = static_cast<Half*>(m.output) + at;
        if (whole) return Count == 8 ? store(out, narrow_8(v)) : store(out, narrow_4(v));
        UNROLL for (int i = 0; i < Count; i++) {
            if (first + i < m.outputs) out[i] = narrow(v[i]);
        }
        return;
    }
    float* out = static_cast<float*>(m.output) + at;
    bool add = m.destination == ADD_FULL;
    if (whole) {
        UNROLL for (int i = 0; add && i < Count; i += 4) {
            float4 old = load<float4>(out + i);
            v[i] += old.x, v[i + 1] += old.y, v[i + 2] += old.z, v[i + 3] += old.w;
        }
        UNROLL for (int i = 0; i < Count; i += 4) {
            store(out + i, float4{v[i], v[i + 1], v[i + 2], v[i + 3]});
        }
        return;
    }
    UNROLL for (int i = 0; i < Count; i++) {
        if (first + i < m.outputs) out[i] = add ? out[i] + v[i] : v[i];
    }
}

// Takes a row's sums for eight packed outputs to their destination.
DEVICE void finish_8(const Matmul& m, int row, int first, float (&v)[8]) {
    if (first >= (m.gated ? 2 * m.outputs : m.outputs)) return;
    if (m.bias) {
        float bias[8];
        load_8(m.bias + first, bias);
        UNROLL for (int i = 0; i < 8; i++) v[i] += bias[i];
    }
    if (m.destination == PLACE_HEADS) return place_8(m.placement, row, first, v);
    if (m.activation != IDENTITY) {
        UNROLL for (int i = 0; i < 8; i++) {
            if (i % 2 == 0 || !m.gated) v[i] = activate(m.activation, v[i]);
        }
    }
    if (!m.gated) return write_outputs<8>(m, row, first, v);
    UNROLL for (int i = 0; i < 4; i++) v[i] = v[2 * i] * v[2 * i + 1];
    write_outputs<4>(m, row, first / 2, v);
}

// Finishes a block's staged sums: `splits` runs of `outputs` in each row. Eight neighbouring
// threads take eight rows, which lie in different banks.
template <int Staged>
DEVICE void finish_staged(const Matmul& m, const Group& group, const float* staged, int outputs,
                          int splits) {
    int eights = outputs / 8;
    NO_UNROLL for (int i = threadIdx.x; i < divide_up(group.count, 8) * 8 * eights; i += blockDim.x) {
        int row = i / (8 * eights) * 8 + i % 8, first = i / 8 % eights * 8;
        if (row >= group.count) continue;
        const float* from = staged + row * STAGING_PITCH<Staged> + first;
        float v[8] = {};
        for (int split = 0; split < splits; split++) {
            float part[8];
            load_8(from + split * outputs, part);
            UNROLL for (int j = 0; j < 8; j++) v[j] += part[j];
        }
        finish_8(m, output_row(m, group, row), blockIdx.y * outputs + first, v);
    }
}
