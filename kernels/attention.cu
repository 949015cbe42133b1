// Flash attention over pages, for prefill and decode rows alike.
//
// A tile's queries are consecutive (row, head of the group) pairs, so one read of a KV head serves
// its whole group. A warp takes 32 queries of a large tile or 16 of a smaller one, and up to 128
// dimensions of the values. Where there are few queries, the warps share out the dimensions instead.
#include "attention_slabs.cuh"

// Values are dealt to the warps that share them in strips of 16 dimensions.
constexpr int WARP_STRIPS = 8;
constexpr int KEY_TILES = SPLIT_TOKENS / 8;

// A warp holds `Tiles` times 16 queries. Each lane has a share of two in every 16: g and g + 8.
template <int Tiles> struct WarpQueries {
    using Scores = float[Tiles][KEY_TILES][4];
    // This many float4s hold a thread's results so far.
    static constexpr int CARRIED = 1 + Tiles * 2 * WARP_STRIPS;

    const TileWork& work;
    int value_warps;
    // Each slab of queries has this many rows.
    int query_rows;
    bool active;
    // Four lanes share the same queries, and each keeps the state of one.
    Running running;
    // These are the weighted sums of values.
    float totals[Tiles][2 * WARP_STRIPS][4];

    DEVICE WarpQueries(const TileWork& work, int value_warps)
        : work(work), value_warps(value_warps), query_rows((ATTENTION_WARPS >> value_warps / 2) * 16 * Tiles),
          active(first_query() < work.tile().queries && 16 * first_strip() < work.a.value_pitch) {}

    // One, two or four warps share the values.
    DEVICE int first_query() const { return (thread_index() / 32 >> value_warps / 2) * 16 * Tiles; }
    DEVICE int first_strip() const { return thread_index() / 32 & (value_warps - 1); }
    DEVICE int query(int t, int i) const { return first_query() + 16 * t + 8 * i + thread_index() % 32 / 4; }

    DEVICE void clear() {
        running = Running();
        UNROLL for (int t = 0; t < Tiles; t++) {
            UNROLL for (int j = 0; j < 8 * WARP_STRIPS; j++) totals[t][j / 4][j % 4] = 0.0f;
        }
    }

    DEVICE void score(SlabRing& ring, Scores& scores) const {
        NO_UNROLL for (int slab = 0; slab < work.a.key_slabs; slab++) {
            int keys = ring.next();
            u32 lane = thread_index() % 32;
            keys += slab_offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
            int queries = 128 * query_rows * slab + slab_offset(first_query() + lane % 16, lane / 16);
            UNROLL for (int strip = 0; strip < 4; strip++) {
                if (!active || SLAB_VALUES * slab + 16 * strip >= work.heads().key_pitch) break;
                u32 q[Tiles][4], k[4];
                UNROLL for (int t = 0; t < Tiles; t++) {
                    load_matrices(q[t], shared_memory() + (queries ^ 32 * strip) + 2048 * t);
                }
                UNROLL for (int n = 0; n < KEY_TILES; n += 2) {
                    load_matrices(k, shared_memory() + (keys ^ 32 * strip) + 1024 * n);
                    UNROLL for (int t = 0; t < Tiles; t++) {
                        mma(scores[t][n], q[t], k[0], k[1]);
                        mma(scores[t][n + 1], q[t], k[2], k[3]);
                    }
                }
            }
        }
    }

    DEVICE void mask(Scores& scores, int split) const {
        UNROLL for (int row = 0; row < 2 * Tiles; row++) {
            int ahead = work.position(query(row / 2, row % 2)) - split * SPLIT_TOKENS - thread_index() % 4 * 2;
            UNROLL for (int k = 0; k < 2 * KEY_TILES; k++) {
                float& score = scores[row / 2][k / 2][row % 2 * 2 + k % 2];
                if (u32(ahead - k / 2 * 8 - k % 2) >= u32(work.a.window)) score = -infinity();
            }
        }
    }

    // Turns a query's scores into weights, relative to their best.
    DEVICE Running weigh(float (&scores)[KEY_TILES][4], int i) const {
        float best = NO_SCORE, sum = 0.0f;
        UNROLL for (int k = 0; k < 2 * KEY_TILES; k++) {
            best = fmaxf(best, scores[k / 2][2 * i + k % 2] *= work.a.score_scale);
        }
        best = reduce_warp<4>(best, Max());
        UNROLL for (int k = 0; k < 2 * KEY_TILES; k++) {
            float& score = scores[k / 2][2 * i + k % 2];
            score = fast_exp2(score - best);
            sum += score;
        }
        return {best, reduce_warp<4>(sum, Sum())};
    }

    // Each of four lanes has the rescaling factors for one query, and needs those of all four.
    static DEVICE void share(float2 own, float2 (&factors)[2 * Tiles]) {
        UNROLL for (int row = 0; row < 2 * Tiles; row++) factors[row] = {from_quad(own.x, row), from_quad(own.y, row)};
    }

    // Each strip of the split's values is summed from zero and folded in at once, so the split needs
    // no second set of sums.
    DEVICE void attend(SlabRing& ring, int split, bool masked) {
        Scores scores = {};
        score(ring, scores);
        u32 weights[Tiles][KEY_TILES / 2][4] = {};
        float2 factors[2 * Tiles] = {};
        // With a large tile, a branch around this would spill registers, so idle warps run it too.
        if (active || Tiles > 1) {
            if (masked) mask(scores, split);
            Running own;
            UNROLL for (int t = 0; t < Tiles; t++) {
                UNROLL for (int i = 0; i < 2; i++) {
                    Running part = weigh(scores[t], i);
                    if (int(thread_index() % 4) == 2 * t + i) own = part;
                }
                UNROLL for (int n = 0; n < KEY_TILES; n++) {
                    uint2 pairs = narrow_4(scores[t][n]);
                    weights[t][n / 2][n % 2 * 2] = pairs.x, weights[t][n / 2][n % 2 * 2 + 1] = pairs.y;
                }
            }
            share(running.fold(own.best, own.sum), factors);
        }
        int values = 0, own_strip = first_strip();
        UNROLL for (int s = 0; s < WARP_STRIPS; s++) {
            int round = s * value_warps, strip = round + own_strip;
            if (16 * round >= work.a.value_pitch) break;
            if (round % 4 == 0) values = ring.next() + slab_offset(thread_index() % 16, thread_index() / 16 % 2);
            if (!active || 16 * strip >= work.a.value_pitch) continue;
            float part[Tiles][2][4] = {};
            UNROLL for (int n = 0; n < KEY_TILES / 2; n++) {
                u32 b[4];
                load_matrices_transposed(b, shared_memory() + (values ^ 32 * (strip & 3)) + 2048 * n);
                UNROLL for (int t = 0; t < Tiles; t++) {
                    mma(part[t][0], weights[t][n], b[0], b[1]);
                    mma(part[t][1], weights[t][n], b[2], b[3]);
                }
            }
            UNROLL for (int j = 0; j < 8 * Tiles; j++) {
                float& total = totals[j / 8][2 * s + j / 4 % 2][j % 4];
                total = Running::blend(total, part[j / 8][j / 4 % 2][j % 4], factors[j / 8 * 2 + j / 2 % 2]);
            }
        }
    }

    // Earlier spans' results wait in global memory, because no registers are left for them.
    DEVICE float4* carried() const {
        return work.a.carried + (blockIdx.y * gridDim.x + blockIdx.x) * WarpQueries<2>::CARRIED * ATTENTION_THREADS +
               thread_index();
    }

    DEVICE void carry() const {
        float4* to = carried();
        store(to, float4{running.best, running.sum, 0.0f, 0.0f});
        UNROLL for (int v = 0; v < CARRIED - 1; v++) {
            const float* x = totals[v / (2 * WARP_STRIPS)][v % (2 * WARP_STRIPS)];
            store(to + (1 + v) * ATTENTION_THREADS, float4{x[0], x[1], x[2], x[3]});
        }
    }

    DEVICE void fold_into_carried() {
        const float4* from = carried();
        float before[4];
        spread(load<float4>(from), before);
        Running whole = {before[0], before[1]};
        float2 factors[2 * Tiles];
        share(whole.fold(running.best, running.sum), factors);
        running = whole;
        UNROLL for (int v = 0; v < CARRIED - 1; v++) {
            int t = v / (2 * WARP_STRIPS);
            float* x = totals[t][v % (2 * WARP_STRIPS)];
            // This keeps the compiler from loading everything at once, for which it has no registers.
            if (v % 4 == 0) sync_warp();
            spread(load<float4>(from + (1 + v) * ATTENTION_THREADS), before);
            UNROLL for (int j = 0; j < 4; j++) x[j] = Running::blend(before[j], x[j], factors[2 * t + j / 2]);
        }
    }

    DEVICE void write(int into) const {
        UNROLL for (int row = 0; row < 2 * Tiles; row++) {
            int t = row / 2, i = row % 2, first = 16 * first_strip() + thread_index() % 4 * 2;
            float best = from_quad(running.best, row), sum = from_quad(running.sum, row);
            if (query(t, i) >= work.tile().queries) continue;
            Half* out = work.output(query(t, i));
            float* partial = into == OUTPUT ? nullptr : work.partial(into, query(t, i));
            if (partial && first == 0) store(partial, float2{best, sum});
            if (!partial) sum = work.with_sink(query(t, i), best, sum);
            UNROLL for (int v = 0; v < 2 * WARP_STRIPS; v++) {
                int dimension = first + v / 2 * 16 * value_warps + v % 2 * 8;
                if (dimension >= work.a.value_pitch) break;
                float x = totals[t][v][2 * i], y = totals[t][v][2 * i + 1];
                if (partial) store(partial + 4 + dimension, float2{x, y});
                else work.write(out, dimension, x, y, sum);
            }
        }
    }
};

template <int Tiles> DEVICE void attend_splits(const TileWork& work, int value_warps) {
    WarpQueries<Tiles> warp(work, value_warps);
    SlabRing ring(work, 128 * warp.query_rows * work.a.key_slabs);
    ring.prefetch_pages();
    wait_for_inputs();
    fetch_queries(work, warp.query_rows);
    poison_overflowed_keys(work.a.placement, work.a.rows, kv_head());
    ring.fill();

    // Each pass takes consecutive splits that all need masking or all do not, up to the end of a part.
    warp.clear();
    NO_UNROLL for (int split = work.piece_first(); split <= work.piece_last();) {
        int first_plain = divide_up(max(work.last_position() - work.a.window + 1, 0), SPLIT_TOKENS);
        int last_plain = (work.position(0) + 1) / SPLIT_TOKENS - 1;
        bool masked = split < first_plain || split > last_plain;
        int end = masked ? split : min(last_plain, work.part_last(split));
        NO_UNROLL for (; split <= end; split++) warp.attend(ring, split, masked);
        if (!warp.active || end < work.part_last(end)) continue;

        int into = work.keeps_splits_apart() ? work.split_part(end)
                   : work.tile().piece_splits ? work.span_part(end) : OUTPUT;
        if (into == OUTPUT && work.span_part(end) > work.span_part(work.first_split())) warp.fold_into_carried();
        if (into == OUTPUT && end < work.last_split()) warp.carry();
        else warp.write(into);
        warp.clear();
    }
}

DEVICE void attend_tile(const TileWork& work) {
    int queries = work.tile().queries, value_warps = work.a.value_warps;
    // Turing's copies pass through registers, which leaves too few for a large tile.
    if (!TURING && queries * value_warps > 16 * ATTENTION_WARPS) attend_splits<2>(work, value_warps);
    else attend_splits<1>(work, ATTENTION_WARPS / divide_up(queries, 16));
    if (work.tile().piece_splits) fold_if_last(work);
    sync_block();
}

// The grid is fixed and the step buffer gives the amount of work, so a graph can replay the launch.
// A block with no work leaves at once, which makes room for the next kernel.
DEVICE void attend_tiles(const Attention& a) {
    let_next_start();
    // The longest tiles come first, so assigning them to blocks in a zigzag evens out the work.
    NO_UNROLL for (int i = blockIdx.x; i < a.step_buffer[0]; i = 2 * gridDim.x * (opaque(i) / gridDim.x + 1) - 1 - i) {
        TileWork work = {a, i};
        // A piece may lie wholly before the sliding window.
        if (work.piece_first() <= work.piece_last()) attend_tile(work);
    }
    if (blockIdx.x == 0) wait_for_inputs();
}

KERNEL(attention, Attention, ATTENTION_THREADS, 2, attend_tiles)
