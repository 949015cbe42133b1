//! Every system call that the standard library does not offer. Linux and macOS are supported.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod platform;

use std::time::Duration;

pub use platform::{
    advise_huge_pages, available_memory, cpu_name, lower_thread_priority, performance_cores,
    prefer_performance_cores, release_free_heap, resident_memory,
};

/// The CPU time of this thread, which does not grow while other threads have the core.
pub fn thread_cpu_time() -> Duration {
    read_clock(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// The value of `CLOCK_MONOTONIC`, which `Instant` hides.
pub fn monotonic_time() -> Duration {
    read_clock(libc::CLOCK_MONOTONIC)
}

fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`, which outlives it.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The effective user of this process.
pub fn user_id() -> u32 {
    // SAFETY: the call takes nothing, and cannot fail.
    unsafe { libc::geteuid() }
}

/// Sends SIGTERM to this process, so that it shuts down as it would for an operator.
pub fn terminate_process() {
    // SAFETY: both calls take and return plain values.
    unsafe { libc::kill(libc::getpid(), libc::SIGTERM) };
}

/// Allows as many open files as the system does. The usual soft limits, 1,024 on Linux and 256 on
/// macOS, allow fewer connections than the request queue holds.
pub fn raise_open_file_limit() -> std::io::Result<u64> {
    rlimit::increase_nofile_limit(u64::MAX)
}
