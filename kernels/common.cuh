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

// How a kernel with no weights to fetch begins.
DEVICE void begin_kernel() {
    let_next_start();
    wait_for_inputs();
}

// An integer that orders as the float does, with -0 equal to +0.
DEVICE u32 order_of(float value) {
    u32 bits = bits_of(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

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

DEVICE uint2 narrow_4(const float* v) { return {narrow_pair(v[0], v[1]), narrow_pair(v[2], v[3])}; }

DEVICE uint4 narrow_8(const float (&v)[8]) {
    uint2 low = narrow_4(v), high = narrow_4(v + 4);
    return {low.x, low.y, high.x, high.y};
}

DEVICE void spread(float4 from, float* to) {
    to[0] = from.x, to[1] = from.y, to[2] = from.z, to[3] = from.w;
}
