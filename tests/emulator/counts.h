// What the work of one host thread would cost on a GPU: calls, bytes, bank conflicts and sectors.
#pragma once
#include <map>
#include <string>

#include "machine.h"

namespace emulator {

enum Access { READ, WRITE, READ_WEIGHTS };

// The place of an access in the source.
struct Site {
    const char* file;
    int line;

    static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
};

class Counts {
    // One instruction of one warp.
    struct Request {
        unsigned size;
        std::vector<std::pair<unsigned, uintptr_t>> lanes;
    };
    using Key = std::tuple<const char*, int, bool>;

    std::map<std::string, std::map<std::string, uint64_t>> totals;
    std::map<std::string, uint64_t>* kernel = nullptr;
    // The nth access that each lane makes from a site belongs to that site's nth request.
    std::map<Key, std::vector<Request>> requests;
    std::map<std::pair<Key, unsigned>, size_t> made;

    void settle_shared(const Request& request);
    void settle_global(const Request& request);

public:
    void add(const char* name, uint64_t amount = 1) { totals["host"][name] += amount; }
    void add_to_kernel(const char* name, uint64_t amount) { (*kernel)[name] += amount; }
    void begin_launch(const char* name, unsigned blocks);
    void record(Site site, Access access, const void* address, unsigned size);
    // Called wherever a warp's lanes have met.
    void settle_warp();
    std::string json() const;
};

// Null unless this thread is counting.
extern __thread Counts* counting __attribute__((tls_model("initial-exec")));

}  // namespace emulator
