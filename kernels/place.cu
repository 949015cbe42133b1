// Applies norms and RoPE to queries and keys, and writes the queries and the KV cache.
// A warp takes one head of one row. For most models the QKV matmul does this work instead.
#include "cache.cuh"
#include "norm.cuh"

constexpr int PLACE_WARPS = 4;

struct Place {
    Placement to;
    const Half* input;
    Norm query_norm;
    Norm key_norm;
    int input_stride;
};

DEVICE void place_head(const Place& p) {
    begin_kernel();
    const Heads& h = p.to.heads;
    const Rope& rope = p.to.rope;
    int row = blockIdx.x, head = blockIdx.y * PLACE_WARPS + warp_index(), lane = lane_index();
    int rope_heads = h.heads + h.kv_heads;
    if (head >= rope_heads + (h.value_start ? h.kv_heads : 0)) return;
    RowPlace place = p.to.rows[row];
    Half* out = head_address(h, row, place.slot, head);
    const Half* in = p.input + u64(row) * p.input_stride + min(head, rope_heads) * h.key_size;
    auto put = [&](int i, float x) {
        float v[1] = {head < h.heads ? x * place.query_scale : x};
        keep_finite(p.to, row, v);
        out[i] = narrow(v[0]);
    };
    if (head >= rope_heads) {
        in += (head - rope_heads) * h.value_size;
        for (int i = lane; i < h.value_size; i += 32) put(i, widen(in[i]));
        return;
    }

    const Norm& norm = head < h.heads ? p.query_norm : p.key_norm;
    int normed = norm.weight ? norm.size : 0;
    auto mean_of = [&](auto term) {
        float sum = 0.0f;
        for (int i = lane; i < normed; i += 32) sum += term(widen(in[i]));
        return fast_divide(reduce_warp(sum, Sum()), float(normed));
    };
    float mean = 0.0f, scale = 1.0f;
    if (normed) {
        if (norm.centred) mean = mean_of([](float x) { return x; });
        float variance = mean_of([mean](float x) { return (x - mean) * (x - mean); });
        scale = fast_inverse_root(variance + norm.epsilon);
    }
    auto value = [&](int i) {
        float x = widen(in[i]);
        if (i >= normed) return x;
        return fmaf((x - mean) * scale, norm.weight[i], norm.bias ? norm.bias[i] : 0.0f);
    };

    for (int i = lane; i < h.key_size; i += 32) {
        if (i < rope.offset || i >= rope.offset + 2 * rope.pairs) put(i, value(i));
    }
    for (int pair = lane; pair < rope.pairs; pair += 32) {
        int first = rope.offset + (rope.adjacent ? 2 * pair : pair);
        int second = first + (rope.adjacent ? 1 : rope.pairs);
        float x = value(first), y = value(second);
        rotate(rope, place.position, pair, x, y);
        put(first, x), put(second, y);
    }
}

KERNEL(place, Place, 32 * PLACE_WARPS, 4, place_head)
