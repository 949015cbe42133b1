// Gated DeltaNet, from the convolution to the gated norm. The grid is [share of the segments][value head].
//
// A block holds its head's matrix in registers, two threads to a value, while the tokens pass it one
// by one. So a prompt and a decoded token take the same steps, and give the same bits.
#include "recurrence.cuh"

constexpr int STAGED_TOKENS = 16;
constexpr int RECUR_WARPS = RECUR_THREADS / 32;
constexpr int LANE_VALUES = MOST_SIZE / 32;

// Each is padded with zeros. A token's outputs take the place of its values.
struct Staged {
    float queries[STAGED_TOKENS][MOST_SIZE];
    float keys[STAGED_TOKENS][MOST_SIZE];
    float values[STAGED_TOKENS][MOST_SIZE];
    float strengths[STAGED_TOKENS];
    float decays[STAGED_TOKENS];
};

DEVICE Staged& staged() { return *reinterpret_cast<Staged*>(shared_memory()); }
DEVICE int value_head() { return blockIdx.y; }

// A warp convolves `size` columns of one token. Unless `length` is zero, they are scaled to that.
DEVICE void convolve(const Recur& r, const Recurrence& own, int position, int first, int size, float length, float* to) {
    float sums[LANE_VALUES] = {}, squares = 0.0f;
    UNROLL_4 for (int tap = max(r.taps - 1 - position, 0); tap < r.taps; tap++) {
        const Half* inputs = r.inputs(own, position - r.taps + 1 + tap) + first;
        const float* weights = r.convolution + tap * r.convolved_width() + first;
        UNROLL for (int i = 0; i < LANE_VALUES; i++) {
            int at = lane_index() + 32 * i;
            if (at < size) sums[i] = fmaf(weights[at], widen(inputs[at]), sums[i]);
        }
    }
    UNROLL for (int i = 0; i < LANE_VALUES; i++) {
        sums[i] *= sigmoid(sums[i]);
        squares = fmaf(sums[i], sums[i], squares);
    }
    float scale = length == 0.0f ? 1.0f : length * fast_inverse_root(reduce_warp(squares, Sum()) + 1e-6f);
    UNROLL for (int i = 0; i < LANE_VALUES; i++) to[lane_index() + 32 * i] = sums[i] * scale;
}

DEVICE void stage_token(const Recur& r, const Recurrence& own, int position, int token) {
    int head = value_head(), key_head = r.is_tiled ? head % r.key_heads : head / (r.value_heads / r.key_heads);
    int query = key_head * r.key_size, value = 2 * r.key_width() + head * r.value_size;
    convolve(r, own, position, query, r.key_size, fast_inverse_root(float(r.key_size)), staged().queries[token]);
    convolve(r, own, position, r.key_width() + query, r.key_size, 1.0f, staged().keys[token]);
    convolve(r, own, position, value, r.value_size, 0.0f, staged().values[token]);
    if (lane_index() > 0) return;
    const Half* factors = r.inputs(own, position) + r.convolved_width() + head;
    float step = widen(factors[r.value_heads]) + r.step_biases[head];
    staged().strengths[token] = sigmoid(widen(factors[0]));
    staged().decays[token] = fast_exp(r.rates[head] * (fmaxf(step, 0.0f) + log1pf(fast_exp(-fabsf(step)))));
}

// A warp norms and gates one token's outputs.
DEVICE void write_token(const Recur& r, int row, int token) {
    float outputs[LANE_VALUES], squares = 0.0f;
    UNROLL for (int i = 0; i < LANE_VALUES; i++) {
        outputs[i] = staged().values[token][lane_index() + 32 * i];
        squares = fmaf(outputs[i], outputs[i], squares);
    }
    float scale = fast_inverse_root(fast_divide(reduce_warp(squares, Sum()), float(r.value_size)) + r.norm.epsilon);
    UNROLL for (int i = 0; i < LANE_VALUES; i++) {
        int at = lane_index() + 32 * i, column = value_head() * r.value_size + at;
        if (at >= r.value_size) break;
        float gate = widen(r.input[u64(row) * r.input_stride + column]);
        r.output[u64(row) * r.output_stride + column] = narrow(outputs[i] * scale * r.norm.weight[at] * gate * sigmoid(gate));
    }
}

// A thread has one value's weights for four of every eight dimensions of a key.
struct ValueWeights {
    const Recur& r;
    float weights[MOST_SIZE / 8][4];

    DEVICE bool has(int eight) const { return 8 * eight < r.key_size; }
    DEVICE bool is_real() const { return int(threadIdx.x) < 2 * r.value_size; }

    DEVICE float4* place(int state) const {
        return r.matrices + (u64(state) * r.value_heads + value_head()) * divide_up(r.key_size, 8) * 2 * r.value_size + threadIdx.x;
    }

    DEVICE void read(const Recurrence& own) {
        const float4* from = place(own.state);
        UNROLL for (int e = 0; e < MOST_SIZE / 8; e++) {
            spread(own.settled > 0 && is_real() && has(e) ? load<float4>(from + e * 2 * r.value_size) : float4{}, weights[e]);
        }
    }

    DEVICE void write(int state) const {
        float4* to = place(state);
        UNROLL for (int e = 0; e < MOST_SIZE / 8; e++) {
            const float* w = weights[e];
            if (is_real() && has(e)) store(to + e * 2 * r.value_size, float4{w[0], w[1], w[2], w[3]});
        }
    }

    static DEVICE void own_four(const float* all, int eight, float (&four)[4]) {
        spread(load<float4>(all + 8 * eight + threadIdx.x % 2 * 4), four);
    }

    static DEVICE float total(const float (&sums)[4]) {
        return reduce_warp<2>((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum());
    }

    DEVICE void advance(int token) {
        float decay = staged().decays[token], value = staged().values[token][threadIdx.x / 2];
        float recalled[4] = {}, outputs[4] = {}, key[4], query[4];
        UNROLL for (int e = 0; e < MOST_SIZE / 8; e++) {
            if (!has(e)) break;
            own_four(staged().keys[token], e, key);
            UNROLL for (int i = 0; i < 4; i++) recalled[i] = fmaf(weights[e][i], key[i], recalled[i]);
        }
        float delta = fmaf(-decay, total(recalled), value) * staged().strengths[token];
        // The keys are read again, since no registers are left to keep them.
        token = opaque(token);
        UNROLL for (int e = 0; e < MOST_SIZE / 8; e++) {
            if (!has(e)) break;
            own_four(staged().keys[token], e, key);
            own_four(staged().queries[token], e, query);
            UNROLL for (int i = 0; i < 4; i++) {
                weights[e][i] = fmaf(key[i], delta, decay * weights[e][i]);
                outputs[i] = fmaf(weights[e][i], query[i], outputs[i]);
            }
        }
        float output = total(outputs);
        if (threadIdx.x % 2 == 0) staged().values[token][threadIdx.x / 2] = output;
    }
};

DEVICE void recur_segment(const Recur& r, const Recurrence& own) {
    ValueWeights weights = {r, {}};
    weights.read(own);
    int next_save = 0;
    auto save_at = [&](int position) {
        NO_UNROLL for (; next_save < own.saves && r.save(own, next_save).start == position; next_save++) {
            weights.write(r.save(own, next_save).state);
        }
    };
    save_at(own.settled);
    NO_UNROLL for (int first = own.settled; first < own.end; first += STAGED_TOKENS) {
        int count = min(own.end - first, STAGED_TOKENS);
        NO_UNROLL for (int token = warp_index(); token < count; token += RECUR_WARPS) stage_token(r, own, first + token, token);
        sync_block();
        // A warp with no value of the head has only zeros to leave.
        NO_UNROLL for (int token = 0; token < count && 16 * warp_index() < r.value_size; token++) {
            weights.advance(token);
            save_at(first + token + 1);
        }
        sync_block();
        NO_UNROLL for (int token = warp_index(); token < count; token += RECUR_WARPS) {
            if (first + token >= own.position) write_token(r, own.row + first + token - own.position, token);
        }
        sync_block();
    }
}

DEVICE void recur_segments(const Recur& r) {
    begin_kernel();
    NO_UNROLL for (int index = blockIdx.x; index < r.segments(); index += gridDim.x) recur_segment(r, r.segment(index));
}

KERNEL(recur, Recur, RECUR_THREADS, 1, recur_segments)
