#pragma once
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>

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
        void* whole = mmap(nullptr, mapped + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        mapping = static_cast<char*>(whole) + PAGE;
        if (whole == MAP_FAILED || mprotect(mapping, mapped, PROT_READ | PROT_WRITE)) fail("mmap failed");
        ASAN_POISON_MEMORY_REGION(mapping, start() - mapping);
        ASAN_POISON_MEMORY_REGION(end(), mapping + mapped - end());
    }

    GuardedMemory(const GuardedMemory&) = delete;

    ~GuardedMemory() { mmap(mapping, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0); }

    // Sets every byte to 0xff. Large memory maps one such file over and over, and so takes room
    // only where it is written.
    void fill_with_nan() {
        static constexpr size_t FILE_BYTES = 16 << 20;
        if (mapped < 4 * FILE_BYTES) return void(memset(start(), 0xff, bytes));
        static const int file = [] {
            int file = memfd_create("nan", MFD_CLOEXEC);
            std::string ones(FILE_BYTES, '\xff');
            if (write(file, ones.data(), FILE_BYTES) != FILE_BYTES) fail("cannot write a file in memory");
            return file;
        }();
        for (size_t at = 0; at < mapped; at += FILE_BYTES) {
            void* part = mmap(mapping + at, std::min(FILE_BYTES, mapped - at), PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0);
            if (part == MAP_FAILED) fail("mmap failed");
        }
    }

    char* start() const { return mapping + (mapped - bytes) / ALIGNMENT * ALIGNMENT; }
    char* end() const { return start() + bytes; }
};

}  // namespace emulator
