// How queries, keys and values reach shared memory.
//
// They lie there in slabs of 64 dimensions, so that heads of any size need little room. The queries'
// slabs come first and stay. The keys and then the values of each split pass through a ring.
#pragma once
#include "attention.cuh"

constexpr int SLAB_VALUES = 64;
constexpr int SLAB_BYTES = 2 * SLAB_VALUES * SPLIT_TOKENS;
constexpr int MOST_SLABS = 8;

// A row is eight chunks of 16 bytes. Each of eight rows has them in another order, which spreads the
// rows of a matrix over all banks.
DEVICE int slab_offset(u32 row, u32 chunk) { return 128 * row + 16 * (chunk ^ row % 8); }

// Each slab has `rows`, of which those past the tile's queries are zeros.
DEVICE void fetch_queries(const TileWork& work, int rows) {
    int chunk = threadIdx.x % 8;
    NO_UNROLL for (int row = threadIdx.x / 8; row < rows; row += 4 * ATTENTION_WARPS) {
        int query = min(row, work.tile().queries - 1);
        const Half* from = query_address(work.heads(), work.tile().row + work.row_offset(query), work.head(query));
        char* to = shared_memory() + slab_offset(row, chunk);
        NO_UNROLL for (int column = 8 * chunk; column < work.heads().key_pitch;
                       column += SLAB_VALUES, to += 128 * rows) {
            copy_async_or_zero(to, from + column, row == query);
        }
    }
}

// Half of the threads fetch each of a split's two pages, eight threads to a slot.
struct SlabRing {
    const Attention& a;
    // The ring starts so many bytes into shared memory.
    int start;
    int stages;
    int stage = 0;
    // These are of the split that is being fetched: the next slab, this thread's first slot, how many
    // positions are needed from its start on, and its place in the step buffer's page table.
    int slab = 0;
    const Half* own_slot;
    int positions;
    int pages;
    // A page is looked up one split before it is needed.
    int next_page;

    DEVICE SlabRing(const TileWork& work, int start)
        : a(work.a), start(start), stages(min(u32(a.shared_bytes - start) / SLAB_BYTES, u32(MOST_SLABS))),
          positions(min(work.last_position() + 1, (work.piece_last() + 1) * SPLIT_TOKENS) -
                    work.piece_first() * SPLIT_TOKENS),
          pages(work.tile().pages[a.pool] + work.piece_first() * SPLIT_PAGES) {
        own_slot = slot_in(look_up(0)), next_page = look_up(SPLIT_TOKENS);
    }

    static DEVICE int own_row() { return thread_index() / 64 * PAGE_TOKENS + thread_index() / 8 % 8; }

    DEVICE int look_up(int ahead) const {
        return a.step_buffer[pages + u32(min(ahead + own_row(), positions - 1)) / PAGE_TOKENS];
    }

    DEVICE const Half* slot_in(int page) const {
        const Heads& h = a.placement.heads;
        return page_address(h, page, kv_head()) + u32(own_row()) % PAGE_TOKENS * h.slot_pitch;
    }

    // The next kernels are already competing for bandwidth, so the first pages are prefetched early.
    DEVICE void prefetch_pages() const {
        int pitch = a.placement.heads.slot_pitch;
        NO_UNROLL for (int column = threadIdx.x % 8 * SLAB_VALUES; column < pitch; column += 8 * SLAB_VALUES) {
            UNROLL for (int i = 0; i < PAGE_TOKENS; i += 8) {
                prefetch(own_slot + i * pitch + column);
                prefetch(slot_in(next_page) + i * pitch + column);
            }
        }
    }

    DEVICE void fill() {
        NO_UNROLL for (int into = 0; into < stages - 1; into++) fetch(into);
    }

    // Waits for the next slab, and returns where it is.
    DEVICE int next() {
        wait_until_pending<MOST_SLABS - 2>(stages - 2);
        sync_block();
        fetch((stage ? stage : stages) - 1);
        int arrived = start + stage * SLAB_BYTES;
        stage = stage + 1 == stages ? 0 : stage + 1;
        return arrived;
    }

    // Slots past the last position may hold anything, and zero times NaN is NaN.
    DEVICE void fetch(int into) {
        const Heads& h = a.placement.heads;
        bool is_key = slab < a.key_slabs;
        int column = (is_key ? slab : slab - a.key_slabs) * SLAB_VALUES + thread_index() % 8 * 8;
        if (positions > 0 && column < (is_key ? h.key_pitch : a.value_pitch)) {
            const Half* from = own_slot + u32((is_key ? 0 : h.value_start) + column);
            char* to = shared_memory() + start + into * SLAB_BYTES + slab_offset(own_row(), thread_index() % 8);
            UNROLL for (int i = 0; i < PAGE_TOKENS; i += 8) {
                copy_async_or_zero(to + 128 * i, from + i * h.slot_pitch, own_row() + i < positions);
            }
        }
        commit_copies();
        if (++slab < a.slabs) return;
        slab = 0, positions -= SPLIT_TOKENS, pages += SPLIT_PAGES;
        own_slot = slot_in(next_page);
        if (positions > SPLIT_TOKENS) next_page = look_up(SPLIT_TOKENS);
    }
};
