//! Measures this machine's roofline: its peak memory bandwidth and its peak arithmetic rate.

use std::time::Instant;

use anyhow::Result;

use super::peak::{ROUNDS, stream_bytes};
use crate::matmul::layout::Instruction;
use crate::runtime::kernels::Isa;
use crate::runtime::memory::Region;
use crate::runtime::thread_pool::ThreadPool;

/// This is much larger than any CPU cache.
const READ_BYTES: usize = 1 << 30;
const READ_TASK_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub struct Roofline {
    pub bytes_per_second: f64,
    /// The peak rate of the instruction that multiplies the weights. A multiply-add counts as two.
    pub operations_per_second: f64,
}

/// Measures the roofline quickly, so that it can alternate with the work that it is compared with.
/// A shared machine's speed drifts from second to second.
pub struct Probe {
    isa: Isa,
    instruction: Instruction,
    memory: Region,
    /// The number of streams, and the prefetch distance in bytes.
    pattern: (usize, usize),
}

impl Probe {
    /// Finds the fastest way to read memory, since CPUs differ in how many streams their
    /// prefetchers need and in whether software prefetch helps.
    pub fn new(isa: Isa, instruction: Instruction, pool: &mut ThreadPool) -> Result<Self> {
        let mut memory = Region::new(READ_BYTES)?;
        memory.as_mut_slice::<u8>().fill(1);
        let mut probe = Self { isa, instruction, memory, pattern: (1, 0) };
        let patterns = [1, 4, 8].map(|streams| [0, 1024, 4608, 8704].map(|ahead| (streams, ahead)));
        let mut best = 0.0;
        for pattern in patterns.as_flattened().repeat(5) {
            let rate = probe.read(pool, pattern);
            if rate > best {
                (best, probe.pattern) = (rate, pattern);
            }
        }
        Ok(probe)
    }

    pub fn measure(&self, pool: &mut ThreadPool) -> Roofline {
        let (isa, tasks) = (self.isa, 64 * pool.threads());
        let per_round = 2 * isa.tile_rows() * isa.panel_width() * self.instruction.products();
        Roofline {
            bytes_per_second: self.read(pool, self.pattern),
            operations_per_second: rate(tasks * ROUNDS * per_round, || {
                pool.run(tasks, &|_, _| isa.multiply_registers(self.instruction));
            }),
        }
    }

    fn read(&self, pool: &mut ThreadPool, (streams, ahead): (usize, usize)) -> f64 {
        let parts: Vec<&[u8]> = self.memory.as_slice().chunks(READ_TASK_BYTES).collect();
        rate(parts.len() * streams * stream_bytes(READ_TASK_BYTES, streams), || {
            pool.run(parts.len(), &|_, part| self.isa.read(parts[part], streams, ahead));
        })
    }
}

fn rate(amount: usize, work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    amount as f64 / started.elapsed().as_secs_f64()
}
