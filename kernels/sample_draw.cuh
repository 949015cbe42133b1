// Draws a token. Each block weighs its slice and lists the tokens that top-k or top-p could keep.
// The last to finish finds the threshold in those lists, and the token in one slice.
#pragma once
#include "sample.cuh"

constexpr float FULL_WEIGHT = 2147483648.0f;

struct Drawing {
    const Sample& s;
    const Request& r;
    const Row& row;
    SampleMemory& memory = sample_memory();
    Selector& selector = memory.selector;
    bool by_count = r.top_k > 0 && r.top_k < u32(s.vocabulary);
    bool by_weight = r.top_p < 1.0f;
    // Tokens below this order have no weight.
    u32 threshold = 0;

    DEVICE u32 weight(float x) const {
        float share = fast_exp((x - row.best) * r.inverse_temperature);
        return order_of(x) >= threshold ? u32(share * FULL_WEIGHT) : 0u;
    }

    DEVICE u32 kept_weight(float x) const { return weight(x) >= r.least_weight ? weight(x) : 0u; }
    DEVICE float* list(int slice) const { return s.lists + (blockIdx.x * gridDim.y + slice) * SHORTLIST; }

    // Returns a lower bound on the order of the tokens that are kept, computed from the peaks alone.
    DEVICE u32 floor() const {
        Logits peaks = {s.findings[blockIdx.x].peaks, SELECT_THREADS};
        if (by_count) return selector.threshold(peaks, r.top_k, [](float) { return 1u; });
        // Even if every token had this weight, together they would weigh less than top-p leaves out.
        float spare = (1.0f - r.top_p) * float(selector.total(peaks, [&](float x) { return weight(x); }));
        return order_of(row.best + logf(0.9f * spare / FULL_WEIGHT / float(s.vocabulary)) / r.inverse_temperature);
    }

    // Returns whether this block is the sample's last.
    DEVICE bool tally_slice() const {
        Logits slice = slice_of(s, row.logits, blockIdx.y);
        SliceTally tally = {};
        if (by_count || by_weight) {
            u32 least = floor();
            tally.listed = selector.collect(
                slice, [&](int, float x) { return order_of(x) >= least; },
                [&](u32 place, int, float x) { if (place < SHORTLIST) store(list(blockIdx.y) + place, x); });
        }
        if (!by_count) {
            tally.weight = selector.total(slice, [&](float x) { return by_weight ? weight(x) : kept_weight(x); });
        }
        if (threadIdx.x == 0) store(&s.findings[blockIdx.x].tallies[blockIdx.y], tally);
        return arrives_last(s.counters + blockIdx.x, 1, gridDim.y);
    }

    DEVICE SliceTally tally_before(int slice) const {
        SliceTally sum = {};
        for (int i = 0; i < slice; i++) sum.weight += memory.tallies[i].weight, sum.listed += memory.tallies[i].listed;
        return sum;
    }

    DEVICE Logits join_lists(int count) const {
        NO_UNROLL for (int i = threadIdx.x; i < count; i += SELECT_THREADS) {
            u32 slice = 0, place = i;
            for (; place >= memory.tallies[slice].listed; slice++) place -= memory.tallies[slice].listed;
            selector.shortlist[i] = load_fresh<float>(list(slice) + place);
        }
        sync_block();
        return {selector.shortlist, count};
    }

    DEVICE void raise_threshold(Logits kept, u64 total) {
        auto amount = [&](float x) { return weight(x); };
        if (by_count) threshold = selector.threshold(kept, r.top_k, [](float) { return 1u; });
        if (!by_weight) return;
        if (by_count) total = selector.total(kept, amount);
        threshold = selector.threshold(kept, min(max(u64(ceil(double(r.top_p) * double(total))), u64(1)), total), amount);
    }

    // Each warp weighs what is kept of one slice's list.
    DEVICE void weigh_lists() const {
        int slice = warp_index();
        u64 sum = 0;
        if (slice < int(gridDim.y)) {
            const float* own = selector.shortlist + tally_before(slice).listed;
            for (u32 i = lane_index(); i < memory.tallies[slice].listed; i += 32) sum += kept_weight(own[i]);
        }
        sum = reduce_warp(sum, Sum());
        sync_block();
        if (lane_index() == 0) memory.tallies[slice].weight = sum;
        sync_block();
    }

    // Only the sample's last block calls this.
    DEVICE int token() {
        if (threadIdx.x < gridDim.y) {
            const SliceTally& tally = s.findings[blockIdx.x].tallies[threadIdx.x];
            memory.tallies[threadIdx.x] = {load_fresh<u64>(&tally.weight), load_fresh<u64>(&tally.listed)};
        }
        sync_block();
        SliceTally whole = tally_before(gridDim.y);
        // Lists that do not fit are dropped, and the whole row is searched instead.
        bool sliced = whole.listed <= SHORTLIST;
        if (by_count || by_weight) {
            raise_threshold(sliced ? join_lists(whole.listed) : row.logits, whole.weight);
            if (sliced) weigh_lists();
        }
        u64 random = u64(r.random_high) << 32 | r.random_low;
        u64 left = multiply_high(random, tally_before(gridDim.y).weight);
        u32 slice = 0;
        for (; sliced && slice + 1 < gridDim.y && memory.tallies[slice].weight <= left; slice++) {
            left -= memory.tallies[slice].weight;
        }
        return slice_start(s, slice) + selector.first_past(
            sliced ? slice_of(s, row.logits, slice) : row.logits, [&](float x) { return kept_weight(x); },
            [&](u64 total) { return sliced ? left : multiply_high(random, total); });
    }
};
