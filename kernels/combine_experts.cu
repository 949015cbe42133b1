// Adds each row's weighted experts to it, in the order of their indices. A thread takes one value.
#include "common.cuh"

constexpr int COMBINE_THREADS = 256;

struct CombineExperts {
    // This is indexed by [row][choice], with the same stride as `hidden`.
    const float* results;
    const float* weights;
    float* hidden;
    int stride;
    int width;
    int chosen;
};

DEVICE void combine_value(const CombineExperts& c) {
    begin_kernel();
    int column = blockIdx.y * COMBINE_THREADS + threadIdx.x;
    if (column >= c.width) return;
    u64 first = u64(blockIdx.x) * c.chosen;
    float sum = 0.0f;
    UNROLL_4 for (u64 i = first; i < first + c.chosen; i++) {
        sum = fmaf(c.weights[i], c.results[i * c.stride + column], sum);
    }
    c.hidden[u64(blockIdx.x) * c.stride + column] += sum;
}

KERNEL(combine_experts, CombineExperts, COMBINE_THREADS, 4, combine_value)
