// The allocations of one GPU, or the host's pinned ones.
#pragma once
#include <cuda.h>

#include <map>
#include <memory>
#include <mutex>

#include "memory.h"

namespace emulator {

class Heap {
    std::mutex mutex;
    std::map<const char*, std::unique_ptr<GuardedMemory>> blocks;
    size_t taken = 0;

public:
    size_t capacity = SIZE_MAX;

    // New memory reads as NaN.
    CUresult allocate(void* address, size_t bytes) {
        if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
        std::lock_guard lock(mutex);
        if (bytes > capacity - taken) return CUDA_ERROR_OUT_OF_MEMORY;
        auto block = std::make_unique<GuardedMemory>(bytes);
        block->fill_with_nan();
        char* start = block->start();
        memcpy(address, &start, sizeof start);
        blocks[start] = std::move(block);
        taken += bytes;
        return CUDA_SUCCESS;
    }

    void release(const void* start) {
        std::lock_guard lock(mutex);
        auto block = blocks.find(static_cast<const char*>(start));
        if (block == blocks.end()) fail("memory was freed that is not allocated here");
        taken -= block->second->bytes;
        blocks.erase(block);
    }

    bool holds(const void* start, size_t bytes) {
        std::lock_guard lock(mutex);
        auto after = blocks.upper_bound(static_cast<const char*>(start));
        if (after == blocks.begin()) return false;
        const GuardedMemory& block = *(--after)->second;
        return bytes <= block.bytes && uintptr_t(start) <= uintptr_t(block.end()) - bytes;
    }

    size_t available() {
        std::lock_guard lock(mutex);
        return capacity - taken;
    }
};

}  // namespace emulator
