#pragma once
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include "machine.h"

namespace emulator {

// Memory that ends at an inaccessible page. Its addresses are never used again.
class GuardedMemory {
    static constexpr size_t PAGE = 4096;
    // As the real driver's.
    static constexpr size_t ALIGNMENT = 256;
    size_t mapped;
    char* mapping;

public:
    const size_t bytes;

    explicit GuardedMemory(size_t bytes) : mapped((bytes + PAGE - 1) / PAGE * PAGE), bytes(bytes) {
        void* whole = mmap(nullptr, mapped + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mapping = static_cast<char*>(whole) + PAGE;
        if (whole == MAP_FAILED || mprotect(mapping, mapped, PROT_READ | PROT_WRITE)) fail("mmap failed");
        ASAN_POISON_MEMORY_REGION(mapping, start() - mapping);
        ASAN_POISON_MEMORY_REGION(end(), mapping + mapped - end());
    }

    GuardedMemory(const GuardedMemory&) = delete;

    ~GuardedMemory() { mmap(mapping, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0); }

    char* start() const { return mapping + (mapped - bytes) / ALIGNMENT * ALIGNMENT; }
    char* end() const { return start() + bytes; }
};

}  // namespace emulator
