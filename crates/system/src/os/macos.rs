//! macOS describes the machine through `sysctl`, and places threads by their quality of service.

use std::ffi::CStr;
use std::ops::Range;

use libc::qos_class_t;
use memmap2::MmapRaw;

fn sysctl(name: &CStr) -> Option<Vec<u8>> {
    let mut value = vec![0; 256];
    let mut length = value.len();
    // SAFETY: `name` ends in a zero, the call writes at most `length` bytes to `value`, and a null
    // new value means that it only reads.
    let status = unsafe {
        let (old, new) = (value.as_mut_ptr().cast(), std::ptr::null_mut());
        libc::sysctlbyname(name.as_ptr(), old, &mut length, new, 0)
    };
    value.truncate(length);
    (status == 0).then_some(value)
}

/// Reads an unsigned number of 4 or 8 bytes.
fn number(name: &CStr) -> Option<usize> {
    Some(sysctl(name)?.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
}

pub fn cpu_name() -> String {
    let bytes = sysctl(c"machdep.cpu.brand_string").unwrap_or_default();
    CStr::from_bytes_until_nul(&bytes)
        .map_or(std::env::consts::ARCH.into(), |name| name.to_string_lossy().into())
}

/// Counts the cores of performance level 0, which are the fastest. An efficiency core would delay
/// each parallel loop.
pub fn performance_cores() -> usize {
    number(c"hw.perflevel0.physicalcpu").or_else(|| number(c"hw.physicalcpu")).unwrap_or(1)
}

/// The available memory in bytes. The level is the percentage that `memory_pressure` reports as
/// free.
pub fn available_memory() -> Option<usize> {
    Some(number(c"hw.memsize")? / 100 * number(c"kern.memorystatus_level")?)
}

/// The physical memory that this process occupies, in bytes.
pub fn resident_memory() -> Option<usize> {
    let size = size_of::<libc::proc_taskinfo>() as libc::c_int;
    // SAFETY: the struct holds only integers, so zero is a valid value, and the call writes at
    // most `size` bytes to it.
    let (written, info) = unsafe {
        let mut info: libc::proc_taskinfo = std::mem::zeroed();
        let buffer = (&raw mut info).cast();
        (libc::proc_pidinfo(libc::getpid(), libc::PROC_PIDTASKINFO, 0, buffer, size), info)
    };
    (written == size).then_some(info.pti_resident_size as usize)
}

/// Marks this thread's work as something that a user is waiting for.
pub fn prefer_performance_cores() {
    set_quality_of_service(qos_class_t::QOS_CLASS_USER_INITIATED);
}

pub fn lower_thread_priority() {
    set_quality_of_service(qos_class_t::QOS_CLASS_UTILITY);
}

fn set_quality_of_service(class: qos_class_t) {
    // SAFETY: the call takes plain values, and affects only this thread.
    unsafe { libc::pthread_set_qos_class_self_np(class, 0) };
}

/// Apple silicon has no huge pages for programs.
pub fn advise_huge_pages(_map: &MmapRaw, _bytes: Range<usize>) {}

/// The allocator of macOS returns free pages by itself.
pub fn release_free_heap() {}
