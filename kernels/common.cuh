#pragma once
#include "ptx.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float infinity() { return float_of(0x7f800000); }
DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }
DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
DEVICE float sigmoid(float x) { return fast_divide(1.0f, 1.0f + fast_exp(-x)); }
DEVICE Half narrow(float value) { return Half(narrow_pair(value, 0.0f)); }

// A kernel that has no weights to fetch calls this first.
DEVICE void begin_kernel() {
    let_next_start();
    wait_for_inputs();
}

// Returns a float's "order": an integer that sorts as the float does, with -0 equal to +0.
DEVICE u32 order_of(float value) {
    u32 bits = bits_of(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

// A key sorts entries by their order, and breaks ties in favour of the lower index. No key is zero.
DEVICE u64 rank_key(int index, u32 order) { return u64(order) << 32 | ~u32(index); }
DEVICE int key_index(u64 key) { return ~u32(key); }

DEVICE float shuffle_xor(float value, int mask) {
    return float_of(shuffle_xor(bits_of(value), mask));
}

DEVICE u64 shuffle_xor(u64 value, int mask) {
    u64 high = shuffle_xor(u32(value >> 32), mask);
    return high << 32 | shuffle_xor(u32(value), mask);
}

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
    DEVICE u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

// Every lane of each run of `Lanes` gets the same bits.
template <int Lanes = 32, class T, class Combine> DEVICE T reduce_warp(T value, Combine combine) {
    UNROLL for (int mask = Lanes / 2; mask > 0; mask /= 2) {
        value = combine(value, shuffle_xor(value, mask));
    }
    return value;
}

// Combines the warps in order. `scratch` has a place for each.
template <int Warps, class T, class Combine>
DEVICE T reduce_block(T value, Combine combine, void* scratch) {
    T* parts = static_cast<T*>(scratch);
    value = reduce_warp(value, combine);
    sync_block();
    if (lane_index() == 0) parts[warp_index()] = value;
    sync_block();
    value = parts[0];
    UNROLL for (int warp = 1; warp < Warps; warp++) value = combine(value, parts[warp]);
    return value;
}

// One thread adds `share` to a counter that is zero between launches, and gets true if that brings it
// to `total`. Writes that the last block will read must be followed by a fence and a barrier first.
DEVICE bool completes(u32* counter, u32 share, u32 total) {
    bool last = atomic_add(counter, share) + share == total;
    if (last) *counter = 0;
    fence();
    return last;
}

// The block whose `share` completes `total` gets true, and then sees with load_fresh() what the
// others wrote. No block waits for another. It overwrites the first word of shared memory.
DEVICE bool arrives_last(u32* counter, u32 share, u32 total) {
    u32* flag = reinterpret_cast<u32*>(shared_memory());
    fence();
    sync_block();
    if (threadIdx.x == 0) *flag = completes(counter, share, total);
    sync_block();
    bool last = *flag;
    sync_block();
    return last;
}

// Waits until at most `pending` groups of copies are unfinished. The instruction takes a constant.
template <int Most> DEVICE void wait_until_pending(int pending) {
    wait_for_copies<Most>();
    if constexpr (Most > 0) {
        if (pending < Most) wait_until_pending<Most - 1>(pending);
    }
}

// The block's threads together prefetch these bytes into L2.
DEVICE void prefetch_bytes(const void* start, int bytes) {
    NO_UNROLL for (int at = 128 * threadIdx.x; at < bytes; at += 128 * blockDim.x) {
        prefetch(static_cast<const char*>(start) + at);
    }
}

DEVICE uint2 narrow_4(const float* v) { return {narrow_pair(v[0], v[1]), narrow_pair(v[2], v[3])}; }

DEVICE uint4 narrow_8(const float (&v)[8]) {
    uint2 low = narrow_4(v), high = narrow_4(v + 4);
    return {low.x, low.y, high.x, high.y};
}

DEVICE void spread(float4 from, float* to) {
    to[0] = from.x, to[1] = from.y, to[2] = from.z, to[3] = from.w;
}

DEVICE void widen_4(uint2 pairs, float* to) {
    to[0] = widen(Half(pairs.x)), to[1] = widen(Half(pairs.x >> 16));
    to[2] = widen(Half(pairs.y)), to[3] = widen(Half(pairs.y >> 16));
}
