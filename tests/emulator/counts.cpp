#include "counts.h"

#include <algorithm>
#include <set>

namespace emulator {

__thread Counts* counting;

void Counts::begin_launch(const char* name, unsigned blocks) {
    kernel = &totals[name];
    (*kernel)["launches"]++;
    (*kernel)["blocks"] += blocks;
}

void Counts::record(Site site, Access access, const void* address, unsigned size) {
    bool shared = is_shared(address);
    if (!shared && access != WRITE) (*kernel)[access == READ ? "other_bytes" : "weight_bytes"] += size;
    if (!shared && access == WRITE) return;
    Key key = {site.file, site.line, shared};
    unsigned lane = current->index.x % 32;
    size_t nth = made[{key, lane}]++;
    std::vector<Request>& list = requests[key];
    if (list.size() <= nth) list.push_back({size, {}});
    list[nth].lanes.push_back({lane, uintptr_t(address)});
}

void Counts::settle_warp() {
    for (auto& [key, list] : requests) {
        for (const Request& request : list) std::get<bool>(key) ? settle_shared(request) : settle_global(request);
    }
    requests.clear();
    made.clear();
}

// As many lanes as ask for 128 bytes are served together, one word from each of 32 banks a pass.
void Counts::settle_shared(const Request& request) {
    unsigned together = 128 / std::max(request.size, 4u);
    for (unsigned first = 0; first < 32; first += together) {
        std::set<uintptr_t> words;
        for (auto [lane, address] : request.lanes) {
            if (lane - first >= together) continue;
            for (unsigned at = 0; at < request.size; at += 4) words.insert((address + at) / 4);
        }
        if (words.empty()) continue;
        unsigned banks[32] = {};
        for (uintptr_t word : words) banks[word % 32]++;
        (*kernel)["shared_passes"]++;
        (*kernel)["bank_conflicts"] += *std::max_element(banks, banks + 32) - 1;
    }
}

// Memory is read in sectors of 32 bytes. Any more than the bytes need are wasted.
void Counts::settle_global(const Request& request) {
    std::set<uintptr_t> addresses, sectors;
    for (auto [lane, address] : request.lanes) addresses.insert(address), sectors.insert(address / 32);
    (*kernel)["sectors"] += sectors.size();
    (*kernel)["wasted_sectors"] += sectors.size() - std::min(sectors.size(), (addresses.size() * request.size + 31) / 32);
}

std::string Counts::json() const {
    std::string text;
    for (auto& [name, values] : totals) {
        std::string fields;
        for (auto& [field, value] : values) fields += (fields.empty() ? "\"" : ",\"") + field + "\":" + std::to_string(value);
        text += (text.empty() ? "\"" : ",\"") + name + "\":{" + fields + "}";
    }
    return "{" + text + "}";
}

}  // namespace emulator

// For tests: starts to count this thread's work.
extern "C" void emulator_start_counting() { emulator::counting = new emulator::Counts(); }

// Stops, and returns the counts as JSON that lasts until the thread's next call.
extern "C" const char* emulator_stop_counting() {
    thread_local std::string text;
    text = emulator::counting->json();
    delete emulator::counting;
    emulator::counting = nullptr;
    return text.c_str();
}
