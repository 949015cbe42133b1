// Flash attention over pages, for prefill and decode rows alike.
//
// A tile's queries are consecutive (row, head of the group) pairs, so one read of a KV head serves
// its whole group. A warp takes 16 queries and up to 128 dimensions of the values.
#include "attention.cuh"

constexpr int WARP_VALUES = 128;
constexpr int MOST_STAGES = 4;

// Shared memory holds a flag, the queries, then a ring of pages. A row is an odd number of 16-byte
// chunks long, which spreads the rows of a matrix over all banks.
struct AttentionMemory {
    int query_bytes;
    int slot_bytes;
    char* queries;
    char* ring;

    DEVICE AttentionMemory(const Attention& a)
        : query_bytes(2 * a.heads.key_pitch + 16), slot_bytes(2 * a.heads.slot_pitch + 16),
          queries(shared_memory() + 128),
          ring(queries + 16 * ATTENTION_WARPS / a.value_warps * query_bytes) {}

    DEVICE char* page(int stage) const { return ring + stage * PAGE_TOKENS * slot_bytes; }
};

// Starts to copy rows of `width` values, eight threads to a row. Rows from `present` on are zeros.
template <class Source>
DEVICE void fetch_rows(char* to, int to_pitch, int rows, int present, int width, Source source) {
    for (int row = threadIdx.x / 8; row < rows; row += 4 * ATTENTION_WARPS) {
        const Half* from = source(min(row, present - 1));
        for (int column = threadIdx.x % 8 * 8; column < width; column += 64) {
            copy_async_or_zero(to + row * to_pitch + 2 * column, from + column, row < present);
        }
    }
}

DEVICE void wait_for_page(int stages) {
    if (stages == 4) wait_for_copies<2>();
    else if (stages == 3) wait_for_copies<1>();
    else wait_for_copies<0>();
    sync_block();
}

// A warp holds 16 queries. Each lane has a share of two of them: g and g + 8.
struct WarpState {
    static constexpr int VALUE_TILES = WARP_VALUES / 8;
    Running whole[2];
    Running span[2];
    Running split[2];
    // These are the weighted sums of values, for the span and for the split.
    float totals[VALUE_TILES][4] = {};
    float values[VALUE_TILES][4] = {};

    // Turns the scores into weights, relative to the best so far.
    DEVICE void weigh(float (&scores)[4][4], int i) {
        float best = split[i].best;
        UNROLL for (int k = 0; k < 4; k++) best = fmaxf(best, fmaxf(scores[k][2 * i], scores[k][2 * i + 1]));
        best = reduce_warp<4>(best, Max());
        float keep = fast_exp2(split[i].best - best), sum = 0.0f;
        UNROLL for (int k = 0; k < 8; k++) {
            float& score = scores[k / 2][2 * i + k % 2];
            score = fast_exp2(score - best);
            sum += score;
        }
        split[i].best = best;
        split[i].sum = fmaf(split[i].sum, keep, sum);
        UNROLL for (int v = 0; v < VALUE_TILES; v++) values[v][2 * i] *= keep, values[v][2 * i + 1] *= keep;
    }

    DEVICE void end_split() {
        UNROLL for (int i = 0; i < 2; i++) {
            float2 factors = span[i].fold(split[i].best, reduce_warp<4>(split[i].sum, Sum()));
            split[i] = Running();
            UNROLL for (int v = 0; v < VALUE_TILES; v++) {
                UNROLL for (int j = 2 * i; j < 2 * i + 2; j++) {
                    totals[v][j] = Running::blend(totals[v][j], values[v][j], factors);
                    values[v][j] = 0.0f;
                }
            }
        }
    }

    // Earlier spans' values wait in `carried`, because no registers are left for a third set. After
    // the last span, the span's registers hold the whole result.
    DEVICE void end_span(float4* carried, bool first, bool last) {
        float2 factors[2];
        UNROLL for (int i = 0; i < 2; i++) {
            factors[i] = whole[i].fold(span[i].best, span[i].sum);
            span[i] = last ? whole[i] : Running();
        }
        float before[VALUE_TILES][4] = {};
        UNROLL for (int v = 0; v < VALUE_TILES; v++) {
            if (!first) spread(load<float4>(carried + v * 32 * ATTENTION_WARPS), before[v]);
        }
        UNROLL for (int v = 0; v < VALUE_TILES; v++) {
            float x[4];
            UNROLL for (int j = 0; j < 4; j++) x[j] = Running::blend(before[v][j], totals[v][j], factors[j / 2]);
            if (!last) store(carried + v * 32 * ATTENTION_WARPS, float4{x[0], x[1], x[2], x[3]});
            UNROLL for (int j = 0; j < 4; j++) totals[v][j] = last ? x[j] : 0.0f;
        }
    }

    // `queries` is this lane's row for `ldmatrix`, and `ahead` is how far each of its two queries
    // is past the page's first position.
    DEVICE void attend(const Attention& a, const char* queries, const char* page, int slot_bytes,
                       int first_value, int value_count, const int (&ahead)[2]) {
        int lane = lane_index();
        float scores[4][4] = {};
        const char* keys = page + (lane % 8 + lane / 16 * 8) * slot_bytes + lane / 8 % 2 * 16;
        UNROLL_4 for (int at = 0; at < 2 * a.heads.key_pitch; at += 32) {
            u32 q[4], k[4];
            load_matrices(q, queries + at);
            UNROLL for (int half = 0; half < 2; half++) {
                load_matrices(k, keys + 16 * half * slot_bytes + at);
                mma(scores[2 * half], q, k[0], k[1]);
                mma(scores[2 * half + 1], q, k[2], k[3]);
            }
        }
        UNROLL for (int k = 0; k < 4; k++) {
            UNROLL for (int j = 0; j < 4; j++) {
                u32 distance = ahead[j / 2] - (8 * k + lane % 4 * 2 + j % 2);
                scores[k][j] = distance < u32(a.window) ? scores[k][j] * a.score_scale : -infinity();
            }
        }
        weigh(scores, 0);
        weigh(scores, 1);

        const char* rows = page + lane % 16 * slot_bytes + 2 * (a.heads.value_start + first_value) + lane / 16 * 16;
        UNROLL for (int half = 0; half < 2; half++) {
            uint2 low = narrow_4(scores[2 * half]), high = narrow_4(scores[2 * half + 1]);
            u32 weights[4] = {low.x, low.y, high.x, high.y};
            UNROLL for (int v = 0; v < VALUE_TILES; v += 2) {
                if (8 * v >= value_count) break;
                u32 b[4];
                load_matrices_transposed(b, rows + 16 * half * slot_bytes + 16 * v);
                mma(values[v], weights, b[0], b[1]);
                mma(values[v + 1], weights, b[2], b[3]);
            }
        }
    }

    DEVICE void write(const TileWork& work, int into, int first_query, int first_value, int value_count) const {
        UNROLL for (int i = 0; i < 2; i++) {
            int query = first_query + lane_index() / 4 + 8 * i;
            if (query >= work.tile.queries) continue;
            Half* out = work.output(query);
            float* partial = into == OUTPUT ? nullptr : work.partial(into, query);
            int first = first_value + lane_index() % 4 * 2;
            if (partial && first == 0) store(partial, float2{span[i].best, span[i].sum});
            UNROLL for (int v = 0; v < VALUE_TILES; v++) {
                if (8 * v >= value_count) break;
                float x = totals[v][2 * i], y = totals[v][2 * i + 1];
                if (partial) store(partial + 4 + first + 8 * v, float2{x, y});
                else work.write(out, first + 8 * v, x, y, span[i].sum);
            }
        }
    }
};

DEVICE void attend_pages(const TileWork& work, int first_page, int last_page, int into) {
    const Attention& a = work.a;
    const Tile& tile = work.tile;
    AttentionMemory memory(a);
    int lane = lane_index(), last_position = work.last_position();
    // Pages are looked up well before their turn, the first ones while the last kernel still runs.
    auto look_up = [&](int page) { return a.step_buffer[tile.pages + min(page, last_page)]; };
    int coming[MOST_STAGES];
    UNROLL for (int i = 0; i < MOST_STAGES; i++) coming[i] = look_up(first_page + i);
    // The next kernels are already fetching weights, so these pages are asked for early.
    UNROLL for (int i = 0; i < MOST_STAGES; i++) {
        if (first_page + i > last_page) break;
        prefetch_bytes(page_address(a.heads, coming[i], work.kv_head), 2 * PAGE_TOKENS * a.heads.slot_pitch);
    }
    wait_for_inputs();
    fetch_rows(memory.queries, memory.query_bytes, divide_up(tile.queries, 16) * 16, tile.queries,
               a.heads.key_pitch, [&](int query) {
                   return query_address(a.heads, tile.row + work.row_offset(query), work.head(query));
               });
    // Slots past the tile's last position may hold anything, and zero times NaN is NaN.
    auto fetch = [&](int page, int stage) {
        if (page <= last_page) {
            const Half* from = page_address(a.heads, coming[0], work.kv_head);
            fetch_rows(memory.page(stage), memory.slot_bytes, PAGE_TOKENS,
                       last_position + 1 - page * PAGE_TOKENS, a.heads.slot_pitch,
                       [&](int slot) { return from + slot * a.heads.slot_pitch; });
            UNROLL for (int i = 1; i < MOST_STAGES; i++) coming[i - 1] = coming[i];
            coming[MOST_STAGES - 1] = look_up(page + MOST_STAGES);
        }
        commit_copies();
    };
    NO_UNROLL for (int stage = 0; stage < a.stages - 1; stage++) fetch(first_page + stage, stage);

    int first_query = warp_index() / a.value_warps * 16;
    int first_value = warp_index() % a.value_warps * WARP_VALUES;
    int value_count = work.value_pitch() - first_value;
    bool active = first_query < tile.queries && value_count > 0;
    const char* queries = memory.queries + (first_query + lane % 16) * memory.query_bytes + lane / 16 * 16;
    int ahead[2];
    UNROLL for (int i = 0; i < 2; i++) {
        ahead[i] = work.position(first_query + lane / 4 + 8 * i) - first_page * PAGE_TOKENS;
    }
    WarpState state;
    int stage = 0, first_span = first_page / SPAN_PAGES, last_span = last_page / SPAN_PAGES;
    NO_UNROLL for (int span = first_span, page = first_page; span <= last_span; span++) {
        NO_UNROLL for (int end = min(last_page + 1, (span + 1) * SPAN_PAGES); page < end; page++) {
            wait_for_page(a.stages);
            fetch(page + a.stages - 1, (stage ? stage : a.stages) - 1);
            if (active) {
                state.attend(a, queries, memory.page(stage), memory.slot_bytes, first_value, value_count, ahead);
                if (page % SPLIT_PAGES == SPLIT_PAGES - 1 || page == last_page) state.end_split();
            }
            stage = stage + 1 == a.stages ? 0 : stage + 1;
            ahead[0] -= PAGE_TOKENS, ahead[1] -= PAGE_TOKENS;
        }
        if (active && first_span < last_span) {
            float4* carried = a.carried + blockIdx.x * WarpState::VALUE_TILES * 32 * ATTENTION_WARPS + threadIdx.x;
            state.end_span(carried, span == first_span, span == last_span);
        }
    }
    if (active) state.write(work, into, first_query, first_value, value_count);
}

// The grid is fixed and the step buffer gives the amount of work, so a graph can replay the launch.
// A block with no work leaves at once, which makes room for the next kernel.
DEVICE void attend_tiles(const Attention& a) {
    let_next_start();
    int kv_heads = a.heads.kv_heads, count = a.step_buffer[0] * kv_heads;
    // The longest tiles come first, so dealing them back and forth evens out the blocks' shares.
    NO_UNROLL for (int round = 0;; round++) {
        int i = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (i >= count) break;
        TileWork work = {a, a.tiles[i / kv_heads], i % kv_heads, a.heads.heads / kv_heads};
        int first_page = work.first_page(), last_page = work.last_page(), into = OUTPUT;
        int piece_pages = work.tile.piece_pages;
        if (piece_pages) {
            first_page = max(first_page, work.tile.piece_start);
            last_page = min(last_page, work.tile.piece_start + piece_pages - 1);
            // This piece lies wholly before the sliding window.
            if (first_page > last_page) continue;
            into = piece_pages == SPLIT_PAGES ? work.split_part(first_page) : work.span_part(first_page);
        }
        attend_pages(work, first_page, last_page, into);
        if (piece_pages) fold_if_last(work);
        sync_block();
    }
    if (blockIdx.x == 0) wait_for_inputs();
}

KERNEL(attention, Attention, 32 * ATTENTION_WARPS, 2, attend_tiles)
