// A stand-in for libcuda with one small GPU. It has the calls that Wingbeat makes, declared by
// NVIDIA's own header. A stream's work runs only once the host waits for it, so a host that reads
// a result early, or reuses a staging buffer early, gets wrong answers.
#include <cuda.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "counts.h"
#include "memory.h"

using namespace emulator;
using Clock = std::chrono::steady_clock;

struct CUfunc_st {
    const Kernel* kernel;
    unsigned most_shared_bytes = 48 << 10;
};

struct CUmod_st {
    std::deque<CUfunc_st> functions;
};

struct CUgraph_st {
    std::vector<Launch> launches;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

long setting(const char* name, long otherwise) {
    const char* text = getenv(name);
    return text ? atol(text) : otherwise;
}

// A block may have as much as on a real GPU of this architecture.
int most_shared_bytes() {
    return (architecture < 80 ? 64 : architecture == 80 ? 163 : architecture == 90 ? 227 : 99) << 10;
}

thread_local CUcontext context;

// After so many kernels, or never if that is negative, a stream has this status for good.
struct Fault {
    long launches = setting("WINGBEAT_EMULATED_FAULT", -1);
    CUresult status = CUDA_ERROR_ILLEGAL_ADDRESS;
};

// For the next stream of this thread.
thread_local Fault planted;

void count(const char* name, uint64_t amount = 1) {
    if (counting) counting->add(name, amount);
}

}  // namespace

const int emulator::architecture = setting("WINGBEAT_EMULATED_ARCH", 90);

struct CUstream_st {
    std::deque<std::function<void()>> queue;
    uint64_t finished = 0;
    CUgraph capture = nullptr;
    Fault fault = std::exchange(planted, {});
    CUresult status = CUDA_SUCCESS;

    CUresult add(std::function<void()> work) {
        if (!context) return CUDA_ERROR_INVALID_CONTEXT;
        if (capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        queue.push_back(std::move(work));
        return status == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : status;
    }

    void execute(const Launch& launch) {
        if (fault.launches-- == 0) status = fault.status;
        if (status == CUDA_SUCCESS) run(launch);
    }

    CUresult finish(uint64_t until) {
        if (capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        for (; finished < until; finished++, queue.pop_front()) {
            if (status == CUDA_SUCCESS) queue.front()();
        }
        return status;
    }
};

struct CUevent_st {
    CUstream stream = nullptr;
    uint64_t place = 0;
    Clock::time_point time;
};

namespace {

struct Heap {
    std::mutex mutex;
    std::map<const char*, std::unique_ptr<GuardedMemory>> blocks;
    size_t used = 0;

    // New memory reads as NaN.
    CUresult allocate(void* address, size_t bytes, size_t capacity) {
        if (!context) return CUDA_ERROR_INVALID_CONTEXT;
        if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
        std::lock_guard lock(mutex);
        if (bytes > capacity - used) return CUDA_ERROR_OUT_OF_MEMORY;
        count("allocations");
        auto block = std::make_unique<GuardedMemory>(bytes);
        char* start = static_cast<char*>(memset(block->start(), 0xff, bytes));
        memcpy(address, &start, sizeof start);
        blocks[start] = std::move(block);
        used += bytes;
        return CUDA_SUCCESS;
    }

    CUresult release(const void* start) {
        if (!context) return CUDA_ERROR_INVALID_CONTEXT;
        std::lock_guard lock(mutex);
        auto block = blocks.find(static_cast<const char*>(start));
        if (block == blocks.end()) fail("memory was freed that is not allocated");
        count("frees");
        used -= block->second->bytes;
        blocks.erase(block);
        return CUDA_SUCCESS;
    }

    bool holds(const void* start, size_t bytes) {
        std::lock_guard lock(mutex);
        auto after = blocks.upper_bound(static_cast<const char*>(start));
        return after != blocks.begin() && static_cast<const char*>(start) + bytes <= (--after)->second->end();
    }
};

// Never destroyed, as threads may still be running when the process exits.
Heap& device = *new Heap;
Heap& pinned = *new Heap;

size_t total_memory() { return setting("WINGBEAT_EMULATED_MIB", 1024) << 20; }

char* pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

template <class T, class Value> CUresult answer(T* out, Value value) {
    *out = value;
    return CUDA_SUCCESS;
}

template <class T> CUresult destroy(T* object) {
    delete object;
    return CUDA_SUCCESS;
}

}  // namespace

// For tests: the next stream that this thread creates faults, or hangs, after so many kernels.
extern "C" void emulator_plant_fault(long launches, bool hang) {
    planted = {launches, hang ? CUDA_ERROR_NOT_READY : CUDA_ERROR_ILLEGAL_ADDRESS};
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, setting("WINGBEAT_EMULATED_DRIVER", CUDA_VERSION)); }
CUresult cuDeviceGetCount(int* devices) { return answer(devices, 1); }
CUresult cuDeviceGet(CUdevice* out, int index) { return index ? CUDA_ERROR_INVALID_DEVICE : answer(out, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice) { return answer(out, reinterpret_cast<CUcontext>(&device)); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext chosen) { return answer(&context, chosen); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, "reported by the emulated driver"); }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
    snprintf(name, size, "Emulated GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return answer(value, architecture / 10);
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return answer(value, architecture % 10);
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return answer(value, 4);
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return answer(value, most_shared_bytes());
        default: fail("an attribute is not emulated");
    }
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    std::lock_guard lock(device.mutex);
    *total = total_memory();
    return answer(available, *total - device.used);
}

CUresult cuMemAlloc(CUdeviceptr* out, size_t bytes) { return device.allocate(out, bytes, total_memory()); }
CUresult cuMemFree(CUdeviceptr address) { return device.release(pointer(address)); }
CUresult cuMemHostAlloc(void** out, size_t bytes, unsigned) { return pinned.allocate(out, bytes, SIZE_MAX); }
CUresult cuMemFreeHost(void* address) { return pinned.release(address); }

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    if (!device.holds(pointer(to), bytes)) return CUDA_ERROR_INVALID_VALUE;
    return stream->add([=] { memset(pointer(to), value, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    if (!device.holds(pointer(to), bytes)) return CUDA_ERROR_INVALID_VALUE;
    count(pinned.holds(from, bytes) ? "uploads" : "unpinned_copies");
    count("uploaded_bytes", bytes);
    return stream->add([=] { memcpy(pointer(to), from, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    if (!device.holds(pointer(from), bytes)) return CUDA_ERROR_INVALID_VALUE;
    count(pinned.holds(to, bytes) ? "downloads" : "unpinned_copies");
    count("downloaded_bytes", bytes);
    return stream->add([=] { memcpy(to, pointer(from), bytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    if (!device.holds(pointer(to), bytes) || !device.holds(pointer(from), bytes)) return CUDA_ERROR_INVALID_VALUE;
    return stream->add([=] { memcpy(pointer(to), pointer(from), bytes); });
}

CUresult cuStreamCreate(CUstream* out, unsigned) { return context ? answer(out, new CUstream_st) : CUDA_ERROR_INVALID_CONTEXT; }

CUresult cuStreamQuery(CUstream stream) {
    count("stream_waits");
    return stream->finish(stream->finished + stream->queue.size());
}

CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }

CUresult cuEventCreate(CUevent* out, unsigned) { return answer(out, new CUevent_st); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventQuery(CUevent event) { return event->stream ? event->stream->finish(event->place) : CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    event->stream = stream;
    event->place = stream->finished + stream->queue.size() + 1;
    return stream->add([=] { event->time = Clock::now(); });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return answer(milliseconds, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

// The image's code is ignored: its kernels' source is compiled into this library.
CUresult cuModuleLoadData(CUmodule* out, const void* image) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    bool is_fatbin = uintptr_t(image) % 8 == 0 && *static_cast<const uint32_t*>(image) == 0xba55ed50;
    return is_fatbin ? answer(out, new CUmod_st) : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleUnload(CUmodule module) { return destroy(module); }

CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
    if (architecture < 80 && strstr(name, "_bf16")) return CUDA_ERROR_NOT_FOUND;
    for (const Kernel* kernel : kernels()) {
        if (!strcmp(kernel->name, name)) return answer(out, &module->functions.emplace_back(CUfunc_st{kernel}));
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* bytes) {
    *offset = 0;
    return index ? CUDA_ERROR_INVALID_VALUE : answer(bytes, function->kernel->argument_bytes);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
    if (attribute != CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) fail("an attribute is not emulated");
    return answer(value, 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) fail("an attribute is not emulated");
    return value > most_shared_bytes() ? CUDA_ERROR_INVALID_VALUE : answer(&function->most_shared_bytes, value);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
    const Kernel* kernel = function->kernel;
    Index grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
    bool fits = grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535 &&
                config->blockDimX == kernel->most_threads && config->blockDimY * config->blockDimZ == 1 &&
                config->sharedMemBytes <= function->most_shared_bytes;
    if (!fits) return CUDA_ERROR_INVALID_VALUE;
    Launch launch = {kernel, grid, config->blockDimX, config->sharedMemBytes,
                     std::vector<uint64_t>((kernel->argument_bytes + 7) / 8)};
    memcpy(launch.arguments.data(), arguments[0], kernel->argument_bytes);
    CUstream stream = config->hStream;
    if (config->numAttrs) count("overlapped_launches");
    if (stream->capture) {
        stream->capture->launches.push_back(launch);
        return CUDA_SUCCESS;
    }
    count("kernel_launches");
    return stream->add([=] { stream->execute(launch); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    return stream->capture ? CUDA_ERROR_ILLEGAL_STATE : answer(&stream->capture, new CUgraph_st);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* out) {
    return stream->capture ? answer(out, std::exchange(stream->capture, nullptr)) : CUDA_ERROR_ILLEGAL_STATE;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph graph, unsigned long long) {
    if (!setting("WINGBEAT_EMULATED_GRAPHS", 1)) return CUDA_ERROR_OUT_OF_MEMORY;
    count("allocations");
    return answer(out, new CUgraphExec_st{*graph});
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return destroy(graph); }

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    count("graph_launches");
    return stream->add([stream, launches = graph->launches] {
        for (const Launch& launch : launches) stream->execute(launch);
    });
}
