// Packed weights, as src/device/cuda/packing.rs writes them.
//
// A matrix is records in the order [block][tile of 16 outputs][step of 64 inputs]. A record is
// two halves of 32 inputs, and each half is the A operands of two `mma`s, lane by lane. Register r
// of lane 4g + t holds output 2g + r % 2 at inputs 8t + 2 * (r / 2) and the next. So the matching
// B operands are 16 consecutive bytes of a row of activations, and neighbouring outputs (a gate
// and its up, a rotary pair) end in one lane. Quantised records end with 4 bytes for each output.
#pragma once
#include "common.cuh"

constexpr int TILE_OUTPUTS = 16;
constexpr int STEP_INPUTS = 64;

struct Weights {
    const char* records;
    // These count the tiles and steps of one block.
    int tiles;
    int steps;
};

template <int Bytes> struct Record {
    static constexpr int BYTES = Bytes;
    // One warp takes this many of a record's outputs.
    static constexpr int OUTPUTS = TILE_OUTPUTS;
    static constexpr int FETCHED_BYTES = Bytes;
    // This is true where a lane reads only the bytes that it fetched itself.
    static constexpr bool LANE_PRIVATE = false;

    // One warp starts to copy the record to shared memory.
    static DEVICE void fetch(char* to, const char* from) {
        constexpr int CODES = Bytes / 512 * 512;
        int at = 16 * lane_index();
        to += at, from += at;
        UNROLL for (int start = 0; start < CODES; start += 512) copy_weights_async(to + start, from + start);
        if (CODES < Bytes && CODES + at < Bytes) copy_weights_async(to + CODES, from + CODES);
    }
};

// Loads the operands from 16-bit weights, which have `Pitch` bytes for each `mma`.
template <int Pitch> DEVICE void load_operands(const char* record, int half, int lane, u32 (&a)[2][4]) {
    UNROLL for (int i = 0; i < 2; i++) {
        uint4 pairs = load<uint4>(record + Pitch * (2 * half + i) + 16 * lane);
        a[i][0] = pairs.x, a[i][1] = pairs.y, a[i][2] = pairs.z, a[i][3] = pairs.w;
    }
}

struct Plain : Record<2048> {
    static constexpr bool LANE_PRIVATE = true;

    static DEVICE void unpack(const char* record, int half, int lane, u32 (&a)[2][4]) {
        load_operands<512>(record, half, lane, a);
    }
};

// A half tile is eight outputs of a plain record. Sixteen lanes hold it and the others repeat it.
struct HalfTile : Record<Plain::BYTES> {
    static constexpr int OUTPUTS = TILE_OUTPUTS / 2;
    static constexpr int FETCHED_BYTES = BYTES / 2;
    // A record's last eight outputs start this many bytes after its first eight.
    static constexpr int OFFSET = 256;

    static DEVICE void fetch(char* to, const char* from) {
        int lane = lane_index();
        to += 16 * lane, from += lane / 16 * 512 + lane % 16 * 16;
        UNROLL for (int half = 0; half < 2; half++) copy_weights_async(to + 512 * half, from + 1024 * half);
    }

    static DEVICE void unpack(const char* record, int half, int lane, u32 (&a)[2][4]) {
        load_operands<256>(record, half, lane % 16, a);
    }
};

// weight = (code - 128) * scale, with an f32 scale.
struct Int8 : Record<1024 + 64> {
    static DEVICE void unpack(const char* record, int half, int lane, u32 (&a)[2][4]) {
        uint4 codes = load<uint4>(record + 512 * half + 16 * lane);
        float2 scales = load<float2>(record + 1024 + 8 * (lane / 4));
        u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
        UNROLL for (int r = 0; r < 8; r++) {
            // A byte in the low bits of 2^23 is that much above it, which spares a conversion.
            auto weight = [&](u32 byte) {
                float code = float_of(pick_bytes(words[r / 2], 0x4b000000, 0x7650 + byte));
                return (code - 8388736.0f) * (r % 2 ? scales.y : scales.x);
            };
            a[r / 4][r % 4] = narrow_pair(weight(2 * (r % 2)), weight(2 * (r % 2) + 1));
        }
    }
};

// weight = code * scale + offset, both in the 16-bit type.
struct Int4 : Record<512 + 64> {
    // Each holds a 16-bit number twice. BASE is the power of two whose last bit is worth 1.
    static constexpr u32 BASE = WINGBEAT_F16 ? 0x64006400 : 0x43004300;
    static constexpr u32 ONE = WINGBEAT_F16 ? 0x3c003c00 : 0x3f803f80;

    static DEVICE void unpack(const char* record, int half, int lane, u32 (&a)[2][4]) {
        uint2 codes = load<uint2>(record + 256 * half + 8 * lane);
        uint2 ranges = load<uint2>(record + 512 + 8 * (lane / 4));
        UNROLL for (int r = 0; r < 8; r++) {
            u32 nibbles = (r / 4 ? codes.y : codes.x) >> 4 * (r % 4) & 0x000f000f;
            u32 code = fma_pair(nibbles | BASE, ONE, BASE | 0x80008000);
            u32 range = r % 2 ? ranges.y : ranges.x;
            a[r / 4][r % 4] =
                fma_pair(code, pick_bytes(range, 0, 0x1010), pick_bytes(range, 0, 0x3232));
        }
    }
};

template <class Format> DEVICE const char* first_record(const Weights& w, int block, int tile) {
    return w.records + (u64(block) * w.tiles + tile) * w.steps * Format::BYTES;
}

// Multiplies one half of a record by the matching 8 inputs of 8 rows.
DEVICE void multiply_half(float (&sums)[4], const u32 (&a)[2][4], uint4 x) {
    mma(sums, a[0], x.x, x.y);
    mma(sums, a[1], x.z, x.w);
}
