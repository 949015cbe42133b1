// Copies the named rows to the start of the output. Each row has one block.
#include "common.cuh"

constexpr int GATHER_THREADS = 256;

struct Gather {
    const float* input;
    float* output;
    const int* rows;
    int stride;
};

DEVICE void gather_row(const Gather& g) {
    begin_kernel();
    const float* from = g.input + u64(g.rows[blockIdx.x]) * g.stride;
    float* to = g.output + u64(blockIdx.x) * g.stride;
    for (int i = 4 * threadIdx.x; i < g.stride; i += 4 * GATHER_THREADS) {
        store(to + i, load<float4>(from + i));
    }
}

KERNEL(gather, Gather, GATHER_THREADS, 4, gather_row)
