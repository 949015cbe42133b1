#include "machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>

#include "counts.h"
#include "memory.h"

// Saves the System V x86-64 callee-saved registers on this stack, and resumes another.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
    .text
    .hidden switch_stack
    .globl switch_stack
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace emulator {

__thread Thread* current;

namespace {

// An odd number of cache lines, or the tops of all stacks would compete for the same cache sets.
constexpr size_t STACK_BYTES = (36 << 10) + 5 * 64;
constexpr size_t MOST_THREADS = 1024;
constexpr size_t MOST_SHARED_BYTES = 256 << 10;

__thread void* scheduler __attribute__((tls_model("initial-exec")));

enum class Order { FORWARD, REVERSE, SHUFFLED };

Order read_order() {
    const char* setting = getenv("WINGBEAT_EMULATED_ORDER");
    std::string name = setting ? setting : "forward";
    if (name == "forward") return Order::FORWARD;
    if (name == "reverse") return Order::REVERSE;
    if (name == "shuffled") return Order::SHUFFLED;
    fail("WINGBEAT_EMULATED_ORDER must be forward, reverse or shuffled");
}

// Fills in the order of so many blocks, warps or lanes.
void put_in_order(unsigned* indices, unsigned count) {
    static const Order order = read_order();
    static __thread uint64_t random __attribute__((tls_model("initial-exec")));
    for (unsigned i = 0; i < count; i++) {
        indices[i] = order == Order::REVERSE ? count - 1 - i : i;
        if (order != Order::SHUFFLED) continue;
        random = random * 6364136223846793005 + 1442695040888963407;
        std::swap(indices[i], indices[(random >> 32) * (i + 1) >> 32]);
    }
}

inline void pause(Thread::State state) {
    Thread *self = current, *next = self->next;
    self->state = state;
    if (!next) return switch_stack(&self->stack_pointer, scheduler);
    current = next;
    // A switch mostly waits for the stack that it resumes.
    if (next->next) {
        for (int at = 0; at < 256; at += 64) __builtin_prefetch(static_cast<char*>(next->next->stack_pointer) + at);
    }
    switch_stack(&self->stack_pointer, next->stack_pointer);
}

void start_thread() {
    const Launch& launch = *current->block->launch;
    launch.kernel->body(launch.arguments.data());
    if (!current->copies.empty()) fail("a thread ended with a copy in flight");
    Index block = current->block->index;
    if (block.x + block.y + block.z == 0 && !current->inputs_ready) fail("the first block never waited");
    pause(Thread::DONE);
}

// Until every lane is at a barrier or done.
void run_warp(Thread* lanes) {
    unsigned order[32];
    put_in_order(order, 32);
    while (true) {
        Thread* first = nullptr;
        for (int i = 31; i >= 0; i--) {
            Thread& lane = lanes[order[i]];
            if (lane.state != Thread::DONE) lane.next = first, first = &lane;
        }
        if (!first) return;
        current = first;
        switch_stack(&scheduler, first->stack_pointer);

        void* operands[32];
        int arrived = 0;
        for (int i = 0; i < 32; i++) {
            if (lanes[i].state != Thread::AT_WARP_OPERATION) continue;
            operands[arrived++] = lanes[i].operands;
            if (lanes[i].operation != lanes[0].operation) fail("a warp is at different operations");
        }
        if (counting) counting->settle_warp();
        if (arrived == 0) return;
        if (arrived < 32) fail("lanes are missing from a warp operation");
        lanes[0].operation(operands);
    }
}

struct Machine {
    GuardedMemory stacks{MOST_THREADS * STACK_BYTES};
    GuardedMemory shared{MOST_SHARED_BYTES};
    std::vector<Thread> threads{MOST_THREADS};

    // Otherwise each switch would also miss the TLB.
    Machine() { madvise(stacks.start(), stacks.bytes, MADV_HUGEPAGE); }

    void run_block(const Launch& launch, Index index) {
        Block block = {&launch, index, {launch.threads, 1, 1},
                       shared.end() - (launch.shared_bytes + 127) / 128 * 128};
        ordering->begin_block(launch.threads);
        memset(block.shared, 0xff, launch.shared_bytes);
        for (unsigned i = 0; i < launch.threads; i++) {
            Thread& thread = threads[i];
            thread.index = {i, 0, 0};
            thread.block = &block;
            thread.state = Thread::RUNNING;
            thread.inputs_ready = false;
            auto top = reinterpret_cast<void**>(stacks.start() + (i + 1) * STACK_BYTES);
            top[-2] = reinterpret_cast<void*>(start_thread);
            thread.stack_pointer = top - 8;
        }
        for (unsigned done = 0; done < launch.threads;) {
            unsigned warps[MOST_THREADS / 32];
            put_in_order(warps, launch.threads / 32);
            for (unsigned i = 0; i < launch.threads / 32; i++) run_warp(&threads[32 * warps[i]]);
            done = std::count_if(threads.begin(), threads.begin() + launch.threads,
                                 [](const Thread& thread) { return thread.state == Thread::DONE; });
            if (done != 0 && done != launch.threads) fail("threads are missing from a barrier");
            if (done == 0) ordering->barrier();
        }
        current = nullptr;
    }
};

}  // namespace

std::vector<const Kernel*>& kernels() {
    static std::vector<const Kernel*> all;
    return all;
}

void run(const Launch& launch, Ordering::Flaw flaw) {
    thread_local Machine machine;
    // A library that is loaded late has little room for thread-local variables.
    thread_local auto checker = std::make_unique<Ordering>();
    ordering = checker.get(), checker->flaw = flaw;
    Index grid = launch.grid;
    ordering->begin_launch();
    if (counting) {
        counting->begin_launch(launch.kernel->name, grid.x * grid.y * grid.z);
        counting->add_to_kernel("warps", grid.x * grid.y * grid.z * launch.threads / 32);
    }
    std::vector<unsigned> blocks(grid.x * grid.y * grid.z);
    put_in_order(blocks.data(), blocks.size());
    for (unsigned i : blocks) {
        machine.run_block(launch, {i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y});
    }
}

void join_warp(WarpOperation operation, void* operands) {
    current->operation = operation;
    current->operands = operands;
    pause(Thread::AT_WARP_OPERATION);
}

void join_block() { pause(Thread::AT_BARRIER); }

void fail(const char* problem) {
    fprintf(stderr, "emulated GPU: %s\n", problem);
    if (current) {
        Index block = current->block->index;
        fprintf(stderr, "  in %s, block (%u, %u, %u), thread %u\n", current->block->launch->kernel->name,
                block.x, block.y, block.z, current->index.x);
    }
    abort();
}

}  // namespace emulator
