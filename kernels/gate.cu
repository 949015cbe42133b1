// Multiplies values by the sigmoids of their logits. The grid is [row][run of values].
#include "common.cuh"

constexpr int GATE_THREADS = 256;

struct Gate {
    const Half* logits;
    Half* values;
    int logit_stride;
    int value_stride;
    int width;
    // Whether a row has one logit for all its values.
    int is_shared;
};

// A thread takes eight values. Both kinds of rows are padded to a multiple of that.
DEVICE void gate_values(const Gate& g) {
    begin_kernel();
    int first = 8 * (blockIdx.y * GATE_THREADS + threadIdx.x);
    if (first >= g.width) return;
    Half* values = g.values + u64(blockIdx.x) * g.value_stride + first;
    uint4 own = load<uint4>(values);
    uint4 pairs = load<uint4>(g.logits + u64(blockIdx.x) * g.logit_stride + (g.is_shared ? 0 : first));
    float v[8], logits[8];
    widen_4({own.x, own.y}, v), widen_4({own.z, own.w}, v + 4);
    widen_4({pairs.x, pairs.y}, logits), widen_4({pairs.z, pairs.w}, logits + 4);
    UNROLL for (int i = 0; i < 8; i++) v[i] *= sigmoid(g.is_shared ? logits[0] : logits[i]);
    store(values, narrow_8(v));
}

KERNEL(gate, Gate, GATE_THREADS, 4, gate_values)
