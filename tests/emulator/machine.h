// Runs a kernel's threads as fibers on the CPU. Blocks run one at a time, and each warp runs all
// the way to its next block barrier before another starts, which turns races into wrong answers.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ordering.h"

namespace emulator {

struct Index {
    unsigned x, y, z;
};

struct Kernel {
    const char* name;
    size_t argument_bytes;
    unsigned most_threads;
    void (*body)(const void* arguments);
    void (*clear_padding)(void* arguments);
};

struct Launch {
    const Kernel* kernel;
    Index grid;
    unsigned threads;
    unsigned shared_bytes;
    std::vector<uint64_t> arguments;
};

// Computes an instruction for a whole warp, given each lane's operands.
using WarpOperation = void (*)(void* const* operands);

struct PendingCopy {
    void* to;
    // Null for zeros.
    const void* from;
    unsigned group;
};

struct Block {
    const Launch* launch;
    Index index;
    Index size;
    char* shared;
};

struct Thread {
    enum State { RUNNING, AT_WARP_OPERATION, AT_BARRIER, DONE };

    Index index;
    const Block* block;
    State state;
    WarpOperation operation;
    void* operands;
    void* stack_pointer;
    // The lane that runs after this one, or null.
    Thread* next;
    bool inputs_ready;
    unsigned committed_groups;
    std::vector<PendingCopy> copies;
};

extern __thread Thread* current __attribute__((tls_model("initial-exec")));

// This is 90 for sm_90.
extern const int architecture;

std::vector<const Kernel*>& kernels();
void run(const Launch& launch, Ordering::Flaw flaw);

// For the running thread.
void join_warp(WarpOperation operation, void* operands);
void join_block();
[[noreturn]] void fail(const char* problem);

inline bool is_shared(const void* address) {
    return uintptr_t(address) - uintptr_t(current->block->shared) < current->block->launch->shared_bytes;
}

}  // namespace emulator
