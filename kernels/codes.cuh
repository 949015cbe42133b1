// Quantised records, which become 16-bit operands in registers. One layout serves every format.
//
// A record is its codes, its scales and offsets, and its steps. Each of the last two is lines of one
// number for each output: the scales and then any offsets, for each run of inputs that has its own.
#pragma once
#include "weights.cuh"

// weight = (code - the middle code - zero) * scale + offset, for a lane's two outputs.
struct Lines {
    float scale[2];
    float offset[2];
    float zero[2];
};

// Takes the `f16` in the top bits. Its exponent's bias is 112 less than a float's.
DEVICE float widen_top_f16(u32 bits) { return float_of(u32(int(bits) >> 3) & 0x8fffe000) * 0x1p112f; }

DEVICE Lines read_lines(const Coding& c, const char* record, int half, int lane) {
    float factors[2][2] = {};
    const char* own = record + 128 * c.bits + half * c.half_bytes;
    int kept = c.offsets == NO_OFFSETS ? 1 : 2;
    const char* steps = record + c.first_step + 16 * kept * (c.steps == 2 ? 2 * half + lane % 4 / 2 : half);
    UNROLL for (int which = 0; which < 2; which++) {
        if (which == kept) break;
        float (&two)[2] = factors[which];
        if (c.wide) {
            float2 pair = load<float2>(own + 64 * which + 8 * (lane / 4));
            two[0] = pair.x, two[1] = pair.y;
        } else {
            u32 pair = load<u32>(own + 32 * which + 4 * (lane / 4));
            two[0] = widen_top_f16(pair << 16), two[1] = widen_top_f16(pair);
        }
        if (c.steps) {
            u32 pair = load<unsigned short>(steps + 16 * which + 2 * (lane / 4));
            two[0] *= float(int(pair << 24) >> 24), two[1] *= float(int(pair << 16) >> 24);
        }
    }
    // Counting from the middle keeps the offset small, and so its rounding.
    Lines lines;
    bool is_zero_point = c.offsets == ZERO_POINTS;
    UNROLL for (int i = 0; i < 2; i++) {
        lines.scale[i] = factors[0][i];
        lines.offset[i] = fmaf(c.centre, factors[0][i], is_zero_point ? 0.0f : factors[1][i]);
        lines.zero[i] = is_zero_point ? factors[1][i] : 0.0f;
    }
    return lines;
}

struct Coded {
    static constexpr int OUTPUTS = TILE_OUTPUTS;
    static constexpr bool LANE_PRIVATE = false;

    static DEVICE int bytes(const Weights& w) { return w.coding.record_bytes; }

    // The largest record has 1,408 bytes.
    static DEVICE void fetch(const Weights& w, char* to, const char* from) {
        int at = 16 * lane_index();
        to += at, from += at;
        if (at < bytes(w)) copy_weights_async(to, from);
        if (512 + at < bytes(w)) copy_weights_async(to + 512, from + 512);
        if (1024 + at < bytes(w)) copy_weights_async(to + 1024, from + 1024);
    }
};

// Integers of 2 to 6 bits, cut into planes of 4, 2 and 1 bits. A plane has a line of one word for
// each lane for each of its bits, and a word's two halves hold the two codes of a register.
struct Planes : Coded {
    // BASE is the 16-bit power of two whose last bit is worth 1. Both words hold their number twice.
    static constexpr float BASE = WINGBEAT_F16 ? 1024.0f : 128.0f;
    static constexpr u32 BASES = WINGBEAT_F16 ? 0x64006400 : 0x43004300;
    static constexpr u32 ONES = WINGBEAT_F16 ? 0x3c003c00 : 0x3f803f80;

    template <int Size> static DEVICE void add_plane(int bits, const char* words, int half, u32 (&codes)[8]) {
        if (!(bits & Size)) return;
        int low = bits & 7 & ~(2 * Size - 1);
        UNROLL for (int r = 0; r < 8; r++) {
            int bit = Size * (8 * half + r);
            u32 word = load<u32>(words + 128 * (low + bit / 16));
            codes[r] |= (word >> bit % 16 & 0x00010001 * ((1 << Size) - 1)) << low;
        }
    }

    static DEVICE void unpack(const Weights& w, const char* record, int half, int lane, u32 (&a)[2][4]) {
        u32 codes[8];
        UNROLL for (int r = 0; r < 8; r++) codes[r] = BASES;
        add_plane<4>(w.coding.bits, record + 4 * lane, half, codes);
        add_plane<2>(w.coding.bits, record + 4 * lane, half, codes);
        add_plane<1>(w.coding.bits, record + 4 * lane, half, codes);
        Lines lines = read_lines(w.coding, record, half, lane);
        auto twice = [](float value) { return narrow_pair(value, value); };
        UNROLL for (int i = 0; i < 2; i++) {
            u32 bias = twice(-BASE - float(1 << (w.coding.bits - 1)) - lines.zero[i]);
            u32 scale = twice(lines.scale[i]), offset = twice(lines.offset[i]);
            UNROLL for (int r = i; r < 8; r += 2) {
                a[r / 4][r % 4] = fma_pair(fma_pair(codes[r], ONES, bias), scale, offset);
            }
        }
    }
};

// Levels that take a byte, in the order of the registers. IQ4 and FP4 keep four bits of each, for a table.
struct Bytes : Coded {
    // Gives 128 more than the levels of the low four codes.
    static DEVICE u32 look_up(const Weights& w, u32 codes) {
        bool fp4 = w.coding.levels == FP4;
        u32 low = pick_bytes(fp4 ? 0x7c7a7874 : 0x3f2d1801, fp4 ? 0x807f7e7d : 0x766a5d4f, codes & 0x7777);
        u32 high = pick_bytes(fp4 ? 0x83828180 : 0xa6998d81, fp4 ? 0x8c888684 : 0xf1d9c5b5, codes & 0x7777);
        return pick_bytes(low, high, 0x3210 | (codes & 0x8888) >> 1);
    }

    static DEVICE void unpack(const Weights& w, const char* record, int half, int lane, u32 (&a)[2][4]) {
        uint4 codes;
        if (w.coding.bits == 4) {
            uint2 own = load<uint2>(record + 256 * half + 8 * lane);
            codes = {look_up(w, own.x), look_up(w, own.x >> 16), look_up(w, own.y), look_up(w, own.y >> 16)};
        } else {
            codes = load<uint4>(record + 512 * half + 16 * lane);
        }
        u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
        Lines lines = read_lines(w.coding, record, half, lane);
        auto fill = [&](auto level) {
            UNROLL for (int r = 0; r < 8; r++) {
                int i = r % 2;
                auto weight = [&](u32 byte) { return fmaf(level(words[r / 2], byte, i), lines.scale[i], lines.offset[i]); };
                a[r / 4][r % 4] = narrow_pair(weight(2 * i), weight(2 * i + 1));
            }
        };
        if (w.coding.levels == FP8) {
            // Its exponent's bias is 120 less than a float's.
            fill([](u32 word, u32 byte, int) {
                return float_of(u32(int(word << (24 - 8 * byte)) >> 4) & 0x87f00000) * 0x1p120f;
            });
        } else {
            // A byte in the low bits of 2^23 is that much above it, which spares a conversion.
            fill([&](u32 word, u32 byte, int i) {
                return float_of(pick_bytes(word, 0x4b000000, 0x7650 + byte)) - (8388736.0f + lines.zero[i]);
            });
        }
    }
};
