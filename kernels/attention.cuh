// Attention's arguments, and how the results of its parts are folded into one.
//
// To fix the order of summation, positions are cut into splits of 64 and spans of 2,048. A split
// is a softmax of its own. A span's splits are folded in order, and then the spans are. One block
// may do all of that for a tile, or blocks may take a span or a few splits each, and the last to
// finish folds them. Each way gives the same bits.
#pragma once
#include "cache.cuh"

constexpr int ATTENTION_WARPS = 4;
constexpr int ATTENTION_THREADS = 32 * ATTENTION_WARPS;
constexpr int SPLIT_PAGES = 2;
constexpr int SPLIT_TOKENS = SPLIT_PAGES * PAGE_TOKENS;
constexpr int SPAN_SPLITS = 32;
// Given as a part's number, this names the final output.
constexpr int OUTPUT = -1;
// This is below any real score but finite, so that a fully masked split changes nothing.
constexpr float NO_SCORE = -1e30f;

struct Tile {
    // These are the segment's first row and that row's position.
    int row;
    int position;
    // Queries are counted from the segment's first query.
    int first_query;
    int queries;
    // The segment's page table in each pool starts this many words into the step buffer.
    int pages[2];
    // The piece of the context that this block takes, in splits: 2, 4, 8, 16, a span, or 0 for all of it.
    int piece_start;
    int piece_splits;
    // The pieces of one tile share partial results and counters, which start at these indices.
    int partials;
    int counter;
};

struct Attention {
    Placement placement;
    // Its first word is the number of tiles.
    const int* step_buffer;
    const Tile* tiles;
    // Each head's score for one more position, whose value is zero. It may be null.
    const float* sinks;
    // This is indexed by [part][KV head][query]. An entry holds the best score, the sum of weights,
    // two unused floats and the padded values.
    // A tile's parts are its spans, and then its splits.
    float* partials;
    // This is indexed by [the tile, then each span][KV head].
    u32* counters;
    // Each thread of each block keeps its values here from one span to the next.
    float4* carried;
    Half* output;
    int output_stride;
    int window;
    int pool;
    int rows;
    // The values are padded to a multiple of 16, and at least this many warps share them.
    int value_pitch;
    int value_warps;
    // A split is this many slabs, of which the keys' come first.
    int slabs;
    int key_slabs;
    int shared_bytes;
    // The scale includes log2(e), because the softmax works in powers of two.
    float score_scale;
};

// The softmax's running state for one query, and how to blend in a later part.
struct Running {
    float best = NO_SCORE;
    float sum = 0.0f;

    // Returns the factors for the values so far and for the part's.
    DEVICE float2 fold(float part_best, float part_sum) {
        float joint = fmaxf(best, part_best);
        float2 factors = {fast_exp2(best - joint), fast_exp2(part_best - joint)};
        best = joint;
        sum = blend(sum, part_sum, factors);
        return factors;
    }

    static DEVICE float blend(float total, float part, float2 factors) {
        return fmaf(total, factors.x, part * factors.y);
    }
};

// The accumulators leave few registers, so values derived from the thread's index are recomputed at each use.
DEVICE u32 thread_index() { return opaque(threadIdx.x); }

// The grid is [share of the tiles][KV head].
DEVICE int kv_head() { return blockIdx.y; }

// A block works on one tile at a time.
struct TileWork {
    const Attention& a;
    int index;

    DEVICE const Tile& tile() const { return a.tiles[opaque(index)]; }
    DEVICE const Heads& heads() const { return a.placement.heads; }
    DEVICE int group() const { return heads().heads / heads().kv_heads; }
    DEVICE int row_offset(int query) const { return (tile().first_query + query) / group(); }
    DEVICE int position(int query) const { return tile().position + row_offset(query); }
    DEVICE int head(int query) const { return kv_head() * group() + (tile().first_query + query) % group(); }
    DEVICE int last_position() const { return position(tile().queries - 1); }
    DEVICE int first_split() const { return max(position(0) - a.window + 1, 0) / SPLIT_TOKENS; }
    DEVICE int last_split() const { return last_position() / SPLIT_TOKENS; }
    DEVICE int piece_first() const { return max(first_split(), tile().piece_start); }
    DEVICE int piece_last() const {
        return tile().piece_splits ? min(last_split(), tile().piece_start + tile().piece_splits - 1) : last_split();
    }
    DEVICE bool keeps_splits_apart() const { return tile().piece_splits > 0 && tile().piece_splits < SPAN_SPLITS; }
    // A block folds splits in its registers up to this one.
    DEVICE int part_last(int split) const {
        return keeps_splits_apart() ? split : min(last_split(), split | (SPAN_SPLITS - 1));
    }

    DEVICE int span_part(int split) const { return split / SPAN_SPLITS; }
    DEVICE int split_part(int split) const { return span_part(last_split()) + 1 + split; }

    DEVICE float* partial(int part, int query) const {
        int index = tile().partials + (part * heads().kv_heads + kv_head()) * tile().queries + query;
        return a.partials + u64(index) * (4 + a.value_pitch);
    }

    DEVICE Half* output(int query) const {
        return a.output + u64(tile().row + row_offset(query)) * a.output_stride +
               head(query) * heads().value_size;
    }

    DEVICE float with_sink(int query, float best, float sum) const {
        return a.sinks ? sum + fast_exp2(a.sinks[head(query)] * LOG2_E - best) : sum;
    }

    // Writes two neighbouring dimensions.
    DEVICE void write(Half* out, int dimension, float first, float second, float sum) const {
        float scale = fast_divide(1.0f, sum);
        u32 pair = narrow_pair(first * scale, second * scale);
        if (dimension >= heads().value_size) return;
        if (heads().value_size % 2 == 0) return store(out + dimension, pair);
        out[dimension] = Half(pair);
        if (dimension + 1 < heads().value_size) out[dimension + 1] = Half(pair >> 16);
    }
};

// Folds a run of partial results into part `into`, or into the output.
DEVICE void fold_parts(const TileWork& work, int first_part, int last_part, int into) {
    constexpr int AT_ONCE = 16;
    int fours = work.a.value_pitch / 4;
    NO_UNROLL for (int i = threadIdx.x; i < work.tile().queries * fours; i += ATTENTION_THREADS) {
        int query = i / fours, first = i % fours * 4;
        Running whole;
        float totals[4] = {};
        NO_UNROLL for (int start = first_part; start <= last_part; start += AT_ONCE) {
            float2 states[AT_ONCE] = {};
            float parts[AT_ONCE][4] = {};
            UNROLL for (int s = 0; s < AT_ONCE; s++) {
                const float* partial = work.partial(start + s, query);
                if (start + s <= last_part) {
                    states[s] = load_fresh<float2>(partial);
                    spread(load_fresh<float4>(partial + 4 + first), parts[s]);
                }
            }
            UNROLL for (int s = 0; s < AT_ONCE; s++) {
                if (start + s > last_part) break;
                float2 factors = whole.fold(states[s].x, states[s].y);
                UNROLL for (int j = 0; j < 4; j++) totals[j] = Running::blend(totals[j], parts[s][j], factors);
            }
        }
        if (into == OUTPUT) {
            whole.sum = work.with_sink(query, whole.best, whole.sum);
            work.write(work.output(query), first, totals[0], totals[1], whole.sum);
            work.write(work.output(query), first + 2, totals[2], totals[3], whole.sum);
        } else {
            float* partial = work.partial(into, query);
            if (first == 0) store(partial, float2{whole.best, whole.sum});
            store(partial + 4 + first, float4{totals[0], totals[1], totals[2], totals[3]});
        }
    }
}

// A block calls this after writing its piece. The last block of a span folds the span's splits,
// and the last span to be folded goes on to fold the tile's spans.
DEVICE void fold_if_last(const TileWork& work) {
    int first_split = work.first_split(), last_split = work.last_split(), span = work.tile().piece_start / SPAN_SPLITS;
    NO_UNROLL for (bool splits = work.keeps_splits_apart();; splits = false) {
        int first = work.span_part(first_split), last = work.span_part(last_split), counter = 0, into = OUTPUT;
        int parts = splits ? work.piece_last() - work.piece_first() + 1 : 1;
        if (splits) {
            if (first < last) into = span;
            counter = 1 + span;
            first = work.split_part(max(first_split, span * SPAN_SPLITS));
            last = work.split_part(min(last_split, (span + 1) * SPAN_SPLITS - 1));
        }
        u32* counters = work.a.counters + work.tile().counter + kv_head();
        if (!arrives_last(counters + counter * work.heads().kv_heads, parts, last - first + 1)) return;
        fold_parts(work, first, last, into);
        if (into == OUTPUT) return;
    }
}
