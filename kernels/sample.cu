// Picks a token and reports log-probabilities by the rule of src/device/sampling.rs.
// One block for each sample.
#include "selection.cuh"

constexpr int MAX_TOP = 128;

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

struct Sample {
    const int* step_buffer;
    const Request* requests;
    const float* logits;
    // Scratch of the same shape.
    float* adjusted;
    Picked* picks;
    int* results;
    int stride;
    int vocabulary;
};

struct SampleMemory {
    Selector selector;
    u64 top[MAX_TOP];
};
static_assert(sizeof(SampleMemory) <= 20 << 10, "the host launches with this much");

struct Scanned {
    Logits logits;
    // -1 if every token is banned.
    int best_token;
    float best;
    // Of the tokens that this thread visits.
    float own_best;
    bool finite;
};

DEVICE Scanned scan(Selector& selector, Logits logits) {
    float own_best = -infinity();
    int own_token = -1;
    u32 finite = 0;
    logits.each([&](int id, float x) {
        finite += fabsf(x) < infinity();
        if (x > own_best) own_best = x, own_token = id;
    });
    int token = key_index(selector.reduce(rank_key(own_token, order_of(own_best)), Max()));
    bool all_finite = selector.reduce(finite, Sum()) == u32(logits.count);
    return {logits, token, logits.values[max(token, 0)], own_best, all_finite};
}

// The list is sorted by token.
DEVICE bool names_token(const Adjustment* list, int count, int token) {
    int low = 0, high = count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (list[middle].token < token) low = middle + 1;
        else high = middle;
    }
    return low < count && list[low].token == token;
}

DEVICE void adjust(const Sample& s, const Request& r, Logits raw, float* out) {
    float banned = -infinity();
    for (int i = 4 * threadIdx.x; i < raw.count; i += 4 * SELECT_THREADS) {
        store(out + i, r.allowed_count ? float4{banned, banned, banned, banned} : load<float4>(raw.values + i));
    }
    sync_block();
    for (int i = threadIdx.x; i < r.allowed_count; i += SELECT_THREADS) {
        int token = s.step_buffer[r.allowed + i];
        out[token] = raw.values[token];
    }
    sync_block();
    auto adjusted = [&](float x, Adjustment a) {
        if (a.repeated) x = x < 0.0f ? x * r.repetition_penalty : x / r.repetition_penalty;
        return x + a.add;
    };
    int input = r.if_input_count ? s.step_buffer[r.input] : -1;
    // Each token is adjusted by one entry only, so the two loops need no barrier between them.
    const Adjustment* overrides = reinterpret_cast<const Adjustment*>(s.step_buffer + r.overrides);
    for (int i = threadIdx.x; i < r.adjustment_count; i += SELECT_THREADS) {
        Adjustment a = reinterpret_cast<const Adjustment*>(s.step_buffer + r.adjustments)[i];
        if (a.token == input || names_token(overrides, r.override_count, a.token)) continue;
        out[a.token] = adjusted(out[a.token], a);
    }
    for (int i = threadIdx.x; i < r.override_count; i += SELECT_THREADS) {
        Adjustment a = overrides[i];
        if (a.token != input) out[a.token] = adjusted(out[a.token], a);
    }
    if (r.if_input_count) {
        const Adjustment* choices = reinterpret_cast<const Adjustment*>(s.step_buffer + r.if_input);
        float x = out[input];
        sync_block();
        if (threadIdx.x == 0) out[input] = adjusted(x, choices[r.if_input_count - 1]);
        sync_block();
        for (int i = threadIdx.x; i < r.if_input_count; i += SELECT_THREADS) {
            if (choices[i].token == input) out[input] = adjusted(x, choices[i]);
        }
    }
    sync_block();
}

DEVICE int draw(Selector& selector, const Request& r, const Scanned& row) {
    u32 bar = 0;
    auto weight = [&](float x) {
        float share = fast_exp((x - row.best) * r.inverse_temperature);
        return order_of(x) >= bar ? u32(share * 2147483648.0f) : 0u;
    };
    Logits kept = row.logits;
    if (r.top_k > 0 && r.top_k < u32(kept.count)) bar = selector.kth_best(kept, r.top_k, row.own_best);
    if (r.top_p < 1.0f) {
        u64 total = selector.total(kept, weight);
        u64 needed = min(max(u64(ceil(double(r.top_p) * double(total))), u64(1)), total);
        if (kept.values == row.logits.values) {
            // Even if every token were this light, together they could be spared.
            float light = float(total - needed) / float(kept.count) * 0.99f;
            kept = selector.narrow_to(kept, [&](float x) { return float(weight(x)) > light; });
        }
        bar = selector.bar(kept, needed, weight);
    }
    u64 random = u64(r.random_high) << 32 | r.random_low;
    return selector.first_past(
        row.logits, [&](float x) { return weight(x) >= r.least_weight ? weight(x) : 0u; },
        [&](u64 total) { return multiply_high(random, total); });
}

// Fills `memory.top` in no order, and returns how many there are.
DEVICE int find_top(SampleMemory& memory, int top, const Scanned& row) {
    Selector& selector = memory.selector;
    Logits kept = row.logits;
    u32 bar = selector.kth_best(kept, top, row.own_best);
    u64 counts = selector.total(kept, [&](float x) { return u64(order_of(x) > bar) << 32 | (order_of(x) == bar); });
    u32 room = top - u32(counts >> 32);
    int last_tie = row.logits.count;
    if (u32(counts) > room) {
        last_tie = selector.first_past(
            row.logits, [&](float x) { return u32(order_of(x) == bar); }, [&](u64) { return u64(room - 1); });
    }
    return selector.collect(
        row.logits, [&](int id, float x) { return order_of(x) > bar || (order_of(x) == bar && id <= last_tie); },
        [&](u32 place, int id, float x) { memory.top[place] = rank_key(id, order_of(x)); });
}

DEVICE void report(SampleMemory& memory, const Sample& s, const Request& r, const Scanned& row, Picked& picked) {
    auto shifted = [&](float x) { return (x - row.best) * r.report_scale; };
    float sum = 0.0f;
    row.logits.each([&](int, float x) { sum += fast_exp(shifted(x)); });
    float log_sum = logf(memory.selector.reduce(sum, Sum()));
    auto logprob = [&](int token) { return fmaxf(shifted(row.logits.values[token]) - log_sum, -3.4028235e38f); };
    picked.logprob = logprob(picked.token);
    if (r.top == 0) return;
    picked.top_count = find_top(memory, r.top, row);
    if (int(threadIdx.x) >= picked.top_count) return;
    u64 key = memory.top[threadIdx.x];
    int rank = 0;
    for (int i = 0; i < picked.top_count; i++) rank += memory.top[i] > key;
    reinterpret_cast<Alternative*>(s.results + r.top_at)[rank] = {key_index(key), logprob(key_index(key))};
}

DEVICE void sample_row(const Sample& s) {
    begin_kernel();
    SampleMemory& memory = *reinterpret_cast<SampleMemory*>(shared_memory());
    const Request r = s.requests[blockIdx.x];
    Scanned raw = scan(memory.selector, {s.logits + u64(blockIdx.x) * s.stride, s.vocabulary});
    Scanned adjusted = raw;
    if (raw.finite && (r.adjustment_count || r.override_count || r.if_input_count || r.allowed_count)) {
        float* out = s.adjusted + u64(blockIdx.x) * s.stride;
        adjust(s, r, raw.logits, out);
        adjusted = scan(memory.selector, {out, s.vocabulary});
    }
    Picked picked = {-1, 0.0f, 0, r.top_at};
    if (raw.finite && adjusted.best_token >= 0) {
        picked.token = r.pick == DRAW ? draw(memory.selector, r, adjusted)
                       : r.pick == BEST ? adjusted.best_token : r.given;
        Scanned reported = raw;
        if (r.report == REPORT_ADJUSTED) reported = adjusted;
        if (r.report != NO_REPORT) report(memory, s, r, reported, picked);
    }
    if (threadIdx.x == 0) s.picks[blockIdx.x] = picked;
}

KERNEL(sample, Sample, SELECT_THREADS, 1, sample_row)
