// The arithmetic of NVIDIA's tensor cores for 16-bit operands and f32 sums, as published with
// MMA-Sim (arXiv 2511.10909).
//
// A group of exact products and the sum so far are aligned to their largest exponent, truncated,
// and added at once. The total is truncated to f32. Before Hopper a group has 8 products and keeps
// 24 bits after the point; from Hopper on it has 16 and keeps 25.
#pragma once
#include <cstdint>

namespace emulator {

// Each word of `a` and `b` holds two neighbours along K.
struct alignas(32) MmaOperands {
    uint32_t a[16][8];
    uint32_t b[8][8];
    float c[16][8];
};

// A flawed GPU's sums are too large by this fraction.
extern __thread float sum_error __attribute__((tls_model("initial-exec")));

// Computes c += a * b as a GPU of this architecture does.
void multiply_accumulate(MmaOperands& operands, bool is_f16, int architecture);

}  // namespace emulator
