// A stand-in for libcuda that emulates small GPUs. It has the calls that Wingbeat makes, declared by NVIDIA's
// own header.
#include <cuda.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>

#include "counts.h"
#include "heap.h"
#include "ordering.h"
#include "stream.h"
#include "tensor_core.h"

using namespace emulator;
using Clock = std::chrono::steady_clock;

constexpr int MOST_GPUS = 16;

struct CUctx_st {
    Heap memory;
    std::atomic<bool> reaches[MOST_GPUS] = {};
};

struct CUfunc_st {
    const Kernel* kernel;
    CUcontext context;
    unsigned most_shared_bytes = 48 << 10;
};

struct CUmod_st {
    CUcontext context;
    std::deque<CUfunc_st> functions;
};

struct CUevent_st {
    CUcontext context;
    Mark mark;
    Clock::time_point time;
};

struct QueuedLaunch {
    Launch launch;
    bool faults;
    float sum_error;
    Ordering::Flaw ordering_flaw = Ordering::NONE;
};

struct CUgraph_st {
    std::vector<QueuedLaunch> launches;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

// Reads entry `index` of a list of numbers, whose last entry repeats.
long setting(const char* name, long otherwise, int index = 0) {
    const char* text = getenv(name);
    if (!text) return otherwise;
    for (; index > 0 && strchr(text, ','); index--) text = strchr(text, ',') + 1;
    return atol(text);
}

// A block may have as much as on a real GPU of this architecture.
int most_shared_bytes() {
    return (architecture < 80 ? 64 : architecture == 80 ? 163 : architecture == 90 ? 227 : 99) << 10;
}

const int gpu_count = std::min<long>(setting("WINGBEAT_EMULATED_GPUS", 1), MOST_GPUS);

// These are never destroyed, as threads may still be running when the process exits.
Heap& pinned = *new Heap;
CUctx_st* const gpus = [] {
    auto gpus = new CUctx_st[MOST_GPUS];
    for (int i = 0; i < MOST_GPUS; i++) gpus[i].memory.capacity = setting("WINGBEAT_EMULATED_MIB", 1024, i) << 20;
    return gpus;
}();

thread_local CUcontext context;
// Those that the current one has replaced.
thread_local std::vector<CUcontext> pushed_over;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// After so many kernels, or never if that is negative, a stream has this status for good.
struct Fault {
    long launches = setting("WINGBEAT_EMULATED_FAULT", -1);
    CUresult status = CUDA_ERROR_ILLEGAL_ADDRESS;
};

// For the next stream of this thread.
thread_local Fault planted;

// One of these, or empty:
//   overlap, graphs   The last bits of sums are wrong in overlapped launches, or in a graph's.
//   hanging-overlap   An overlapped launch never ends.
//   busy              The first GPU cannot be opened.
//   no-overlap        An overlapped launch is refused.
//   fatal-overlap     An overlapped launch faults, and so does every launch after it.
//   sums              The last GPU's sums are far off.
//   spoilt-captures   Each capture is invalidated, as by another thread that waits for the GPU.
//   foreign-capture   Another thread captures a graph in the global mode, all the time.
//   serving-sums      Sums are 2% off, but only on a thread that has created no stream. So the check
//                     at the start passes, and the engine's answers are wrong.
//   serving-batches   On such a thread, the last bits of sums are wrong in the tiled matmuls.
//   no-release-fence, no-acquire-fence, cached-loads
//                     The kernels behave as if they lacked that part of the pattern in ordering.h.
//   no-peers          No GPU can reach another.
//   peer-copies       A peer copy delivers zeros.
thread_local std::string flaw = getenv("WINGBEAT_EMULATED_FLAW") ?: "";
thread_local bool has_created_stream = false;

constexpr float LAST_BITS = 0x1p-21f;
constexpr float SLIGHTLY_OFF = 0.02f;
constexpr float FAR_OFF = 0.25f;

void count(const char* name, uint64_t amount = 1) {
    if (counting) counting->add(name, amount);
}

char* pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

template <class T, class Value> CUresult answer(T* out, Value value) {
    *out = value;
    return CUDA_SUCCESS;
}

template <class T> CUresult destroy(T* object) {
    delete object;
    return CUDA_SUCCESS;
}

CUresult add(CUstream stream, std::function<void()> work, Mark awaited = {}) {
    return stream->context == context ? stream->add({std::move(work), awaited}) : CUDA_ERROR_INVALID_CONTEXT;
}

bool is_own(CUstream stream, CUdeviceptr start, size_t bytes) {
    return stream->context->memory.holds(pointer(start), bytes);
}

// Every address that a kernel touches comes from its parameter, and guard pages part the allocations.
bool names_another_gpu(const Launch& launch) {
    for (CUcontext gpu = gpus; gpu < gpus + gpu_count; gpu++) {
        auto lies_there = [gpu](uint64_t word) { return gpu->memory.holds(pointer(word), 1); };
        if (gpu != context && std::ranges::any_of(launch.arguments, lies_there)) return true;
    }
    return false;
}

QueuedLaunch with_flaws(Launch launch, bool overlaps) {
    QueuedLaunch queued = {launch, names_another_gpu(launch), 0.0f};
    if (overlaps && flaw == "fatal-overlap") flaw = "lost";
    if (flaw == "lost") queued.faults = true;
    if (flaw == "sums" && context == gpus + gpu_count - 1) queued.sum_error = FAR_OFF;
    if (overlaps && flaw == "overlap") queued.sum_error = LAST_BITS;
    std::string_view name = launch.kernel->name;
    bool is_tiled = name.starts_with("short") || name.starts_with("small");
    if (flaw == "serving-sums" && !has_created_stream) queued.sum_error = SLIGHTLY_OFF;
    if (flaw == "serving-batches" && !has_created_stream && is_tiled) queued.sum_error = LAST_BITS;
    if (flaw == "no-release-fence") queued.ordering_flaw = Ordering::NO_RELEASE_FENCE;
    if (flaw == "no-acquire-fence") queued.ordering_flaw = Ordering::NO_ACQUIRE_FENCE;
    if (flaw == "cached-loads") queued.ordering_flaw = Ordering::CACHED_LOADS;
    return queued;
}

void execute(CUstream stream, const QueuedLaunch& queued) {
    if (stream->launches_left-- == 0) stream->status = stream->fault;
    if (queued.faults) stream->status = CUDA_ERROR_ILLEGAL_ADDRESS;
    sum_error = queued.sum_error;
    if (stream->status == CUDA_SUCCESS) run(queued.launch, queued.ordering_flaw);
}

// While a thread captures in the global mode, the driver refuses allocations, queries and other
// "potentially unsafe" calls from every thread that is in that mode too.
bool disturbs_capture() { return flaw == "foreign-capture" && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL; }

CUresult allocate(Heap& heap, void* out, size_t bytes) {
    if (disturbs_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    CUresult status = heap.allocate(out, bytes);
    if (status != CUDA_SUCCESS) return status;
    count("allocations");
    if (&heap != &pinned) count("allocated_bytes", bytes);
    return status;
}

CUresult release(Heap& heap, const void* start) {
    if (disturbs_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    heap.release(start);
    count("frees");
    return CUDA_SUCCESS;
}

}  // namespace

const int emulator::architecture = setting("WINGBEAT_EMULATED_ARCH", 90);

// For tests: the next stream that this thread creates faults, or hangs, after so many kernels.
extern "C" void emulator_plant_fault(long launches, bool hang) {
    planted = {launches, hang ? CUDA_ERROR_NOT_READY : CUDA_ERROR_ILLEGAL_ADDRESS};
}

// For tests: the work that this thread starts from now on has the flaw.
extern "C" void emulator_plant_flaw(const char* name) { flaw = name; }

// For tests: whether this thread has no context and the default capture mode, as when it started.
extern "C" bool emulator_thread_is_untouched() {
    return !context && pushed_over.empty() && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, setting("WINGBEAT_EMULATED_DRIVER", CUDA_VERSION)); }
CUresult cuDeviceGetCount(int* devices) { return answer(devices, gpu_count); }
CUresult cuDeviceGet(CUdevice* out, int index) { return index < gpu_count ? answer(out, index) : CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
    return flaw == "busy" && device == 0 ? CUDA_ERROR_DEVICE_UNAVAILABLE : answer(out, gpus + device);
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext chosen) {
    pushed_over.push_back(std::exchange(context, chosen));
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* out) {
    if (pushed_over.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    *out = std::exchange(context, pushed_over.back());
    pushed_over.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, "reported by the emulated driver"); }

// The CUDA runtime inside Triton finds the driver's functions through this. It is shown a driver that
// is too old, so that Triton itself goes on as it does with no GPU.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
    CUresult (*no_version)(int*) = [](int* version) { return answer(version, 0); };
    if (!strcmp(name, "cuGetProcAddress")) return answer(function, reinterpret_cast<void*>(cuGetProcAddress));
    return answer(function, strcmp(name, "cuDriverGetVersion") ? nullptr : reinterpret_cast<void*>(no_version));
}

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

CUresult cuDeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
    return answer(possible, device != peer && flaw != "no-peers");
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned) {
    if (!context || context == peer) return CUDA_ERROR_INVALID_CONTEXT;
    if (flaw == "no-peers") return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    return context->reaches[peer - gpus].exchange(true) ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    *total = context->memory.capacity;
    return answer(available, context->memory.available());
}

CUresult cuMemAlloc(CUdeviceptr* out, size_t bytes) { return context ? allocate(context->memory, out, bytes) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuMemFree(CUdeviceptr address) { return context ? release(context->memory, pointer(address)) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuMemHostAlloc(void** out, size_t bytes, unsigned) { return context ? allocate(pinned, out, bytes) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuMemFreeHost(void* address) { return context ? release(pinned, address) : CUDA_ERROR_INVALID_CONTEXT; }

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    if (!is_own(stream, to, bytes)) return CUDA_ERROR_INVALID_VALUE;
    return add(stream, [=] { memset(pointer(to), value, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    if (!is_own(stream, to, bytes)) return CUDA_ERROR_INVALID_VALUE;
    count(pinned.holds(from, bytes) ? "uploads" : "unpinned_copies");
    count("uploaded_bytes", bytes);
    return add(stream, [=] { memcpy(pointer(to), from, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    if (!is_own(stream, from, bytes)) return CUDA_ERROR_INVALID_VALUE;
    count(pinned.holds(to, bytes) ? "downloads" : "unpinned_copies");
    count("downloaded_bytes", bytes);
    return add(stream, [=] { memcpy(to, pointer(from), bytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    if (!is_own(stream, to, bytes) || !is_own(stream, from, bytes)) return CUDA_ERROR_INVALID_VALUE;
    return add(stream, [=] { memcpy(pointer(to), pointer(from), bytes); });
}

// Without peer access the real driver would go through the host unasked, which no test could see.
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source, size_t bytes, CUstream stream) {
    if (!target->memory.holds(pointer(to), bytes) || !source->memory.holds(pointer(from), bytes)) return CUDA_ERROR_INVALID_VALUE;
    if (source != target && (flaw == "no-peers" || !source->reaches[target - gpus])) return CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
    count("peer_bytes", bytes);
    if (flaw == "peer-copies") return add(stream, [=] { memset(pointer(to), 0, bytes); });
    return add(stream, [=] { memcpy(pointer(to), pointer(from), bytes); });
}

CUresult cuStreamCreate(CUstream* out, unsigned) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    has_created_stream = true;
    Fault fault = std::exchange(planted, {});
    return answer(out, new CUstream_st(context, fault.launches, fault.status));
}

CUresult cuStreamQuery(CUstream stream) {
    if (disturbs_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    count("stream_waits");
    return stream->finish(stream->end().place);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) { return add(stream, nullptr, event->mark); }
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuEventCreate(CUevent* out, unsigned) { return answer(out, new CUevent_st{context}); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }

CUresult cuEventQuery(CUevent event) {
    if (disturbs_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return event->mark.stream ? event->mark.stream->finish(event->mark.place) : CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    if (event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
    CUresult status = add(stream, [=] { event->time = Clock::now(); });
    event->mark = stream->end();
    return status;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return answer(milliseconds, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

// The image's code is ignored: its kernels' source is compiled into this library.
CUresult cuModuleLoadData(CUmodule* out, const void* image) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    bool is_fatbin = uintptr_t(image) % 8 == 0 && *static_cast<const uint32_t*>(image) == 0xba55ed50;
    return is_fatbin ? answer(out, new CUmod_st{context}) : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleLoad(CUmodule* out, const char* path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
    uint64_t start = 0;
    file.read(reinterpret_cast<char*>(&start), sizeof start);
    return cuModuleLoadData(out, &start);
}

CUresult cuModuleUnload(CUmodule module) { return destroy(module); }

CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
    if (architecture < 80 && strstr(name, "_bf16")) return CUDA_ERROR_NOT_FOUND;
    for (const Kernel* kernel : kernels()) {
        if (!strcmp(kernel->name, name)) return answer(out, &module->functions.emplace_back(CUfunc_st{kernel, module->context}));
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
    // Only the streaming matmuls can do without some of their warps.
    std::string_view name = kernel->name;
    unsigned least_threads = name.starts_with("stream") || name.starts_with("narrow") ? 32 : kernel->most_threads;
    bool fits = grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535 &&
                config->blockDimX >= least_threads && config->blockDimX <= kernel->most_threads &&
                config->blockDimX % 32 == 0 && config->blockDimY * config->blockDimZ == 1 &&
                config->sharedMemBytes <= function->most_shared_bytes;
    if (!fits) return CUDA_ERROR_INVALID_VALUE;
    Launch launch = {kernel, grid, config->blockDimX, config->sharedMemBytes,
                     std::vector<uint64_t>((kernel->argument_bytes + 7) / 8)};
    memcpy(launch.arguments.data(), arguments[0], kernel->argument_bytes);
    kernel->clear_padding(launch.arguments.data());
    CUstream stream = config->hStream;
    if (function->context != context || stream->context != context) return CUDA_ERROR_INVALID_HANDLE;
    if (config->numAttrs && flaw == "no-overlap") return CUDA_ERROR_NOT_SUPPORTED;
    if (config->numAttrs && flaw == "hanging-overlap") return add(stream, [=] { stream->status = CUDA_ERROR_NOT_READY; });
    if (config->numAttrs) count("overlapped_launches");
    QueuedLaunch queued = with_flaws(std::move(launch), config->numAttrs);
    if (stream->capture) {
        if (flaw == "graphs") queued.sum_error = LAST_BITS;
        stream->capture->launches.push_back(queued);
        return stream->capture_is_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
    }
    count("kernel_launches");
    return add(stream, [=] { execute(stream, queued); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    count("captures");
    stream->capture_is_spoilt = flaw == "spoilt-captures";
    return stream->capture ? CUDA_ERROR_ILLEGAL_STATE : answer(&stream->capture, new CUgraph_st);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* out) {
    if (!stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    *out = std::exchange(stream->capture, nullptr);
    if (!stream->capture_is_spoilt) return CUDA_SUCCESS;
    delete std::exchange(*out, nullptr);
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph graph, unsigned long long) {
    if (!setting("WINGBEAT_EMULATED_GRAPHS", 1)) return CUDA_ERROR_OUT_OF_MEMORY;
    count("allocations");
    return answer(out, new CUgraphExec_st{*graph});
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    count("destroyed_graphs");
    return destroy(graph);
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    count("graph_launches");
    return add(stream, [stream, launches = graph->launches] {
        for (const QueuedLaunch& queued : launches) execute(stream, queued);
    });
}
