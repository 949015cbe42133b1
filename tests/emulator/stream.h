// A stream's work runs only once the host waits. So a host that reads a result early, or reuses a
// staging buffer early, gets wrong answers.
//
// Before the stream that is waited for, the thread's other streams run as far as their own waits let
// them. So a stream that fails to wait for another, or that overruns it, gets wrong answers too.
#pragma once
#include <cuda.h>

#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

// A place in a stream. Streams are never freed, so it stays valid.
struct Mark {
    CUstream stream = nullptr;
    uint64_t place = 0;
};

struct CUstream_st {
    struct Work {
        std::function<void()> run;
        Mark awaited;
    };

    const CUcontext context;
    // After so many kernels, or never if that is negative, the stream has `fault` for good.
    long launches_left;
    const CUresult fault;
    CUresult status = CUDA_SUCCESS;
    CUgraph capture = nullptr;
    bool capture_is_spoilt = false;

    CUstream_st(CUcontext context, long launches, CUresult fault)
        : context(context), launches_left(launches), fault(fault) {}

    CUresult add(Work work) {
        std::lock_guard lock(mutex);
        if (capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        user = std::this_thread::get_id();
        busy.insert(this);
        queue.push_back(std::move(work));
        return status == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : status;
    }

    Mark end() { return {this, finished + queue.size()}; }

    CUresult finish(uint64_t until) {
        if (capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        if (finished < until) {
            std::erase_if(busy, [this](CUstream other) { return other != this && other->run_ahead(); });
        }
        run_until(until);
        return status;
    }

private:
    std::recursive_mutex mutex;
    std::deque<Work> queue;
    uint64_t finished = 0;
    // The last thread to add work. Tests run side by side, and must not run each other's.
    std::thread::id user;
    static inline thread_local std::set<CUstream> busy;

    void run_until(uint64_t until) {
        std::lock_guard lock(mutex);
        for (; finished < until; finished++, queue.pop_front()) {
            auto& [run, awaited] = queue.front();
            if (awaited.stream) awaited.stream->run_until(awaited.place);
            if (run && status == CUDA_SUCCESS) run();
        }
    }

    // Returns whether it has nothing left of this thread's.
    bool run_ahead() {
        std::unique_lock lock(mutex, std::try_to_lock);
        if (!lock || user != std::this_thread::get_id()) return true;
        while (!queue.empty()) {
            Mark awaited = queue.front().awaited;
            if (awaited.stream && awaited.stream->finished < awaited.place) return false;
            run_until(finished + 1);
        }
        return true;
    }
};
