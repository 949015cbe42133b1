//! What this machine can do at best: loops that only read memory, or only multiply.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;

use super::kernels::Isa;
use super::layout::Format;
use super::memory::Region;
use super::pool::Pool;
use super::prefetch::CACHE_LINE;
use super::simd::Simd;

/// Well beyond any cache.
const READ_BYTES: usize = 1 << 30;
const READ_TASK_BYTES: usize = 4 << 20;
/// Enough independent sums to keep every multiplier busy.
const CHAINS: usize = 12;
const ROUNDS: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes_per_second: f64,
    /// With the instruction that multiplies the weights; a multiply-add is two.
    pub operations_per_second: f64,
}

impl Limits {
    pub fn measure(isa: Isa, format: Format, pool: &mut Pool) -> Result<Self> {
        let mut memory = Region::new(READ_BYTES)?;
        memory.as_mut_slice::<u8>().fill(1);
        let parts: Vec<&[u8]> = memory.as_slice().chunks(READ_TASK_BYTES).collect();
        // CPUs differ in how many streams their prefetchers need, and in whether hints help.
        let patterns = [1, 4, 8].into_iter().flat_map(|n| [(n, 0), (n, 2048)]);
        let read = patterns.map(|(streams, ahead)| {
            median(|| pool.run(parts.len(), &|_, part| isa.read(parts[part], streams, ahead)))
        });
        let read = read.fold(f64::INFINITY, f64::min);

        let tasks = 64 * pool.threads();
        let multiply = median(|| pool.run(tasks, &|_, _| isa.multiply_registers(format)));
        let per_round = CHAINS * isa.panel_width() * format.values_per_word();
        Ok(Self {
            bytes_per_second: READ_BYTES as f64 / read,
            operations_per_second: (tasks * ROUNDS * per_round) as f64 / multiply,
        })
    }
}

/// In seconds. A median, like the times that it is set against.
fn median(mut work: impl FnMut()) -> f64 {
    let mut times = [0.0; 5].map(|_| {
        let started = Instant::now();
        work();
        started.elapsed().as_secs_f64()
    });
    times.sort_by(f64::total_cmp);
    times[2]
}

/// Brings in every cache line of `bytes`, as so many interleaved streams.
#[inline(always)]
pub fn read<S: Simd>(bytes: &[u8], streams: usize, ahead: usize) {
    let (length, mut sum) = (bytes.len() / streams, 0);
    for offset in (0..length).step_by(CACHE_LINE) {
        for stream in 0..streams {
            let byte = &bytes[stream * length + offset];
            if ahead > 0 {
                S::prefetch(std::ptr::from_ref(byte).wrapping_add(ahead));
            }
            sum ^= *byte;
        }
    }
    black_box(sum);
}

/// # Safety
///
/// `S` must be supported.
#[inline(always)]
pub unsafe fn multiply_registers<S: Simd>(format: Format) {
    macro_rules! chains {
        ($dot:ident) => {
            // SAFETY: the caller's promise is this function's.
            unsafe {
                let (x, mut sums) = black_box((S::splat(0), [S::splat(0); CHAINS]));
                for _ in 0..ROUNDS {
                    for sum in &mut sums {
                        *sum = S::$dot(*sum, x, *sum);
                    }
                }
                black_box(sums);
            }
        };
    }
    match format {
        Format::F32 | Format::F16 | Format::Bf16 => chains!(dot_f32),
        Format::Bf16Pairs if const { S::BF16_DOT } => chains!(dot_bf16),
        Format::Bf16Pairs | Format::Int8 | Format::Int4 => chains!(dot_i16),
    }
}
