#include "ordering.h"

#include <algorithm>
#include <utility>

#include "machine.h"

namespace emulator {
namespace {

void move_all(std::vector<unsigned>& from, std::vector<unsigned>& to) {
    to.insert(to.end(), from.begin(), from.end());
    from.clear();
}

uint16_t page_hash(uintptr_t address) { return address >> 12; }

}  // namespace

__thread Ordering* ordering;

Ordering::ThreadState& Ordering::own() { return threads[current->index.x]; }

void Ordering::begin_launch() {
    written_pages.reset();
    batches.assign(1, {});
    // clear() would take as long as the largest launch so far.
    writers = decltype(writers)();
    block = atomics = 0;
}

void Ordering::begin_block(unsigned thread_count) {
    block++;
    threads.assign(thread_count, {});
    before_barrier = {};
}

void Ordering::barrier() {
    if (!std::exchange(has_changed, false)) return;
    unsigned acquired = 0;
    for (const ThreadState& thread : threads) acquired = std::max(acquired, thread.acquired);
    for (ThreadState& thread : threads) {
        move_all(thread.unfenced, before_barrier.unfenced);
        move_all(thread.fenced, before_barrier.fenced);
        thread.open_batch = 0, thread.acquired = acquired;
    }
}

void Ordering::fence() {
    ThreadState& thread = own();
    has_changed = true;
    if (flaw != NO_ACQUIRE_FENCE) thread.acquired = std::max(thread.acquired, thread.last_atomic);
    if (flaw == NO_RELEASE_FENCE) return;
    move_all(thread.unfenced, thread.fenced);
    thread.fenced.insert(thread.fenced.end(), before_barrier.unfenced.begin(), before_barrier.unfenced.end());
    thread.open_batch = 0;
}

void Ordering::atomic() {
    ThreadState& thread = own();
    thread.last_atomic = ++atomics;
    for (std::vector<unsigned>* fenced : {&thread.fenced, &before_barrier.fenced}) {
        for (unsigned batch : *fenced) {
            if (!batches[batch].released_by) batches[batch].released_by = atomics;
        }
        fenced->clear();
    }
}

void Ordering::write(const void* address, unsigned size) {
    ThreadState& thread = own();
    if (!thread.open_batch) {
        has_changed = true;
        thread.open_batch = batches.size();
        thread.unfenced.push_back(thread.open_batch);
        batches.push_back({block, 0});
    }
    uintptr_t at = uintptr_t(address);
    written_pages[page_hash(at)] = true;
    std::fill_n(&writers[at / 16][at % 16 / 2], (size + 1) / 2, thread.open_batch);
}

void Ordering::read(const void* address, unsigned size, bool bypasses_l1) {
    uintptr_t at = uintptr_t(address);
    if (!written_pages[page_hash(at)]) return;
    auto found = writers.find(at / 16);
    if (found == writers.end()) return;
    for (unsigned offset = 0; offset < size; offset += 2) {
        unsigned index = found->second[(at + offset) % 16 / 2];
        const Batch& batch = batches[index];
        if (!index || batch.block == block) continue;
        if (!batch.released_by) fail("a block reads what another wrote with no fence and atomic after it");
        if (batch.released_by > own().acquired) fail("a block reads another's write with no atomic and fence before it");
        if (!bypasses_l1 || flaw == CACHED_LOADS) fail("a block reads another's write through L1");
    }
}

}  // namespace emulator
