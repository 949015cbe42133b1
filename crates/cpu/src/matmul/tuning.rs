//! Finds how this CPU reads weights fastest, by timing the real kernel as the model loads.
//!
//! CPUs differ: a Zen 5 reads one sequential stream about 40% faster than eight, while Intel's
//! cores and older Zens are faster with eight. The choice affects only the memory layout, never a
//! result.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use wingbeat_system::sync::lock;

use super::arena::WeightArena;
use super::layout::MOST_STREAMS;
use super::matrix::{Format, ReadPattern};
use super::{Matmul, Source, Target};
use crate::runtime::kernels::Isa;
use crate::runtime::memory::Buffer;
use crate::runtime::thread_pool::ThreadPool;

/// The numbers of streams, each with its prefetch distances in bytes.
const CANDIDATES: [(usize, [usize; DISTANCES]); 2] =
    [(1, [2048, 4096, 8192, 16384]), (MOST_STREAMS, [384, 1024, 2048, 4608])];
const DISTANCES: usize = 4;
/// These row counts represent decoding one sequence, and a small batch or a draft.
const TRIAL_ROWS: [usize; 2] = [1, 8];
const TRIAL_BYTES_PER_THREAD: usize = 3 << 20;
/// Trials cycle through this much of the weights' memory, so that their data is never already
/// cached.
const MOST_BYTES: usize = 512 << 20;
const MOST_ROUNDS: usize = 15;
/// No new round starts after this long.
const TIME_LIMIT: Duration = Duration::from_millis(50);

/// Runs on the arena's memory, before any weight is in it. `format` and `depth` are those of a
/// typical matrix. A model that is too small for the choice to matter gets the default.
pub fn fastest_pattern(
    isa: Isa,
    arena: &WeightArena,
    format: Format,
    depth: usize,
    pool: &mut ThreadPool,
    matmul: &mut Matmul,
) -> Result<ReadPattern> {
    // Measure once per process, since the trials during a reload would compete with the model that
    // is serving.
    type Key = (&'static str, Format, usize);
    static FOUND: Mutex<Vec<(Key, ReadPattern)>> = Mutex::new(Vec::new());
    let key = (isa.name(), format, pool.threads());
    if let Some(&(_, pattern)) = lock(&FOUND).iter().find(|(own, _)| *own == key) {
        return Ok(pattern);
    }
    let pattern = measure(arena, format, depth, pool, matmul)?;
    lock(&FOUND).extend(pattern.map(|pattern| (key, pattern)));
    Ok(pattern.unwrap_or_default())
}

fn measure(
    arena: &WeightArena,
    format: Format,
    depth: usize,
    pool: &mut ThreadPool,
    matmul: &mut Matmul,
) -> Result<Option<ReadPattern>> {
    let block_bytes = TRIAL_BYTES_PER_THREAD * pool.threads().min(8);
    let trials = CANDIDATES.map(|(streams, _)| {
        let pattern = ReadPattern { streams, ..ReadPattern::default() };
        arena.trial_matrix(format, depth, pattern, block_bytes, MOST_BYTES, pool)
    });
    let [Some(first), Some(second)] = trials else { return Ok(None) };
    let input = Buffer::new(TRIAL_ROWS[1], depth)?;
    let mut output = Buffer::new(TRIAL_ROWS[1], first.outputs)?;
    let mut matrices = [first, second];

    // The timings are indexed by layout, by number of rows and by prefetch distance.
    let mut times: [[[Vec<Duration>; DISTANCES]; 2]; 2] = Default::default();
    let (started, mut block) = (Instant::now(), 0);
    for _ in (0..MOST_ROUNDS).take_while(|&round| round == 0 || started.elapsed() < TIME_LIMIT) {
        for ((matrix, (_, distances)), times) in matrices.iter_mut().zip(CANDIDATES).zip(&mut times)
        {
            for (rows, times) in TRIAL_ROWS.into_iter().zip(times) {
                for (distance, times) in distances.into_iter().zip(times) {
                    matrix.pattern.distances = [distance; 2];
                    block = (block + 1) % matrix.blocks;
                    let source = Source::plain(&input);
                    let target = Target::plain(&mut output);
                    let before = Instant::now();
                    matmul.run(pool, rows, source, matrix, block, target);
                    times.push(before.elapsed());
                }
            }
        }
    }
    Ok(Some(best(times.map(|layout| layout.map(|rows| rows.map(median))))))
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[(times.len() - 1) / 2]
}

/// Each number of rows gets its own distance, but they must share a layout.
fn best(times: [[[Duration; DISTANCES]; 2]; 2]) -> ReadPattern {
    let patterns = CANDIDATES.into_iter().zip(times).map(|((streams, distances), times)| {
        let [few, more] =
            times.map(|times| times.into_iter().zip(distances).min().expect("there are distances"));
        (few.0 + more.0, ReadPattern { streams, distances: [few.1, more.1] })
    });
    patterns.min_by_key(|&(time, _)| time).expect("there are layouts").1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_with_the_best_pair_of_distances_wins() {
        let choice = |times: [[[u64; DISTANCES]; 2]; 2]| {
            best(times.map(|layout| layout.map(|rows| rows.map(Duration::from_micros))))
        };
        assert_eq!(
            choice([[[9, 5, 9, 9], [9, 9, 6, 9]], [[4, 9, 9, 9], [8, 9, 9, 9]]]),
            ReadPattern { streams: 1, distances: [4096, 8192] }
        );
        assert_eq!(
            choice([[[9, 5, 9, 9], [9, 9, 8, 9]], [[9, 9, 9, 4], [8, 9, 9, 9]]]),
            ReadPattern { streams: 8, distances: [4608, 384] }
        );
    }
}
