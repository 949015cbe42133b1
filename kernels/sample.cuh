// What the sampler's two launches share. The grid is [sample][slice of the vocabulary], and the
// number of slices changes no result.
#pragma once
#include "selection.cuh"

constexpr int MAX_TOP = 128;
// The number of slices is a power of two up to this.
constexpr int MOST_SLICES = SELECT_WARPS;

enum Pick { GIVEN, BEST, DRAW };
enum Report { NO_REPORT, REPORT_RAW, REPORT_ADJUSTED };

struct Adjustment {
    int token;
    int repeated;
    float add;
};

struct Request {
    u32 random_low;
    u32 random_high;
    int pick;
    int given;
    float inverse_temperature;
    u32 top_k;
    float top_p;
    u32 least_weight;
    float repetition_penalty;
    // The lists, and the row's token, are in words from the start of the step buffer.
    int adjustments;
    int adjustment_count;
    int overrides;
    int override_count;
    int input;
    int if_input;
    int if_input_count;
    // A mask of 32 tokens to a word.
    int allowed;
    int allowed_count;
    int report;
    float report_scale;
    int top;
    // In words from the start of the results.
    int top_at;
};

struct Picked {
    // -1 for none.
    int token;
    float logprob;
    int top_count;
    int top_at;
};

struct Alternative {
    int token;
    float logprob;
};

// The keys name the best tokens before and after the adjustments, or -1 if all are banned.
struct SliceScan {
    u64 raw_best;
    u64 best;
    u32 finite;
};

struct SliceTally {
    u64 weight;
    u64 listed;
};

// What a sample's blocks pass to each other through global memory.
// It is indexed by slice, except for the peaks.
struct Findings {
    // These are the best adjusted logits of as many separate sets of tokens.
    float peaks[SELECT_THREADS];
    SliceScan scans[MOST_SLICES];
    SliceTally tallies[MOST_SLICES];
};
static_assert(sizeof(Findings) == 2688, "the host makes room for this much");

struct Sample {
    const int* step_buffer;
    const Request* requests;
    const float* logits;
    // Scratch of the same shape.
    float* adjusted;
    Picked* picks;
    int* results;
    Findings* findings;
    // Each block has room for a SHORTLIST, and each sample has a counter.
    float* lists;
    u32* counters;
    int stride;
    int vocabulary;
};

struct SampleMemory {
    Selector selector;
    u64 top[MAX_TOP];
    SliceTally tallies[MOST_SLICES];
};
static_assert(sizeof(SampleMemory) <= 20 << 10, "the host launches with this much");

struct Row {
    Logits logits;
    // -1 if every token is banned.
    int best_token;
    float best;

    DEVICE Row(Logits logits, u64 best_key)
        : logits(logits), best_token(key_index(best_key)), best(logits.values[max(best_token, 0)]) {}
};

DEVICE SampleMemory& sample_memory() { return *reinterpret_cast<SampleMemory*>(shared_memory()); }

DEVICE bool is_adjusted(const Request& r) {
    return r.adjustment_count || r.override_count || r.if_input_count || r.allowed_count;
}

DEVICE Logits own_row(const Sample& s, const float* rows) { return {rows + u64(blockIdx.x) * s.stride, s.vocabulary}; }
DEVICE int slice_start(const Sample& s, int slice) { return slice * 4 * divide_up(s.vocabulary, 4 * gridDim.y); }

DEVICE Logits slice_of(const Sample& s, Logits row, int slice) {
    return {row.values + slice_start(s, slice), min(slice_start(s, slice + 1), row.count) - slice_start(s, slice)};
}
