// Checks that a block reads what another block of the same launch wrote only as PTX's memory model
// allows. The emulator runs blocks one at a time, so a missing fence would otherwise go unnoticed.
//
// The writer must release: a fence, and then an atomic on global memory. The reader must acquire: an
// atomic, and then a fence. A block barrier extends either to the block's other threads. The read
// itself must bypass L1. Only accesses through load(), load_fresh(), store() and copies are seen.
#pragma once
#include <array>
#include <bitset>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace emulator {

class Ordering {
    // The writes that one thread made between two of its fences or barriers.
    struct Batch {
        unsigned block;
        // The number of the atomic that released them, or zero.
        unsigned released_by;
    };

    // Batches, by whether a fence has followed them yet.
    struct Unreleased {
        std::vector<unsigned> unfenced, fenced;
    };

    struct ThreadState : Unreleased {
        // Zero if it has not written since its last fence or barrier.
        unsigned open_batch = 0;
        unsigned last_atomic = 0;
        // It sees what the atomics up to this number released.
        unsigned acquired = 0;
    };

    std::vector<Batch> batches;
    // For each 16 bytes, the batch that last wrote each two of them, or zero.
    std::unordered_map<uintptr_t, std::array<unsigned, 8>> writers;
    // By a hash of the address's page. Most reads are of other pages, and so need no look-up.
    std::bitset<1 << 16> written_pages;
    std::vector<ThreadState> threads;
    // Whether any thread has written or fenced since the last barrier.
    bool has_changed = false;
    // What the block's threads had written before its last barrier.
    Unreleased before_barrier;
    unsigned block = 0;
    unsigned atomics = 0;

    ThreadState& own();

public:
    // Mistakes that a kernel could make, for the tests of this check.
    enum Flaw { NONE, NO_RELEASE_FENCE, NO_ACQUIRE_FENCE, CACHED_LOADS } flaw = NONE;

    void begin_launch();
    void begin_block(unsigned thread_count);
    void barrier();

    // These are for the running thread.
    void fence();
    void atomic();
    void write(const void* address, unsigned size);
    void read(const void* address, unsigned size, bool bypasses_l1);
};

// That of the launch that this host thread is running.
extern __thread Ordering* ordering __attribute__((tls_model("initial-exec")));

}  // namespace emulator
