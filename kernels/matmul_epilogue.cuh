// A matmul's epilogue: bias, activation, residual, the weighted sum of experts, RoPE and the write to
// the KV cache.
#pragma once
#include "matmul_sums.cuh"

DEVICE void load_8(const float* from, float (&to)[8]) {
    spread(load<float4>(from), to);
    spread(load<float4>(from + 4), to + 4);
}

constexpr float SWIGLU_LIMIT = 7.0f;

DEVICE float activate(int activation, float x) {
    if (activation == CLAMPED_SWIGLU) {
        x = x > SWIGLU_LIMIT ? SWIGLU_LIMIT : x;
        return x * sigmoid(1.702f * x);
    }
    if (activation == GELU) return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    return x * sigmoid(activation == SILU ? x : 1.5957691f * fmaf(0.044715f * x * x, x, x));
}

// Each block of the matrix has its own biases.
DEVICE const float* bias_of(const Matmul& m, const Group& group) {
    return m.bias + group.block * m.weights.tiles * TILE_OUTPUTS;
}

// Counts the columns of the queries and keys, to which RoPE applies.
DEVICE int rope_columns(const Heads& h) { return (h.heads + h.kv_heads) * h.key_size; }

// Head sizes are multiples of 8 here, and rotary pairs are neighbours.
DEVICE void place_8(const Placement& p, int row, int column, float (&v)[8]) {
    const Heads& h = p.heads;
    RowPlace place = p.rows[row];
    int rope_heads = h.heads + h.kv_heads, values = rope_columns(h);
    bool is_value = column >= values;
    int size = is_value ? h.value_size : h.key_size, within = is_value ? column - values : column;
    int head = within / size + (is_value ? rope_heads : 0), start = within % size;
    UNROLL for (int i = 0; i < 8; i += 2) {
        int pair = (start + i - p.rope.offset) >> 1;
        if (!is_value && pair >= 0 && pair < p.rope.pairs) {
            rotate(p.rope, place.position, pair, v[i], v[i + 1]);
        }
    }
    if (head < h.heads) {
        UNROLL for (int i = 0; i < 8; i++) v[i] *= place.query_scale;
    }
    keep_finite(p, row, v);
    store(head_address(h, row, place.slot, head) + start, narrow_8(v));
}

// Writes the first `Count` of `v` from output `first` on, in 16 bits.
template <int Count> DEVICE void write_outputs(const Matmul& m, int row, int first, float (&v)[8]) {
    u64 at = u64(row) * m.output_stride + m.output_column + matrix_block(m) * m.outputs + first;
    Half* out = static_cast<Half*>(m.output) + at;
    if (first + Count <= m.outputs && at % Count == 0) {
        return Count == 8 ? store(out, narrow_8(v)) : store(out, narrow_4(v));
    }
    UNROLL for (int i = 0; i < Count; i++) {
        if (first + i < m.outputs) out[i] = narrow(v[i]);
    }
}

// Takes a row's sums for eight packed outputs to their destination.
DEVICE void epilogue_8(const Matmul& m, const Group& group, int row, int first, float (&v)[8]) {
    if (first >= (m.gated ? 2 * m.outputs : m.outputs)) return;
    if (m.bias) {
        float bias[8];
        load_8(bias_of(m, group) + first, bias);
        UNROLL for (int i = 0; i < 8; i++) v[i] += bias[i];
    }
    if (m.destination == PLACE_HEADS || (m.destination == NORM_HEADS && first >= rope_columns(m.placement.heads))) {
        return place_8(m.placement, row, first, v);
    }
    if (m.activation != IDENTITY) {
        UNROLL for (int i = 0; i < 8; i++) {
            if (i % 2 == 0 || !m.gated) v[i] = activate(m.activation, v[i]);
        }
    }
    if (!m.gated) return write_outputs<8>(m, row, first, v);
    if (m.activation == CLAMPED_SWIGLU) {
        UNROLL for (int i = 1; i < 8; i += 2) v[i] = (fabsf(v[i]) > SWIGLU_LIMIT ? copysignf(SWIGLU_LIMIT, v[i]) : v[i]) + 1.0f;
    }
    UNROLL for (int i = 0; i < 4; i++) v[i] = v[2 * i] * v[2 * i + 1];
    write_outputs<4>(m, row, first / 2, v);
}

// An f32 output has one block, no activation, and padding that may be overwritten. A thread loads
// `AtOnce` pieces of the residual before it uses the first, to hide their latency.
template <int AtOnce, class Sums> DEVICE void epilogue_f32(const Matmul& m, const Sums& sums) {
    NO_UNROLL for (int start = threadIdx.x; start < sums.pieces(); start += AtOnce * blockDim.x) {
        float* out[AtOnce] = {};
        float old[AtOnce][4] = {};
        UNROLL for (int i = 0; i < AtOnce; i++) {
            int piece = start + i * blockDim.x, row = sums.row(piece), column = sums.column(piece);
            if (row >= sums.group.count || column >= m.outputs) continue;
            out[i] = static_cast<float*>(m.output) + u64(output_row(m, sums.group, row)) * m.output_stride + column;
            if (m.destination == ADD_FULL) load_4(out[i], old[i]);
        }
        UNROLL for (int i = 0; i < AtOnce; i++) {
            if (!out[i]) continue;
            int piece = start + i * blockDim.x;
            float v[4] = {}, bias[4] = {};
            if (m.bias) load_4(bias_of(m, sums.group) + sums.column(piece), bias);
            sums.add_up(piece, v);
            UNROLL for (int j = 0; j < 4; j++) v[j] = v[j] + bias[j] + old[i][j];
            store(out[i], float4{v[0], v[1], v[2], v[3]});
        }
    }
}

// Norms and places one head of the group's rows. Sixteen lanes take a row, of up to 128 values.
DEVICE void norm_head(const Matmul& m, const Group& group, int head) {
    const Norm& norm = head < m.placement.heads.heads ? m.query_norm : m.key_norm;
    int start = threadIdx.x % 16 * 8, column = head * norm.size + start;
    float weight[8] = {};
    if (start < norm.size) load_8(norm.weight + start, weight);
    NO_UNROLL for (int done = 0; done < group.count; done += blockDim.x / 16) {
        int row = group.first + done + threadIdx.x / 16;
        bool present = row < group.first + group.count && start < norm.size;
        const Half* from = static_cast<const Half*>(m.output) + u64(row) * m.output_stride + column;
        uint4 pairs = present ? load_fresh<uint4>(from) : uint4{};
        float v[8], sum = 0.0f;
        widen_4({pairs.x, pairs.y}, v), widen_4({pairs.z, pairs.w}, v + 4);
        UNROLL for (int i = 0; i < 8; i++) sum += v[i] * v[i];
        float scale = fast_inverse_root(fast_divide(reduce_warp<16>(sum, Sum()), float(norm.size)) + norm.epsilon);
        UNROLL for (int i = 0; i < 8; i++) v[i] = v[i] * scale * weight[i];
        if (present) place_8(m.placement, row, column, v);
    }
}

// Several blocks may have computed parts of one head. The last of them to finish norms it.
DEVICE void norm_whole_heads(const Matmul& m, const Group& group) {
    const Heads& h = m.placement.heads;
    int first = blockIdx.y * m.block_outputs, end = min(first + m.block_outputs, rope_columns(h));
    NO_UNROLL for (int head = first / h.key_size; head * h.key_size < end; head++) {
        int share = min(end, (head + 1) * h.key_size) - max(first, head * h.key_size);
        u32* counter = m.head_counters + blockIdx.x * (h.heads + h.kv_heads) + head;
        if (arrives_last(counter, share, h.key_size)) norm_head(m, group, head);
    }
}

// Different blocks compute a row's experts. The last of them to finish adds their weighted
// results to the row, in the order of the experts' indices.
DEVICE void mix_whole_rows(const Matmul& m, const Group& group) {
    const Mixture& mixture = m.mixture;
    int* whole_rows = reinterpret_cast<int*>(shared_memory());
    fence();
    sync_block();
    if (int(threadIdx.x) < group.count) {
        int row = output_row(m, group, threadIdx.x) / mixture.chosen;
        bool last = completes(mixture.counters + row * gridDim.y + blockIdx.y, 1, mixture.chosen);
        whole_rows[threadIdx.x] = last ? row : -1;
    }
    sync_block();
    int fours = m.block_outputs / 4;
    NO_UNROLL for (int piece = threadIdx.x; piece < group.count * fours; piece += blockDim.x) {
        int row = whole_rows[piece / fours], column = blockIdx.y * m.block_outputs + piece % fours * 4;
        if (row < 0 || column >= m.outputs) continue;
        float* out = mixture.hidden + u64(row) * m.output_stride + column;
        float old[4], sum[4] = {};
        load_4(out, old);
        UNROLL_4 for (int member = row * mixture.chosen; member < (row + 1) * mixture.chosen; member++) {
            float result[4];
            spread(load_fresh<float4>(static_cast<float*>(m.output) + u64(member) * m.output_stride + column), result);
            UNROLL for (int j = 0; j < 4; j++) sum[j] = fmaf(mixture.weights[member], result[j], sum[j]);
        }
        store(out, float4{old[0] + sum[0], old[1] + sum[1], old[2] + sum[2], old[3] + sum[3]});
    }
}

// What run_epilogue() reads was last used a layer or a step ago, so it has left the cache.
DEVICE void prefetch_for_epilogue(const Matmul& m, const Group& group) {
    int first = blockIdx.y * m.block_outputs;
    if (m.bias) prefetch_bytes(bias_of(m, group) + first, 4 * min(m.block_outputs, m.weights.tiles * TILE_OUTPUTS - first));
    if (!m.placement.rows) return;
    prefetch_bytes(m.placement.rows + group.first, sizeof(RowPlace) * group.count);
    prefetch_bytes(m.placement.rope.frequencies, 4 * m.placement.rope.pairs);
    prefetch_norm(m.query_norm);
    prefetch_norm(m.key_norm);
}

// The block has put the sums of `splits` runs in shared memory for each of its outputs. A group has up
// to `Rows` rows.
template <int Staged, int Rows> DEVICE void run_epilogue(const Matmul& m, const Group& group, int splits) {
    if (m.shares > 1) {
        if (!gather_runs<Staged, Rows, Rows == 8 ? 1 : 2>(m, group)) return;
        splits = 1;
    }
    if (m.destination == STORE_FULL || m.destination == ADD_FULL || m.destination == MIX_EXPERTS) {
        epilogue_f32<Rows < 64 ? Rows / 8 : 8>(m, StagedSums<Staged, 4>{group, m.block_outputs, splits});
        if (m.destination == MIX_EXPERTS) mix_whole_rows(m, group);
        return;
    }
    StagedSums<Staged, 8> sums = {group, m.block_outputs, splits};
    NO_UNROLL for (int piece = threadIdx.x; piece < sums.pieces(); piece += blockDim.x) {
        if (sums.row(piece) >= group.count) continue;
        float v[8] = {};
        sums.add_up(piece, v);
        epilogue_8(m, group, output_row(m, group, sums.row(piece)), sums.column(piece), v);
    }
    if (m.destination == NORM_HEADS) norm_whole_heads(m, group);
}
