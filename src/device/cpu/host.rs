//! What this machine has to offer.

use std::collections::HashSet;
use std::fs::read_to_string;

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

pub fn cpu_name() -> String {
    let info = read_to_string("/proc/cpuinfo").unwrap_or_default();
    field(&info, "model name").unwrap_or(std::env::consts::ARCH).to_owned()
}

pub fn is_intel() -> bool {
    field(&read_to_string("/proc/cpuinfo").unwrap_or_default(), "vendor_id") == Some("GenuineIntel")
}

/// A core's second hardware thread adds no arithmetic units, only waiting.
pub fn physical_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let siblings = |cpu| {
        read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
            .ok()
    };
    let cores: HashSet<String> = (0..).map_while(siblings).collect();
    if cores.is_empty() { allowed } else { allowed.min(cores.len()) }
}

/// In bytes, within the container's limit if there is one.
pub fn available_memory() -> Option<usize> {
    let info = read_to_string("/proc/meminfo").ok()?;
    let free = field(&info, "MemAvailable")?.strip_suffix(" kB")?.parse::<usize>().ok()? << 10;
    let limit = read_to_string("/sys/fs/cgroup/memory.max")
        .ok()
        .and_then(|limit| limit.trim().parse().ok());
    Some(free.min(limit.unwrap_or(usize::MAX)))
}
