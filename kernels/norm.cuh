// RMSNorm and LayerNorm of one row by a block of up to 256 threads.
#pragma once
#include "common.cuh"

constexpr int NORM_WARPS = 8;

struct Norm {
    // Both are padded with zeros to a multiple of 8. A null `weight` means no norm.
    const float* weight;
    const float* bias;
    int size;
    int centred;
    float epsilon;
};

DEVICE void load_4(const float* from, float (&to)[4]) { spread(load<float4>(from), to); }
DEVICE void load_4(const Half* from, float (&to)[4]) { widen_4(load<uint2>(from), to); }

// Its weights were last used a whole step ago, so they have left the cache.
DEVICE void prefetch_norm(const Norm& norm) {
    prefetch_bytes(norm.weight, 4 * norm.size);
    if (norm.bias) prefetch_bytes(norm.bias, 4 * norm.size);
}

// Returns the mean of term(x) over a row. To fix the order of summation, the row is always added up
// as NORM_WARPS partial sums, so in a block with fewer warps some warps compute two of them.
template <class T, class Term> DEVICE float row_mean(const T* row, int size, void* scratch, Term term) {
    float* parts = static_cast<float*>(scratch);
    sync_block();
    NO_UNROLL for (int thread = threadIdx.x; thread < 32 * NORM_WARPS; thread += blockDim.x) {
        float sum = 0.0f;
        UNROLL_4 for (int column = 4 * thread; column < size; column += 128 * NORM_WARPS) {
            float x[4];
            load_4(row + column, x);
            UNROLL for (int i = 0; i < 4; i++) sum += column + i < size ? term(x[i]) : 0.0f;
        }
        sum = reduce_warp(sum, Sum());
        if (lane_index() == 0) parts[thread / 32] = sum;
    }
    sync_block();
    float total = parts[0];
    UNROLL for (int warp = 1; warp < NORM_WARPS; warp++) total += parts[warp];
    return fast_divide(total, float(size));
}

// Pads `out` with zeros to a multiple of 8.
template <class T> DEVICE void normalise_row(const Norm& norm, const T* row, Half* out, void* scratch) {
    float mean = norm.centred ? row_mean(row, norm.size, scratch, [](float x) { return x; }) : 0.0f;
    auto square = [mean](float x) { return (x - mean) * (x - mean); };
    float scale = fast_inverse_root(row_mean(row, norm.size, scratch, square) + norm.epsilon);
    int padded = divide_up(norm.size, 8) * 8;
    UNROLL_4 for (int column = 4 * threadIdx.x; column < padded; column += 4 * blockDim.x) {
        float x[4], weight[4], bias[4] = {};
        load_4(row + column, x);
        load_4(norm.weight + column, weight);
        if (norm.bias) load_4(norm.bias + column, bias);
        UNROLL for (int i = 0; i < 4; i++) {
            x[i] = column + i < norm.size ? fmaf((x[i] - mean) * scale, weight[i], bias[i]) : 0.0f;
        }
        store(out + column, narrow_4(x));
    }
}
