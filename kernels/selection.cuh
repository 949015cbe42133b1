// Searches of a row of logits by one block, without sorting it. Amounts are integers, so the order
// in which threads add them changes nothing.
#pragma once
#include "common.cuh"

constexpr int SELECT_WARPS = 16;
constexpr int SELECT_THREADS = 32 * SELECT_WARPS;
constexpr int SHORTLIST = 4096;

struct Logits {
    // The values must be readable up to a multiple of 4.
    const float* values;
    int count;

    DEVICE int fours() const { return divide_up(count, 4); }

    // Calls visit(id, logit) for the tokens that are not banned in every `stride`th group of four.
    template <class Visit> DEVICE void visit_fours(int first, int end, int stride, Visit visit) const {
        NO_UNROLL for (int start = first; start < end; start += 4 * stride) {
            float x[4][4];
            UNROLL for (int i = 0; i < 4; i++) {
                spread(load<float4>(values + 4 * min(start + i * stride, end - 1)), x[i]);
            }
            UNROLL for (int i = 0; i < 16; i++) {
                int four = start + i / 4 * stride, id = 4 * four + i % 4;
                if (four < end && id < count && x[i / 4][i % 4] != -infinity()) visit(id, x[i / 4][i % 4]);
            }
        }
    }

    template <class Visit> DEVICE void each(Visit visit) const {
        visit_fours(threadIdx.x, fours(), SELECT_THREADS, visit);
    }
};

struct Selector {
    alignas(16) float shortlist[SHORTLIST];
    u64 parts[SELECT_WARPS];
    // Each value of a byte has a 64-bit sum, kept in halves because 32-bit atomics are much faster.
    u32 low[256];
    u32 high[256];
    u32 listed;

    template <class T, class Combine> DEVICE T reduce(T value, Combine combine) {
        return reduce_block<SELECT_WARPS>(value, combine, parts);
    }

    template <class Amount> DEVICE u64 total(Logits logits, Amount amount) {
        u64 sum = 0;
        logits.each([&](int, float x) { sum += amount(x); });
        return reduce(sum, Sum());
    }

    // Calls put(place, id, logit) for the wanted tokens, in no order, and counts them.
    template <class Wanted, class Put> DEVICE int collect(Logits logits, Wanted wanted, Put put) {
        sync_block();
        if (threadIdx.x == 0) listed = 0;
        sync_block();
        logits.each([&](int id, float x) {
            if (wanted(id, x)) put(atomic_add(&listed, 1), id, x);
        });
        sync_block();
        return listed;
    }

    // Returns a short list of the wanted logits if they fit in one, and otherwise the whole list.
    template <class Wanted> DEVICE Logits narrow_to(Logits logits, Wanted wanted) {
        int count = collect(logits, [&](int, float x) { return wanted(x); }, [&](u32 place, int, float x) {
            if (place < SHORTLIST) shortlist[place] = x;
        });
        return count <= SHORTLIST ? Logits{shortlist, count} : logits;
    }

    // Finds, a byte at a time, the highest order such that the tokens that reach it amount to
    // `needed`. Returns zero if all of them fall short.
    template <class Amount> DEVICE u32 threshold(Logits logits, u64 needed, Amount amount) {
        u32 found = 0;
        NO_UNROLL for (int shift = 24; shift >= 0; shift -= 8) {
            sync_block();
            if (threadIdx.x < 256) low[threadIdx.x] = high[threadIdx.x] = 0;
            sync_block();
            logits.each([&](int, float x) {
                u32 byte = (order_of(x) ^ found) >> shift, size = byte < 256 ? amount(x) : 0;
                if (size && atomic_add(&low[byte], size) + size < size) atomic_add(&high[byte], 1);
            });
            sync_block();
            if (warp_index() == 0) choose_byte(needed);
            sync_block();
            found |= u32(parts[0]) << shift;
            needed -= parts[1];
        }
        return found;
    }

    // Leaves the byte in parts[0], and the amount above it in parts[1].
    DEVICE void choose_byte(u64 needed) {
        int lane = lane_index();
        auto amount = [&](int byte) { return u64(high[byte]) << 32 | low[byte]; };
        u64 run = 0, above = 0;
        for (int i = 0; i < 8; i++) run += amount(8 * lane + i);
        for (int mask = 1; mask < 32; mask *= 2) {
            u64 other = shuffle_xor(run, mask);
            if (!(lane & mask)) above += other;
            run += other;
        }
        for (int byte = 8 * lane + 7; byte >= 8 * lane; byte--) {
            if (above < needed && (above + amount(byte) >= needed || byte == 0)) {
                parts[0] = byte, parts[1] = above;
            }
            above += amount(byte);
        }
    }

    // Returns the kth best logit's order. `own_best` is the best that this thread saw in `each`.
    // The kth best of those is a floor that few tokens reach, and `logits` is narrowed to them.
    DEVICE u32 kth_best(Logits& logits, u32 k, float own_best) {
        u32 floor = 0;
        NO_UNROLL for (int round = 0; round < 2; round++) {
            Logits list = {shortlist, SELECT_THREADS};
            if (round == 0) {
                sync_block();
                shortlist[threadIdx.x] = own_best;
            } else {
                list = logits = narrow_to(logits, [&](float x) { return order_of(x) >= floor; });
            }
            floor = threshold(list, k, [](float) { return 1u; });
        }
        return floor;
    }

    // Finds the first token at which the running amount exceeds target(total). Each round, the
    // warps share out what is left of the row.
    template <class Amount, class Target> DEVICE int first_past(Logits logits, Amount amount, Target target) {
        int first = 0, end = logits.fours();
        u64 left = 0;
        bool first_round = true;
        do {
            int share = divide_up(end - first, SELECT_WARPS), start = first + warp_index() * share;
            u64 sum = 0;
            logits.visit_fours(start + lane_index(), min(start + share, end), 32,
                               [&](int, float x) { sum += amount(x); });
            sum = reduce(sum, Sum());
            if (first_round) left = target(sum);
            first_round = false;
            for (int warp = 0; warp < SELECT_WARPS - 1 && parts[warp] <= left; warp++) {
                left -= parts[warp], first += share;
            }
            end = min(first + share, end);
        } while (end - first > 1);
        int id = 4 * first;
        for (; id < min(4 * first + 3, logits.count - 1); id++) {
            float x = logits.values[id];
            u32 size = x == -infinity() ? 0 : amount(x);
            if (size > left) break;
            left -= size;
        }
        return id;
    }
};
