// Makes a matmul's input: 16-bit, normed if asked, each block's columns padded with zeros to a
// multiple of 8. Each row has one block of threads.
#include "norm.cuh"

struct Prepare {
    const void* input;
    Half* output;
    Norm norm;
    // Unless it is null, it has the column of its block that each output is to take. The output's
    // rows then have room for a second copy.
    const u32* order;
    int input_is_full;
    int input_stride;
    int output_stride;
    int blocks;
    int block_size;
};

template <class T> DEVICE void prepare_from(const Prepare& p, const T* input, Half* out) {
    const T* row = input + u64(blockIdx.x) * p.input_stride;
    if (p.norm.weight) return normalise_row(p.norm, row, out, shared_memory());
    int padded = divide_up(p.block_size, 8) * 8;
    for (int i = threadIdx.x; i < p.blocks * padded; i += 32 * NORM_WARPS) {
        int column = i % padded;
        Half value = 0;
        if (column < p.block_size) {
            T x = row[i / padded * p.block_size + column];
            if constexpr (sizeof(T) == 4) value = narrow(x); else value = x;
        }
        out[i] = value;
    }
}

DEVICE void prepare_row(const Prepare& p) {
    prefetch_norm(p.norm);
    begin_kernel();
    int padded = divide_up(p.block_size, 8) * 8;
    Half* out = p.output + u64(blockIdx.x) * p.output_stride;
    Half* unordered = p.order ? out + p.blocks * padded : out;
    if (p.input_is_full) {
        prepare_from(p, static_cast<const float*>(p.input), unordered);
    } else {
        prepare_from(p, static_cast<const Half*>(p.input), unordered);
    }
    if (!p.order) return;
    sync_block();
    for (int i = threadIdx.x; i < p.blocks * padded; i += 32 * NORM_WARPS) {
        int column = i % padded;
        out[i] = column < p.block_size ? unordered[i - column + p.order[column]] : Half(0);
    }
}

KERNEL(prepare, Prepare, 32 * NORM_WARPS, 4, prepare_row)
