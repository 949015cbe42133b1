// Looks each row's token, and position, up in packed weights. Each row has one block.
#include "cache.cuh"
#include "codes.cuh"

constexpr int EMBED_THREADS = 256;

enum FormatName { PLAIN, BYTES, PLANES };

struct Table {
    Weights weights;
    int format;
};

struct Embed {
    Table tokens;
    // Its records are null if the model has no such table.
    Table positions;
    // Each is a token, or the complement of a sample's index in the step before. The kernel
    // replaces the latter by the token that was sampled.
    int* ids;
    const RowPlace* rows;
    // That step's results have four words for each sample, of which the first is a token or -1.
    const int* picks;
    float* output;
    int output_stride;
    float scale;
};

// Adds eight values of a row, from column 8 * `eight` on.
template <class Format> DEVICE void add_8(const Weights& weights, int row, int eight, float (&v)[8]) {
    const char* record = first_record<Format>(weights, 0, row / TILE_OUTPUTS) + eight / 8 * Format::bytes(weights);
    u32 a[2][4];
    Format::unpack(weights, record, eight / 4 % 2, row % TILE_OUTPUTS / 2 * 4 + eight % 4, a);
    UNROLL for (int i = 0; i < 4; i++) {
        u32 pair = row % 2 ? a[i / 2][i % 2 * 2 + 1] : a[i / 2][i % 2 * 2];
        v[2 * i] += widen(Half(pair)), v[2 * i + 1] += widen(Half(pair >> 16));
    }
}

DEVICE void add_8(const Table& table, int row, int eight, float (&v)[8]) {
    if (table.format == PLAIN) add_8<Plain>(table.weights, row, eight, v);
    else if (table.format == BYTES) add_8<Bytes>(table.weights, row, eight, v);
    else add_8<Planes>(table.weights, row, eight, v);
}

DEVICE void embed_row(const Embed& e) {
    begin_kernel();
    int row = blockIdx.x, id = e.ids[row];
    int token = id >= 0 ? id : max(e.picks[4 * ~id], 0);
    sync_block();
    if (threadIdx.x == 0) e.ids[row] = token;
    for (int eight = threadIdx.x; eight < 8 * e.tokens.weights.steps; eight += EMBED_THREADS) {
        float v[8] = {};
        add_8(e.tokens, token, eight, v);
        UNROLL for (int i = 0; i < 8; i++) v[i] *= e.scale;
        if (e.positions.weights.records) add_8(e.positions, e.rows[row].position, eight, v);
        float* out = e.output + u64(row) * e.output_stride + 8 * eight;
        store(out, float4{v[0], v[1], v[2], v[3]});
        store(out + 4, float4{v[4], v[5], v[6], v[7]});
    }
}

KERNEL(embed, Embed, EMBED_THREADS, 4, embed_row)
