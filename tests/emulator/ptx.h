// The twin of kernels/ptx.cuh, and the little of CUDA's own vocabulary that the kernels use.
#define WINGBEAT_PTX
#include <immintrin.h>
#include <math.h>

#include <algorithm>
#include <cstring>

#include "counts.h"
#include "machine.h"
#include "ordering.h"
#include "tensor_core.h"

// One build serves every architecture. A copy that is late is as lawful on Turing as on the others.
#define TURING 0
#define DEVICE inline
#define UNROLL
#define UNROLL_4
#define NO_UNROLL
#define threadIdx (emulator::current->index)
#define blockIdx (emulator::current->block->index)
#define blockDim (emulator::current->block->size)
#define gridDim (emulator::current->block->launch->grid)

#define KERNEL(name, Arguments, threads, blocks, ...)                                            \
    const emulator::Kernel name##_kernel = {                                                     \
        WINGBEAT_F16 ? #name "_f16" : #name "_bf16", sizeof(Arguments), threads,                 \
        [](const void* arguments) { __VA_ARGS__(*static_cast<const Arguments*>(arguments)); },   \
        [](void* arguments) { __builtin_clear_padding(static_cast<Arguments*>(arguments)); }};   \
    const bool name##_listed = (emulator::kernels().push_back(&name##_kernel), true);

// Each 16-bit type has its own copy of everything.
namespace twin {
namespace {

using emulator::Site;
using std::max;
using std::min;
using u32 = unsigned;
using u64 = unsigned long long;
using Half = unsigned short;

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE float widen_f16(unsigned short value) { return _cvtsh_ss(value); }
DEVICE float widen(Half value) { return WINGBEAT_F16 ? widen_f16(value) : float_of(u32(value) << 16); }

DEVICE u32 narrow_pair(float low, float high) {
    auto narrow = [](float value) -> u32 {
        if (isnan(value)) return 0x7fff;
        if (WINGBEAT_F16) return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
        return (bits_of(value) + 0x7fff + (bits_of(value) >> 16 & 1)) >> 16;
    };
    return narrow(low) | narrow(high) << 16;
}

DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
    auto part = [&](int shift) { return fmaf(widen(a >> shift), widen(b >> shift), widen(c >> shift)); };
    return narrow_pair(part(0), part(16));
}

template <bool High> DEVICE u32 repeat_half(u32 pair) { return 0x00010001 * (High ? pair >> 16 : pair & 0xffff); }
DEVICE u32 and_or(u32 a, u32 mask, u32 set) { return (a & mask) | set; }

DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    u32 picked = 0;
    for (int i = 0; i < 4; i++) picked |= ((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}

DEVICE float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }
DEVICE float fast_divide(float a, float b) { return a * (1.0f / b); }
DEVICE float fast_inverse_root(float x) { return 1.0f / sqrtf(x); }
DEVICE u64 multiply_high(u64 a, u64 b) { return __uint128_t(a) * b >> 64; }

DEVICE float small_angle(float angle) {
    if (fabsf(angle) > 3.3f) emulator::fail("an angle is too large for the fast sine");
    return angle;
}
DEVICE float fast_cos(float angle) { return cosf(small_angle(angle)); }
DEVICE float fast_sin(float angle) { return sinf(small_angle(angle)); }

DEVICE char* shared_memory() { return emulator::current->block->shared; }
DEVICE void sync_block() { emulator::join_block(); }
DEVICE void sync_warp() { emulator::join_warp([](void* const*) {}, nullptr); }
DEVICE void fence() { emulator::ordering->fence(); }
DEVICE u32 opaque(u32 value) { return value; }
DEVICE void let_next_start() {}
DEVICE void wait_for_inputs() { emulator::current->inputs_ready = true; }

DEVICE u32 atomic_add(u32* counter, u32 amount) {
    if (!emulator::is_shared(counter)) emulator::ordering->atomic();
    return (*counter += amount) - amount;
}

DEVICE void note_access(Site site, emulator::Access access, const void* address, unsigned size, bool fresh = false) {
    if (uintptr_t(address) % size) emulator::fail("an access is misaligned");
    if (access != emulator::READ_WEIGHTS && !emulator::is_shared(address)) {
        if (!emulator::current->inputs_ready) emulator::fail("an access comes before wait_for_inputs()");
        if (access == emulator::WRITE) emulator::ordering->write(address, size);
        else emulator::ordering->read(address, size, fresh);
    }
    if (emulator::counting) emulator::counting->record(site, access, address, size);
}

template <class T> DEVICE T load(const void* from, Site site = Site::here()) {
    note_access(site, emulator::READ, from, sizeof(T));
    return *static_cast<const T*>(from);
}

template <class T> DEVICE T load_fresh(const void* from, Site site = Site::here()) {
    note_access(site, emulator::READ, from, sizeof(T), true);
    return *static_cast<const T*>(from);
}

template <class T> DEVICE void store(void* to, T value, Site site = Site::here()) {
    note_access(site, emulator::WRITE, to, sizeof(T));
    *static_cast<T*>(to) = value;
}

// The destination reads as NaN until the wait that covers the copy.
DEVICE void start_copy(void* to, const void* from, emulator::Access access, Site site) {
    if (!emulator::is_shared(to) || emulator::is_shared(from)) emulator::fail("a copy is not from global to shared");
    if (from) note_access(site, access, from, 16);
    store(to, uint4{~0u, ~0u, ~0u, ~0u}, site);
    emulator::current->copies.push_back({to, from, emulator::current->committed_groups});
}

DEVICE void copy_async_or_zero(void* to, const void* from, bool valid, Site site = Site::here()) {
    start_copy(to, valid ? from : nullptr, emulator::READ, site);
}

DEVICE void copy_cached_async_if(bool wanted, void* to, const void* from, Site site = Site::here()) {
    if (wanted) start_copy(to, from, emulator::READ, site);
}

DEVICE void copy_weights_async_if(bool wanted, void* to, const void* from, Site site = Site::here()) {
    if (wanted) start_copy(to, from, emulator::READ_WEIGHTS, site);
}

DEVICE void prefetch(const void* line) {
    *static_cast<const volatile char*>(line);
    if (emulator::counting) emulator::counting->add_to_kernel("prefetched_bytes", 128);
}

DEVICE void commit_copies() { emulator::current->committed_groups++; }

template <int Pending> DEVICE void wait_for_copies() {
    auto& copies = emulator::current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && emulator::current->committed_groups - copy->group > Pending; ++copy) {
        *static_cast<uint4*>(copy->to) = copy->from ? *static_cast<const uint4*>(copy->from) : uint4{};
    }
    copies.erase(copies.begin(), copy);
}

// Waits for the whole warp, and has `Operands::compute` run once on all of its lanes' operands.
template <class Operands> DEVICE void as_warp(Operands& own) {
    emulator::join_warp([](void* const* lanes) { Operands::compute(reinterpret_cast<Operands* const*>(lanes)); }, &own);
}

struct Shuffle {
    u32 value;
    u32 source;
    u32 result;

    static void compute(Shuffle* const* lanes) {
        for (int i = 0; i < 32; i++) lanes[i]->result = lanes[lanes[i]->source]->value;
    }
};

DEVICE u32 shuffle(u32 value, u32 source) {
    Shuffle own = {value, source, 0};
    as_warp(own);
    return own.result;
}

DEVICE int uniform(int value) { return shuffle(value, 0); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return shuffle(value, threadIdx.x % 32 ^ mask); }
DEVICE float from_quad(float value, int lane) {
    return float_of(shuffle(bits_of(value), threadIdx.x % 32 / 4 * 4 + lane));
}

template <bool Transposed> struct LoadMatrices {
    u32* out;
    const Half* row;

    static void compute(LoadMatrices* const* lanes) {
        for (int lane = 0; lane < 32; lane++) {
            for (int matrix = 0; matrix < 4; matrix++) {
                auto element = [&](int along) -> u32 {
                    int across = lane / 4;
                    return Transposed ? lanes[8 * matrix + along]->row[across] : lanes[8 * matrix + across]->row[along];
                };
                lanes[lane]->out[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
            }
        }
    }

    static void run(u32* out, const void* row, Site site) {
        if (!emulator::is_shared(row)) emulator::fail("ldmatrix is outside shared memory");
        note_access(site, emulator::READ, row, 16);
        LoadMatrices own = {out, static_cast<const Half*>(row)};
        as_warp(own);
    }
};

DEVICE void load_matrices(u32 (&out)[4], const void* row, Site site = Site::here()) {
    LoadMatrices<false>::run(out, row, site);
}

DEVICE void load_matrices_transposed(u32 (&out)[4], const void* row, Site site = Site::here()) {
    LoadMatrices<true>::run(out, row, site);
}

struct Mma {
    float* c;
    const u32* a;
    u32 b[2];
    int architecture;

    // The sanitizer would spend most of a run here, on operands that are registers.
    __attribute__((no_sanitize_address)) static void compute(Mma* const* lanes) {
        emulator::MmaOperands all;
        for (int lane = 0; lane < 32; lane++) {
            int g = lane / 4, t = lane % 4;
            const Mma& own = *lanes[lane];
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                all.a[g + i % 2 * 8][t + i / 2 * 4] = own.a[i];
                all.c[g + i / 2 * 8][2 * t + i % 2] = own.c[i];
            }
            all.b[t][g] = own.b[0], all.b[t + 4][g] = own.b[1];
        }
        emulator::multiply_accumulate(all, WINGBEAT_F16, lanes[0]->architecture);
        for (int lane = 0; lane < 32; lane++) {
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) lanes[lane]->c[i] = all.c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
        }
    }
};

DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    Mma own = {c, a, {b0, b1}, emulator::architecture};
    as_warp(own);
}

}  // namespace
}  // namespace twin
