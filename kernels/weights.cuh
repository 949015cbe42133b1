// Packed weights, as packing.rs in crates/cuda writes them.
//
// A matrix is records in the order [block][tile of 16 outputs][step of 64 inputs]. A record is
// two halves of 32 inputs, and each half is the A operands of two `mma`s, lane by lane. Register r
// of lane 4g + t holds output 2g + r % 2 at inputs 8t + 2 * (r / 2) and the next. So the matching
// B operands are 16 consecutive bytes of a row of activations, and neighbouring outputs (a gate
// and its up, a rotary pair) end in one lane. `codes.cuh` has the quantised records.
#pragma once
#include "common.cuh"

constexpr int TILE_OUTPUTS = 16;
constexpr int STEP_INPUTS = 64;

enum Levels { INTEGERS, IQ4, FP8, FP4 };
enum Offsets { NO_OFFSETS, ANY_OFFSETS, ZERO_POINTS };
// The common quantised layouts, for each of which the streaming matmul has a loop of its own.
enum Specialisation { GENERIC, K_QUANT_4, K_QUANT_5, K_QUANT_6, GGUF_Q6_K, ZERO_POINT_4, INT8, GGUF_Q8_0 };

// How a quantised matrix's records are laid out. `Coding` in crates/model explains the terms.
struct Coding {
    int record_bytes;
    int bits;
    int levels;
    // The level that the middle code, 1 << (bits - 1), stands for.
    float centre;
    int offsets;
    // Whether scales and offsets are f32, and not f16.
    int wide;
    // The second half's scales start this much after the first's. It is 0 if they are the same.
    int half_bytes;
    // A half has this many sets of 8-bit sub-scales, from 0 to 2. They start at byte `first_step`.
    int steps;
    int first_step;
};

struct Weights {
    const char* records;
    // These count the tiles and steps of one block.
    int tiles;
    int steps;
    Coding coding;
};

// Loads the operands from 16-bit weights, which have `Pitch` bytes for each `mma`.
template <int Pitch> DEVICE void load_operands(const char* record, int half, int lane, u32 (&a)[2][4]) {
    UNROLL for (int i = 0; i < 2; i++) {
        uint4 pairs = load<uint4>(record + Pitch * (2 * half + i) + 16 * lane);
        a[i][0] = pairs.x, a[i][1] = pairs.y, a[i][2] = pairs.z, a[i][3] = pairs.w;
    }
}

// A format says how to fetch a record and how to unpack it into `mma` operands. These are the defaults.
struct RecordFormat {
    // One warp takes this many of a record's outputs.
    static constexpr int OUTPUTS = TILE_OUTPUTS;
    // This is true where a lane reads only the bytes that it fetched itself.
    static constexpr bool LANE_PRIVATE = false;
    static constexpr bool SPECIALISED = false;

    // The streaming matmul calls this before it unpacks a record's two halves.
    static DEVICE void start_record(const Weights&, const char*, int) {}
};

struct Plain : RecordFormat {
    static constexpr bool LANE_PRIVATE = true;

    static DEVICE int bytes(const Weights&) { return 2048; }

    // One warp starts to copy the record to shared memory, if it is `wanted`.
    static DEVICE void fetch(const Weights&, char* to, const char* from, bool wanted = true) {
        int at = 16 * lane_index();
        to += at, from += at;
        UNROLL for (int start = 0; start < 2048; start += 512) copy_weights_async_if(wanted, to + start, from + start);
    }

    static DEVICE void unpack(const Weights&, const char* record, int half, int lane, u32 (&a)[2][4]) {
        load_operands<512>(record, half, lane, a);
    }
};

// A half tile is eight outputs of a plain record. Sixteen lanes hold it and the others repeat it.
struct HalfTile : Plain {
    static constexpr int OUTPUTS = TILE_OUTPUTS / 2;
    static constexpr bool LANE_PRIVATE = false;
    // A record's last eight outputs start this many bytes after its first eight.
    static constexpr int OFFSET = 256;

    static DEVICE void fetch(const Weights&, char* to, const char* from, bool wanted = true) {
        int lane = lane_index();
        to += 16 * lane, from += lane / 16 * 512 + lane % 16 * 16;
        UNROLL for (int half = 0; half < 2; half++) copy_weights_async_if(wanted, to + 512 * half, from + 1024 * half);
    }

    static DEVICE void unpack(const Weights&, const char* record, int half, int lane, u32 (&a)[2][4]) {
        load_operands<256>(record, half, lane % 16, a);
    }
};

template <class Format> DEVICE const char* first_record(const Weights& w, int block, int tile) {
    return w.records + (u64(block) * w.tiles + tile) * w.steps * Format::bytes(w);
}

// Multiplies one half of a record by the matching 8 inputs of 8 rows.
DEVICE void multiply_half(float (&sums)[4], const u32 (&a)[2][4], uint4 x) {
    mma(sums, a[0], x.x, x.y);
    mma(sums, a[1], x.z, x.w);
}
