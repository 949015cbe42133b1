// Quantised records, which become 16-bit operands in registers. One layout serves every format.
//
// A record holds its codes, then its scales and offsets, and then any 8-bit sub-scales that multiply
// those. The last two parts are arrays with a number for each of the 16 outputs: one for the scales and
// then one for any offsets, repeated for each group of inputs that has its own.
#pragma once
#include "weights.cuh"

// weight = (code - the middle code - zero) * scale + offset, for a lane's two outputs.
struct Scaling {
    float scale[2];
    float offset[2];
    float zero[2];
};

DEVICE Scaling read_scaling(const Coding& c, const char* record, int half, int lane) {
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
            two[0] = widen_f16(pair), two[1] = widen_f16(pair >> 16);
        }
        if (c.steps) {
            u32 pair = load<unsigned short>(steps + 16 * which + 2 * (lane / 4));
            two[0] *= float(static_cast<signed char>(pair)), two[1] *= float(static_cast<signed char>(pair >> 8));
        }
    }
    // Counting from the middle keeps the offset small, and so its rounding.
    Scaling scaling;
    bool is_zero_point = c.offsets == ZERO_POINTS;
    UNROLL for (int i = 0; i < 2; i++) {
        scaling.scale[i] = factors[0][i];
        scaling.offset[i] = fmaf(c.centre, factors[0][i], is_zero_point ? 0.0f : factors[1][i]);
        scaling.zero[i] = is_zero_point ? factors[1][i] : 0.0f;
    }
    return scaling;
}

struct Coded : RecordFormat {
    static DEVICE int bytes(const Weights& w) { return w.coding.record_bytes; }

    // The largest record has 1,408 bytes.
    static DEVICE void fetch(const Weights& w, char* to, const char* from, bool wanted = true) {
        int at = 16 * lane_index();
        to += at, from += at;
        copy_weights_async_if(wanted && at < bytes(w), to, from);
        if (bytes(w) > 512) copy_weights_async_if(wanted && 512 + at < bytes(w), to + 512, from + 512);
        if (bytes(w) > 1024) copy_weights_async_if(wanted && 1024 + at < bytes(w), to + 1024, from + 1024);
    }
};

// Integers of 2 to 6 bits, cut into bit planes of 4, 2 and 1 bits. A plane of n bits has n words for
// each lane, and a word's two halves hold the two codes of an operand register.
struct Planes : Coded {
    // BASE is the 16-bit float whose last bit is worth 1, so that OR-ing a code into it gives BASE + code.
    // BASES and ONES hold their number in both halves.
    static constexpr float BASE = WINGBEAT_F16 ? 1024.0f : 128.0f;
    static constexpr u32 BASES = WINGBEAT_F16 ? 0x64006400 : 0x43004300;
    static constexpr u32 ONES = WINGBEAT_F16 ? 0x3c003c00 : 0x3f803f80;

    template <int Size> static DEVICE void add_plane(int bits, const char* words, int half, u32 (&codes)[8]) {
        if (!(bits & Size)) return;
        int low = bits & 7 & ~(2 * Size - 1);
        UNROLL for (int r = 0; r < 8; r++) {
            int bit = Size * (8 * half + r);
            u32 word = load<u32>(words + 128 * (low + bit / 16));
            u32 moved = bit % 16 >= low ? word >> (bit % 16 - low) : word << (low - bit % 16);
            codes[r] = and_or(moved, 0x00010001 * ((1 << Size) - 1) << low, codes[r]);
        }
    }

    static DEVICE void read_codes(int bits, const char* record, int half, int lane, u32 (&codes)[8]) {
        UNROLL for (int r = 0; r < 8; r++) codes[r] = BASES;
        add_plane<4>(bits, record + 4 * lane, half, codes);
        add_plane<2>(bits, record + 4 * lane, half, codes);
        add_plane<1>(bits, record + 4 * lane, half, codes);
    }

    static DEVICE u32 twice(float value) { return narrow_pair(value, value); }

    // Computes (code + bias) * scale + offset for output `i` of the lane's two. Each word holds its number twice.
    static DEVICE void dequantise(const u32 (&codes)[8], int i, u32 bias, u32 scale, u32 offset, u32 (&a)[2][4]) {
        UNROLL for (int r = i; r < 8; r += 2) a[r / 4][r % 4] = fma_pair(fma_pair(codes[r], ONES, bias), scale, offset);
    }

    static DEVICE void unpack(const Weights& w, const char* record, int half, int lane, u32 (&a)[2][4]) {
        u32 codes[8];
        read_codes(w.coding.bits, record, half, lane, codes);
        Scaling scaling = read_scaling(w.coding, record, half, lane);
        UNROLL for (int i = 0; i < 2; i++) {
            u32 bias = twice(-BASE - float(1 << (w.coding.bits - 1)) - scaling.zero[i]);
            dequantise(codes, i, bias, twice(scaling.scale[i]), twice(scaling.offset[i]), a);
        }
    }
};

// `Planes` with a scale and an offset for the record, and a sub-scale of each for either half, as in
// GGUF's Q4_K. Four lanes need the same four products (two halves of two outputs), so each computes
// one in start_record(), and they exchange them. The whole warp must call `unpack` together.
struct KQuantPlanes : Planes {
    // This holds a scale and an offset.
    u32 own;

    DEVICE void start_record(const Weights& w, const char* record, int lane) {
        const Coding& c = w.coding;
        int output = lane / 4 * 2 + lane % 2;
        auto factor = [&](int which) {
            return widen_f16(load<unsigned short>(record + 128 * c.bits + 32 * which + 2 * output)) *
                   float(load<signed char>(record + c.first_step + 32 * (lane % 4 / 2) + 16 * which + output));
        };
        float scale = factor(0);
        own = narrow_pair(scale, fmaf(c.centre, scale, factor(1)));
    }

    DEVICE void unpack(const Weights& w, const char* record, int half, int lane, u32 (&a)[2][4]) const {
        // The bias is -(BASE + the middle code).
        u32 codes[8], bias = 0x80008000 | BASES | 0x00010001 << (w.coding.bits - 1);
        read_codes(w.coding.bits, record, half, lane, codes);
        UNROLL for (int i = 0; i < 2; i++) {
            u32 both = bits_of(from_quad(float_of(own), 2 * half + i));
            dequantise(codes, i, bias, repeat_half<false>(both), repeat_half<true>(both), a);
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
        Scaling scaling = read_scaling(w.coding, record, half, lane);
        auto fill = [&](auto level) {
            UNROLL for (int r = 0; r < 8; r++) {
                int i = r % 2;
                auto weight = [&](u32 byte) {
                    return fmaf(level(words[r / 2], byte, i), scaling.scale[i], scaling.offset[i]);
                };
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
                return float_of(pick_bytes(word, 0x4b000000, 0x7650 + byte)) - (8388736.0f + scaling.zero[i]);
            });
        }
    }
};

// `Format` for one quantised layout that is known at compile time, so that a loop over its records
// tests nothing. The arithmetic, and so every bit of the result, is that of `Format`.
template <class Format, int Bits, int Offsets, int Steps, bool HalvesShareScales> struct Specialised : Format {
    static constexpr bool SPECIALISED = true;

    static DEVICE Weights with_constants(Weights w) {
        constexpr int FACTORS = Offsets == NO_OFFSETS ? 1 : 2, FACTOR_BYTES = 2 * TILE_OUTPUTS * FACTORS;
        Coding& c = w.coding;
        c.bits = Bits, c.levels = INTEGERS, c.offsets = Offsets, c.wide = false, c.steps = Steps;
        c.half_bytes = HalvesShareScales ? 0 : FACTOR_BYTES;
        c.first_step = 128 * Bits + c.half_bytes + FACTOR_BYTES;
        c.record_bytes = c.first_step + 2 * TILE_OUTPUTS * Steps * FACTORS;
        return w;
    }

    static DEVICE int bytes(const Weights& w) { return Format::bytes(with_constants(w)); }
    static DEVICE void fetch(const Weights& w, char* to, const char* from, bool wanted) {
        Format::fetch(with_constants(w), to, from, wanted);
    }

    DEVICE void start_record(const Weights& w, const char* record, int lane) {
        Format::start_record(with_constants(w), record, lane);
    }

    DEVICE void unpack(const Weights& w, const char* record, int half, int lane, u32 (&a)[2][4]) const {
        Format::unpack(with_constants(w), record, half, lane, a);
    }
};

// Calls `use` with a value of the format that `specialisation` names, which is `Format` itself for GENERIC.
template <class Format, class Use> DEVICE void specialise(Format format, int, Use use) { use(format); }

template <class Use> DEVICE void specialise(Planes format, int specialisation, Use use) {
    switch (specialisation) {
        case K_QUANT_4: return use(Specialised<KQuantPlanes, 4, ANY_OFFSETS, 1, true>());
        case K_QUANT_5: return use(Specialised<KQuantPlanes, 5, ANY_OFFSETS, 1, true>());
        case K_QUANT_6: return use(Specialised<KQuantPlanes, 6, ANY_OFFSETS, 1, true>());
        case GGUF_Q6_K: return use(Specialised<Planes, 6, NO_OFFSETS, 2, true>());
        case ZERO_POINT_4: return use(Specialised<Planes, 4, ZERO_POINTS, 0, true>());
        default: return use(format);
    }
}

template <class Use> DEVICE void specialise(Bytes format, int specialisation, Use use) {
    switch (specialisation) {
        case INT8: return use(Specialised<Bytes, 8, NO_OFFSETS, 0, true>());
        case GGUF_Q8_0: return use(Specialised<Bytes, 8, NO_OFFSETS, 0, false>());
        default: return use(format);
    }
}
