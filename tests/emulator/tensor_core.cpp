#include "tensor_core.h"

#include <immintrin.h>

#include <algorithm>
#include <cmath>

namespace emulator {
namespace {

typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Words __attribute__((vector_size(32)));
typedef int16_t Halves __attribute__((vector_size(32)));

// Zero has this exponent in every type.
constexpr int LEAST_EXPONENT = -126;
// Within these exponents, no product or scale below leaves the normal range of an f32.
constexpr int ORDINARY_OPERAND = 40;
constexpr int ORDINARY_SUM = 100;

template <class Vector> Vector larger(Vector a, Vector b) { return a > b ? a : b; }
template <class Vector> bool any(Vector mask) { return !_mm256_testz_si256(__m256i(mask), __m256i(mask)); }
Floats power_of_two(Words exponent) { return Floats((exponent + 127) << 23); }

// Eight pairs of operands.
struct Pairs {
    Floats values[2];
    Words exponents;

    // Returns whether all of them are zero or ordinary.
    template <bool F16> bool read(const uint32_t* pairs) {
        constexpr short FRACTION_BITS = F16 ? 10 : 7, BIAS = F16 ? 15 : 127;
        Words words = *reinterpret_cast<const Words*>(pairs);
        if (F16) {
            __m256i sorted = _mm256_packus_epi32(__m256i(words & 0xffff), __m256i(words >> 16 & 0xffff));
            sorted = _mm256_permute4x64_epi64(sorted, 0xd8);
            values[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
            values[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
        } else {
            values[0] = Floats(words << 16), values[1] = Floats(words & ~0xffff);
        }
        Halves size = Halves(words) & 0x7fff, exponent = larger(size >> FRACTION_BITS, Halves{} + 1) - BIAS;
        exponents = Words(size == 0 ? Halves{} + short(LEAST_EXPONENT) : exponent);
        constexpr short LEAST = -ORDINARY_OPERAND, MOST = std::min<short>(ORDINARY_OPERAND, BIAS);
        return !any((size != 0) & ((exponent < LEAST) | (exponent > MOST)));
    }

    int exponent(int pair, int half) const { return Halves(exponents)[2 * pair + half]; }
};

// Adds pairs `first` to `first + Count` of a row's products to one sum, for any values.
template <int Count, int Bits> float add_group(const Pairs& a, const Pairs* b, int first, int column, float c) {
    double terms[2 * Count + 1], plain = terms[2 * Count] = c, total = 0.0;
    int top = c == 0.0f ? LEAST_EXPONENT : std::max(std::ilogb(c), LEAST_EXPONENT);
    for (int k = 0; k < 2 * Count; k++) {
        int pair = first + k / 2;
        plain += terms[k] = double(a.values[k % 2][pair]) * b[pair].values[k % 2][column];
        top = std::max(top, a.exponent(pair, k % 2) + b[pair].exponent(column, k % 2));
    }
    if (!std::isfinite(plain)) return plain;
    double scale = std::ldexp(1.0, Bits - top);
    for (double term : terms) total += std::trunc(term * scale);
    total /= scale;
    float nearest = total;
    bool rounded_up = std::abs(nearest) > std::abs(total) && std::abs(total) < 0x1p128;
    return rounded_up ? std::nextafter(nearest, 0.0f) : nearest;
}

// Does the same for all eight columns of ordinary operands. Returns false if the sums are not
// ordinary, and then leaves them as they were.
template <int Count, int Bits> bool add_groups(const Pairs& a, const Pairs* b, int first, Floats& c) {
    Words own = (Words(c) >> 23 & 255) - 127;
    Halves tops = Halves{} - short(ORDINARY_SUM);
#pragma GCC unroll 8
    for (int pair = first; pair < first + Count; pair++) {
        tops = larger(tops, Halves(Words{} + a.exponents[pair]) + Halves(b[pair].exponents));
    }
    Words top = larger(own, larger(Words(tops) >> 16, Words(tops) << 16 >> 16));
    Floats scale = power_of_two(Bits - top);
    Words sums[2] = {__builtin_convertvector(c * scale, Words), {}};
#pragma GCC unroll 16
    for (int k = 0; k < 2 * Count; k++) {
        int pair = first + k / 2;
        sums[k % 2] += __builtin_convertvector(a.values[k % 2][pair] * b[pair].values[k % 2] * scale, Words);
    }
    Words total = Words(_mm256_add_epi32(__m256i(sums[0]), __m256i(sums[1])));
    Words wrapped = ((total ^ sums[0]) & (total ^ sums[1])) < 0;
    Words size = Words(_mm256_abs_epi32(__m256i(total)));
    if (any(wrapped | ((c != 0.0f) & ((own < -ORDINARY_SUM) | (own > ORDINARY_SUM))))) return false;
    Floats nearest = __builtin_convertvector(size, Floats);
    Words rounded_up = Words(_mm256_sub_epi32(_mm256_cvttps_epi32(nearest), __m256i(size))) > 0;
    c = Floats((Words(nearest) + rounded_up) | (total & INT32_MIN)) * power_of_two(top - Bits);
    return true;
}

template <bool F16, int Count, int Bits> void multiply(MmaOperands& operands) {
    Pairs a[16], b[8];
    bool ordinary = true;
    for (int row = 0; row < 16; row++) ordinary &= a[row].read<F16>(operands.a[row]);
    for (int pair = 0; pair < 8; pair++) ordinary &= b[pair].read<F16>(operands.b[pair]);
    for (int first = 0; first < 8; first += Count) {
        for (int row = 0; row < 16; row++) {
            Floats& c = *reinterpret_cast<Floats*>(operands.c[row]);
            if (ordinary && add_groups<Count, Bits>(a[row], b, first, c)) continue;
            for (int i = 0; i < 8; i++) c[i] = add_group<Count, Bits>(a[row], b, first, i, c[i]);
        }
    }
}

}  // namespace

__thread float sum_error;

void multiply_accumulate(MmaOperands& operands, bool is_f16, int architecture) {
    if (architecture >= 90) is_f16 ? multiply<true, 8, 25>(operands) : multiply<false, 8, 25>(operands);
    else is_f16 ? multiply<true, 4, 24>(operands) : multiply<false, 4, 24>(operands);
    if (sum_error == 0.0f) return;
    for (auto& row : operands.c) {
        for (float& sum : row) sum += sum * sum_error;
    }
}

}  // namespace emulator
