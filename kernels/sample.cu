// Picks a token and reports log-probabilities by the rule of sampling.rs in crates/device.
//
// A token's weight depends on the best logit of its whole row. So where a sample has several blocks,
// a launch of its own scans the slices first.
#include "sample_draw.cuh"
#include "sample_scan.cuh"

// Fills `memory.top` in no order, and returns how many there are.
DEVICE int find_top(SampleMemory& memory, int top, const Row& row, float own_best) {
    Selector& selector = memory.selector;
    Logits kept = row.logits;
    u32 threshold = selector.kth_best(kept, top, own_best);
    u64 counts = selector.total(
        kept, [&](float x) { return u64(order_of(x) > threshold) << 32 | (order_of(x) == threshold); });
    u32 room = top - u32(counts >> 32);
    int last_tie = row.logits.count;
    if (u32(counts) > room) {
        last_tie = selector.first_past(
            row.logits, [&](float x) { return u32(order_of(x) == threshold); }, [&](u64) { return u64(room - 1); });
    }
    return selector.collect(
        row.logits, [&](int id, float x) { return order_of(x) > threshold || (order_of(x) == threshold && id <= last_tie); },
        [&](u32 place, int id, float x) { memory.top[place] = rank_key(id, order_of(x)); });
}

DEVICE void report(SampleMemory& memory, const Sample& s, const Request& r, const Row& row, Picked& picked) {
    auto shifted = [&](float x) { return (x - row.best) * r.report_scale; };
    float sum = 0.0f, own_best = -infinity();
    row.logits.each([&](int, float x) { sum += fast_exp(shifted(x)), own_best = fmaxf(own_best, x); });
    float log_sum = logf(memory.selector.reduce(sum, Sum()));
    auto logprob = [&](int token) { return fmaxf(shifted(row.logits.values[token]) - log_sum, -3.4028235e38f); };
    picked.logprob = logprob(picked.token);
    if (r.top == 0) return;
    picked.top_count = find_top(memory, r.top, row, own_best);
    if (int(threadIdx.x) >= picked.top_count) return;
    u64 key = memory.top[threadIdx.x];
    int rank = 0;
    for (int i = 0; i < picked.top_count; i++) rank += memory.top[i] > key;
    reinterpret_cast<Alternative*>(s.results + r.top_at)[rank] = {key_index(key), logprob(key_index(key))};
}

DEVICE void scan_logits(const Sample& s) {
    begin_kernel();
    scan_slice(s, Request(s.requests[blockIdx.x]));
}

DEVICE void sample_row(const Sample& s) {
    begin_kernel();
    const Request r = s.requests[blockIdx.x];
    if (gridDim.y == 1) {
        scan_slice(s, r);
        sync_block();
    }
    SliceScan whole = {0, 0, true};
    UNROLL_4 for (u32 slice = 0; slice < gridDim.y; slice++) {
        SliceScan part = s.findings[blockIdx.x].scans[slice];
        whole = {max(whole.raw_best, part.raw_best), max(whole.best, part.best), whole.finite & part.finite};
    }
    Row adjusted(own_row(s, is_adjusted(r) ? s.adjusted : s.logits), whole.best);
    bool has_answer = whole.finite && adjusted.best_token >= 0;
    Picked picked = {-1, 0.0f, 0, r.top_at};
    if (has_answer && r.pick == DRAW) {
        Drawing drawing = {s, r, adjusted};
        if (!drawing.tally_slice()) return;
        picked.token = drawing.token();
    } else if (blockIdx.y > 0) {
        return;
    } else if (has_answer) {
        picked.token = r.pick == BEST ? adjusted.best_token : r.given;
    }
    if (has_answer && r.report != NO_REPORT) {
        Row reported = adjusted;
        if (r.report == REPORT_RAW) reported = Row(own_row(s, s.logits), whole.raw_best);
        report(sample_memory(), s, r, reported, picked);
    }
    if (threadIdx.x == 0) s.picks[blockIdx.x] = picked;
}

KERNEL(scan, Sample, SELECT_THREADS, 1, scan_logits)
KERNEL(sample, Sample, SELECT_THREADS, 1, sample_row)
