//! Linux describes the machine in `/proc` and `/sys`.

use std::collections::HashSet;
use std::fs::read_to_string;
use std::ops::Range;
use std::path::Path;

use memmap2::{Advice, MmapRaw};

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

pub fn cpu_name() -> String {
    let info = read_to_string("/proc/cpuinfo").unwrap_or_default();
    field(&info, "model name").unwrap_or(std::env::consts::ARCH).to_owned()
}

/// Counts the physical cores that this process may use. A core's second hardware thread adds no
/// arithmetic units.
pub fn performance_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let status = read_to_string("/proc/self/status").unwrap_or_default();
    let cores: HashSet<String> = cpus_in(field(&status, "Cpus_allowed").unwrap_or_default())
        .map(|cpu| format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        .filter_map(|path| read_to_string(path).ok())
        .collect();
    if cores.is_empty() { allowed } else { allowed.min(cores.len()) }
}

fn cpus_in(mask: &str) -> impl Iterator<Item = usize> {
    let digits = mask.chars().rev().filter_map(|digit| digit.to_digit(16));
    let bits = digits.flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1));
    bits.enumerate().filter(|&(_, bit)| bit == 1).map(|(cpu, _)| cpu)
}

/// The available memory in bytes, within the container's limit if there is one.
pub fn available_memory() -> Option<usize> {
    let info = read_to_string("/proc/meminfo").ok()?;
    let free = field(&info, "MemAvailable")?.strip_suffix(" kB")?.parse::<usize>().ok()? << 10;
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    Some(Path::new(group).ancestors().filter_map(room_in_cgroup).fold(free, usize::min))
}

/// The page cache does not count as used, because the kernel reclaims it.
fn room_in_cgroup(group: &Path) -> Option<usize> {
    let read = |name| read_to_string(Path::new("/sys/fs/cgroup").join(group).join(name)).ok();
    let limit: usize = read("memory.max")?.trim().parse().ok()?;
    let used =
        read("memory.stat")?.lines().find_map(|line| line.strip_prefix("anon ")?.parse().ok());
    Some(limit.saturating_sub(used?))
}

/// Linux already moves busy threads to the fastest cores.
pub fn prefer_performance_cores() {}

/// Lowers this thread's priority so that it gets a tenth of a core that a normal thread is also
/// using.
pub fn lower_thread_priority() {
    // SAFETY: the call takes and returns plain values. On Linux it affects only this thread.
    unsafe { libc::nice(10) };
}

/// This is only a hint: without huge pages everything works, a little more slowly.
pub fn advise_huge_pages(map: &MmapRaw, bytes: Range<usize>) {
    let _ = map.advise_range(Advice::HugePage, bytes.start, bytes.len());
}

/// The physical memory that this process occupies, in bytes.
pub fn resident_memory() -> Option<usize> {
    let status = read_to_string("/proc/self/status").ok()?;
    Some(field(&status, "VmRSS")?.strip_suffix(" kB")?.parse::<usize>().ok()? << 10)
}

/// Returns the heap's free pages to the system. glibc keeps them unless it is asked.
pub fn release_free_heap() {
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mask_of_cpus_is_read_from_its_end() {
        assert_eq!(super::cpus_in("1,00000025").collect::<Vec<_>>(), [0, 2, 5, 32]);
    }
}
