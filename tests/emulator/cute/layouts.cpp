// Checks the emulator's `mma` and `ldmatrix` against the layouts in NVIDIA's CuTe. A layout that
// the kernels and the emulator both misread would pass every other test.
#include <cute/tensor.hpp>

#include "../ptx.h"

namespace twin {
namespace {

using Atom = cute::MMA_Traits<std::conditional_t<WINGBEAT_F16, cute::SM80_16x8x16_F32F16F16F32_TN,
                                                 cute::SM80_16x8x16_F32BF16BF16F32_TN>>;

// Small integers, so that every product and sum is exact.
template <int Count> std::vector<float> random_values() {
    std::vector<float> values(Count);
    for (float& value : values) value = rand() % 17 - 8;
    return values;
}

int wrong_products() {
    // Each is stored with its first index running fastest: [m, k], [n, k] and [m, n].
    auto a = random_values<16 * 16>(), b = random_values<8 * 16>(), c = random_values<16 * 8>();
    u32 a_registers[32][4];
    float c_registers[32][4];
    Mma operands[32], *lanes[32];
    for (int lane = 0; lane < 32; lane++) {
        auto pair = [lane](auto& values, auto layout, int i) {
            return narrow_pair(values[layout(lane, 2 * i)], values[layout(lane, 2 * i + 1)]);
        };
        for (int i = 0; i < 4; i++) {
            a_registers[lane][i] = pair(a, Atom::ALayout(), i);
            c_registers[lane][i] = c[Atom::CLayout()(lane, i)];
        }
        u32 b0 = pair(b, Atom::BLayout(), 0), b1 = pair(b, Atom::BLayout(), 1);
        operands[lane] = {c_registers[lane], a_registers[lane], {b0, b1}, 90};
        lanes[lane] = &operands[lane];
    }
    Mma::compute(lanes);
    int wrong = 0;
    for (int i = 0; i < 128; i++) {
        int at = Atom::CLayout()(i / 4, i % 4);
        for (int k = 0; k < 16; k++) c[at] += a[at % 16 + 16 * k] * b[at / 16 + 8 * k];
        wrong += c_registers[i / 4][i % 4] != c[at];
    }
    return wrong;
}

// CuTe maps each lane's bits, before and after, to one numbering.
template <bool Transposed, class Instruction> int wrong_loads() {
    using Traits = cute::Copy_Traits<Instruction>;
    Half rows[32][8];
    u32 out[32][4];
    LoadMatrices<Transposed> operands[32], *lanes[32];
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 8; i++) rows[lane][i] = typename Traits::SrcLayout()(lane, 16 * i);
        operands[lane] = {out[lane], rows[lane]};
        lanes[lane] = &operands[lane];
    }
    LoadMatrices<Transposed>::compute(lanes);
    int wrong = 0;
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 8; i++) {
            wrong += Half(out[lane][i / 2] >> i % 2 * 16) != typename Traits::DstLayout()(lane, 16 * i);
        }
    }
    return wrong;
}

}  // namespace
}  // namespace twin

int main() {
    int products = twin::wrong_products(), loads = twin::wrong_loads<false, cute::SM75_U32x4_LDSM_N>();
    int transposed = twin::wrong_loads<true, cute::SM75_U16x8_LDSM_T>();
    printf("against CuTe's layouts, %d products, %d loads and %d transposed loads are wrong\n",
           products, loads, transposed);
    return products + loads + transposed > 0;
}
