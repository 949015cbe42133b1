// Copies the starts of pages. One block for each layer and KV head does all the copies in order,
// and a thread always has the same bytes of a page, so one copy may read what another wrote.
#include "cache.cuh"

constexpr int COPY_THREADS = 256;

struct PageCopy {
    int from;
    int to;
    int tokens;
};

struct CopyPages {
    // These are the first layer's heads.
    Heads heads;
    const PageCopy* copies;
    int count;
    int layer_pages;
};

DEVICE void copy_head(const CopyPages& c) {
    begin_kernel();
    int layer_start = blockIdx.x * c.layer_pages;
    for (int i = 0; i < c.count; i++) {
        PageCopy copy = c.copies[i];
        const Half* from = page_address(c.heads, layer_start + copy.from, blockIdx.y);
        Half* to = page_address(c.heads, layer_start + copy.to, blockIdx.y);
        for (int at = 8 * threadIdx.x; at < copy.tokens * c.heads.slot_pitch; at += 8 * COPY_THREADS) {
            store(to + at, load<uint4>(from + at));
        }
    }
}

KERNEL(copy_pages, CopyPages, COPY_THREADS, 4, copy_head)
