// Compiled with our inline PTX, and again with NVIDIA's own wrappers in its place. The machine code
// must be the same.
#include "../../../kernels/ptx.cuh"

#if THEIRS
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#if WINGBEAT_F16
using Pair = __half2;
using Atom = cute::SM80_16x8x16_F32F16F16F32_TN;
#define NARROW __floats2half2_rn
#else
using Pair = __nv_bfloat162;
using Atom = cute::SM80_16x8x16_F32BF16BF16F32_TN;
#define NARROW __floats2bfloat162_rn
#endif

template <class To, class From> DEVICE To recast(From from) { return reinterpret_cast<To&>(from); }
#define EITHER(ours, theirs) theirs
#else
#define EITHER(ours, theirs) ours
#endif

#define ROW(memory) reinterpret_cast<cute::uint128_t*>(memory)[threadIdx.x]

extern "C" __global__ void multiply(const uint4* as, const uint2* bs, float4* cs) {
    uint4 a4 = as[threadIdx.x];
    uint2 b = bs[threadIdx.x];
    float4 c4 = cs[threadIdx.x];
    u32 a[4] = {a4.x, a4.y, a4.z, a4.w};
    float c[4] = {c4.x, c4.y, c4.z, c4.w};
#if TURING && THEIRS
    using Shallow = cute::SM75_16x8x8_F32F16F16F32_TN;
    Shallow::fma(c[0], c[1], c[2], c[3], a[0], a[1], b.x, c[0], c[1], c[2], c[3]);
    Shallow::fma(c[0], c[1], c[2], c[3], a[2], a[3], b.y, c[0], c[1], c[2], c[3]);
#else
    EITHER(mma(c, a, b.x, b.y),
           Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b.x, b.y, c[0], c[1], c[2], c[3]));
#endif
    cs[threadIdx.x] = {c[0], c[1], c[2], c[3]};
}

extern "C" __global__ void load_plain(uint4* out) {
    u32 r[4];
    EITHER(load_matrices(r, reinterpret_cast<uint4*>(shared_memory()) + threadIdx.x),
           cute::SM75_U32x4_LDSM_N::copy(ROW(shared_memory()), r[0], r[1], r[2], r[3]));
    *out = {r[0], r[1], r[2], r[3]};
}

extern "C" __global__ void load_transposed(uint4* out) {
    u32 r[4];
    EITHER(load_matrices_transposed(r, reinterpret_cast<uint4*>(shared_memory()) + threadIdx.x),
           cute::SM75_U16x8_LDSM_T::copy(ROW(shared_memory()), r[0], r[1], r[2], r[3]));
    *out = {r[0], r[1], r[2], r[3]};
}

#if !TURING
extern "C" __global__ void copy(const uint4* from, bool valid) {
    uint4* to = reinterpret_cast<uint4*>(shared_memory());
    EITHER(copy_async_if(true, to, from), cute::SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(*from, *to));
    EITHER(commit_copies(), cute::cp_async_fence());
    EITHER(copy_async_or_zero(to + 1, from + 1, valid),
           cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(from[1], to[1], valid));
    EITHER(commit_copies(), cute::cp_async_fence());
    EITHER(copy_cached_async_if(true, to + 2, from + 2), cute::SM80_CP_ASYNC_CACHEALWAYS<uint4>::copy(from[2], to[2]));
    EITHER(wait_for_copies<1>(), cute::cp_async_wait<1>());
}
#endif

extern "C" __global__ void narrow_two(float low, float high, u32* out) {
    *out = EITHER(narrow_pair(low, high), recast<u32>(NARROW(low, high)));
}

extern "C" __global__ void multiply_and_add(u32 a, u32 b, u32 c, u32* out) {
    *out = EITHER(fma_pair(a, b, c), recast<u32>(__hfma2(recast<Pair>(a), recast<Pair>(b), recast<Pair>(c))));
}

extern "C" __global__ void repeat_halves(u32 pair, uint2* out) {
    *out = {EITHER(repeat_half<false>(pair), recast<u32>(__low2half2(recast<__half2>(pair)))),
            EITHER(repeat_half<true>(pair), recast<u32>(__high2half2(recast<__half2>(pair))))};
}

#if !TURING
extern "C" __global__ void overlap(int* out) {
    EITHER(let_next_start(), cudaTriggerProgrammaticLaunchCompletion());
    EITHER(wait_for_inputs(), cudaGridDependencySynchronize());
    *out = 1;
}
#endif
