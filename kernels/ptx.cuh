// All inline PTX and CUDA intrinsics. tests/emulator/ptx.h implements the same functions on the CPU.
#ifndef WINGBEAT_PTX
#define WINGBEAT_PTX

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_4 _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")

#if WINGBEAT_F16
#define HALF_TYPE "f16"
#define TYPED(name) name##_f16
#else
#define HALF_TYPE "bf16"
#define TYPED(name) name##_bf16
#endif

// Turing has f16 alone, no asynchronous copies, and an `mma` half as deep.
#define TURING (__CUDA_ARCH__ == 750)

// Exports a function of `Arguments` as a kernel, with registers left for `blocks` blocks on an SM.
#define KERNEL(name, Arguments, threads, blocks, ...)                                    \
    extern "C" __global__ void __launch_bounds__(threads, blocks)                        \
        TYPED(name)(const __grid_constant__ Arguments arguments) {                       \
        __VA_ARGS__(arguments);                                                          \
    }

using u32 = unsigned;
using u64 = unsigned long long;
using Half = unsigned short;

DEVICE char* shared_memory() {
    extern __shared__ __align__(128) char memory[];
    return memory;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
// Returns the value of one of the four lanes 4g to 4g + 3, of which this is one.
DEVICE float from_quad(float value, int lane) { return __shfl_sync(~0u, value, lane, 4); }
// Tells the compiler that every lane has the same `value`, so that it needs no code for divergence.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
DEVICE u32 atomic_add(u32* counter, u32 amount) { return atomicAdd(counter, amount); }
DEVICE void fence() { __threadfence(); }

// Lets the next kernel's blocks start, and fetch their weights, while this one still runs.
DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before has finished and its writes can be seen.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Returns `value`, but hides it from the optimiser. Whatever is derived from it is then recomputed at
// each use, instead of taking a register throughout a loop.
DEVICE u32 opaque(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

// Plain accesses go through these, so that the emulator can check alignment and count conflicts.
template <class T> DEVICE T load(const void* from) { return *static_cast<const T*>(from); }
template <class T> DEVICE void store(void* to, T value) { *static_cast<T*>(to) = value; }

// Bypasses L1, to read what another block of this launch wrote.
template <class T> DEVICE T load_fresh(const void* from) {
    return __ldcg(static_cast<const T*>(from));
}

#if TURING
// A copy has finished when it returns, so there is nothing to wait for.
DEVICE void copy_async_if(bool wanted, void* to, const void* from) {
    if (wanted) store(to, load<uint4>(from));
}

DEVICE void copy_cached_async_if(bool wanted, void* to, const void* from) { copy_async_if(wanted, to, from); }
DEVICE void commit_copies() {}
template <int Pending> DEVICE void wait_for_copies() {}

DEVICE void copy_async_or_zero(void* to, const void* from, bool valid) {
    store(to, valid ? load<uint4>(from) : uint4{});
}
#else
// Starts to copy 16 bytes to shared memory. A predicate takes fewer instructions than a branch.
DEVICE void copy_async_if(bool wanted, void* to, const void* from) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}"
                 :: "r"(shared_address(to)), "l"(from), "r"(int(wanted)) : "memory");
}

// Starts the same copy if `valid`, and otherwise reads nothing and writes zeros.
DEVICE void copy_async_or_zero(void* to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

// Starts a copy by way of L1, for bytes that other warps of the multiprocessor also read.
DEVICE void copy_cached_async_if(bool wanted, void* to, const void* from) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global.L2::128B [%0], [%1], 16;}"
                 :: "r"(shared_address(to)), "l"(from), "r"(int(wanted)) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's committed groups are unfinished.
template <int Pending> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}
#endif

// Weights never change, so this copy may come before wait_for_inputs().
DEVICE void copy_weights_async_if(bool wanted, void* to, const void* from) { copy_async_if(wanted, to, from); }

// Asks for a line in L2. It too may come before wait_for_inputs(), as every write passes through L2.
DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" :: "l"(line)); }

// Loads four 8x8 matrices. Lanes 8i to 8i + 7 point at the rows of matrix i.
DEVICE void load_matrices(u32 (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row)) : "memory");
}

DEVICE void load_matrices_transposed(u32 (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row)) : "memory");
}

// c[16x8] += a[16x16] * b[16x8]. Lane 4g + t holds, as pairs of neighbours:
//   a: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), paired along the row
//   b: (2t, g), (2t + 8, g), paired down the column
//   c: (g, 2t), (g + 8, 2t), paired along the row
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if TURING
    UNROLL for (int half = 0; half < 2; half++) {
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#else
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF_TYPE "." HALF_TYPE ".f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }

DEVICE float widen_f16(unsigned short value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
}

DEVICE float widen(Half value) { return WINGBEAT_F16 ? widen_f16(value) : float_of(u32(value) << 16); }

// Rounds two values to nearest and packs them.
DEVICE u32 narrow_pair(float low, float high) {
    u32 pair;
#if TURING
    asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
        : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("cvt.rn." HALF_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
    return pair;
}

DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn." HALF_TYPE "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

// Repeats one 16-bit half of a word. In this form it costs nothing as an operand of fma_pair().
template <bool High> DEVICE u32 repeat_half(u32 pair) {
    if (High) asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
    else asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
    return pair;
}

// Computes (a & mask) | set in one instruction. The compiler would take two, one for each constant.
DEVICE u32 and_or(u32 a, u32 mask, u32 set) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(set));
    return result;
}

// Each nibble of `selector` picks one of the eight bytes of `low` and `high`.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }
DEVICE float fast_inverse_root(float x) { return rsqrtf(x); }

// These are accurate for angles within half a turn of zero.
DEVICE float fast_cos(float angle) { return __cosf(angle); }
DEVICE float fast_sin(float angle) { return __sinf(angle); }

DEVICE u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }

#endif
