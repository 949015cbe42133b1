// What Gated DeltaNet's two kernels share. `DeltaNetSpec` in crates/model has the formula, and
// `States` in crates/device explains states and their journals.
//
// A journal is a ring of tokens' inputs, without their gates, in which a token's place follows from
// its position.
#pragma once
#include "norm.cuh"

constexpr int RING = 32;
constexpr int MOST_SIZE = 128;
constexpr int RECUR_THREADS = 256;

struct Save {
    int state;
    // The state's matrices include the tokens before `start`. Its journal has those from there to `end`.
    int start;
    int end;
};

struct Recurrence {
    // The segment has the positions from `position` to `end`, from this row on.
    int row;
    int position;
    int end;
    int state;
    int settled;
    // Its saves start this many words into the step buffer.
    int first_save;
    int saves;
};

struct Recur {
    // Its second word says where the number of recurrences is. They follow that.
    const int* step_buffer;
    const Half* input;
    Half* output;
    // This is indexed by [state][value head][eight dimensions of a key][value][half of the eight].
    float4* matrices;
    // This is indexed by [state][place in the ring][column].
    Half* journals;
    const float* convolution;
    const float* rates;
    const float* step_biases;
    Norm norm;
    int input_stride;
    int output_stride;
    int key_heads;
    int value_heads;
    int key_size;
    int value_size;
    int taps;
    int is_tiled;

    DEVICE int key_width() const { return key_heads * key_size; }
    DEVICE int value_width() const { return value_heads * value_size; }
    DEVICE int convolved_width() const { return 2 * key_width() + value_width(); }
    DEVICE int journal_width() const { return convolved_width() + 2 * value_heads; }

    DEVICE int segments() const { return step_buffer[step_buffer[1]]; }
    DEVICE const Recurrence& segment(int index) const {
        return reinterpret_cast<const Recurrence*>(step_buffer + step_buffer[1] + 1)[index];
    }
    DEVICE const Save& save(const Recurrence& own, int index) const {
        return reinterpret_cast<const Save*>(step_buffer + own.first_save)[index];
    }

    DEVICE Half* journal(int state, int position) const {
        return journals + (u64(state) * RING + u32(position) % RING) * journal_width();
    }

    // A token's inputs after its gates, from the journal or from the segment's own rows.
    DEVICE const Half* inputs(const Recurrence& own, int position) const {
        if (position < own.position) return journal(own.state, position);
        return input + u64(own.row + position - own.position) * input_stride + value_width();
    }
};
