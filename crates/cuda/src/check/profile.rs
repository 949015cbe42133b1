//! Times copies, matmuls and whole steps, for `wingbeat bench gpu`.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use wingbeat_device::operations::Precision;
use wingbeat_device::{
    DeviceSettings, Gpus, Outcome, Pick, Runner, Sample, Segment, Step, Token, quantize,
};
use wingbeat_model::{Dtype, Linear, Model};

use super::cublas::Cublas;
use crate::attention::tiles::PAGE_TOKENS;
use crate::driver::{Event, Gpu, Memory};
use crate::matmul::packing::Packing;
use crate::matmul::weights::{Buffer, Matrix};
use crate::matmul::{Source, Target, multiply, packing};
use crate::placement::budget::Formats;
use crate::placement::pipeline::Pipeline;
use crate::placement::selection;
use crate::step::exchange::PREFILL_SIGHTINGS;
use crate::step::queue::Queue;
use crate::step::tuning::Tuning;

/// Several times any GPU's L2 cache.
const UNCACHED_BYTES: usize = 256 << 20;

pub struct Profiler {
    gpu: Arc<Gpu>,
    pub tuning: Tuning,
    /// Does everything once, and with little memory.
    rehearsal: bool,
    pub cublas: Result<Cublas>,
}

/// A step in which each sequence has `rows` new tokens after `context` cached ones.
#[derive(Clone, Copy)]
pub struct Work {
    pub sequences: usize,
    pub rows: usize,
    pub context: usize,
}

impl Profiler {
    pub fn open(index: usize, rehearsal: bool) -> Result<Self> {
        let gpu = Arc::new(Gpu::open(selection::usable(index)?)?);
        Ok(Self { cublas: Cublas::open(&gpu), gpu, tuning: Tuning::from_environment()?, rehearsal })
    }

    pub fn describe(&self) -> String {
        let gpu = &self.gpu.properties;
        format!("{} (sm_{}, {} multiprocessors)", gpu.name, gpu.architecture, gpu.multiprocessors)
    }

    pub fn runner(&self, model: &Model, settings: &DeviceSettings) -> Result<Pipeline> {
        crate::open_with(std::slice::from_ref(&self.gpu), self.tuning, model, settings)
    }

    /// This GPU alone, as two stages, and with the machine's others if there are any.
    pub fn splits(&self) -> Result<Vec<Gpus>> {
        let index = self.gpu.properties.index;
        let all = (selection::resolve(Gpus::All)?.len() > 1).then_some(Gpus::All);
        Ok([Gpus::of(&[index]), Gpus::of(&[index; 2]), all].into_iter().flatten().collect())
    }

    pub fn runner_on(
        gpus: Gpus,
        tuning: Tuning,
        model: &Model,
        settings: &DeviceSettings,
    ) -> Result<Pipeline> {
        crate::open_with(&selection::open(gpus)?, tuning, model, settings)
    }

    /// The type that the GPU is timed in.
    pub fn dtype(&self) -> Dtype {
        Formats::widest(&self.gpu.properties)
    }

    /// As they are stored on the GPU.
    pub fn weight_bytes(&self, model: &Model, settings: &DeviceSettings) -> Result<usize> {
        let formats = Formats::choose(std::slice::from_ref(&self.gpu.properties), model, settings)?;
        Ok(formats.weight_bytes(&quantize::apply(model, settings), 0..model.layers.len()))
    }

    /// Bytes read and written in a second.
    pub fn copy_bandwidth(&self) -> Result<f64> {
        let bytes = if self.rehearsal { 1 << 20 } else { 4 * UNCACHED_BYTES };
        let (from, to) = (Memory::zeroed(&self.gpu, bytes)?, Memory::new(&self.gpu, bytes)?);
        Ok(2.0 * bytes as f64 / self.seconds(|| to.copy_from(&from))?)
    }

    /// For each number of rows, the seconds of our matmul and of cuBLAS's. They go through copies
    /// of the matrix in turn, so that it never comes from a cache.
    pub fn matmul_seconds(
        &self,
        linear: &Linear,
        rows: &[usize],
    ) -> Result<Vec<(f64, Option<f64>)>> {
        let linear = Linear::plain(linear.blocks[0].widened(), None);
        let (gpu, dtype) = (&self.gpu, self.dtype());
        let packing = Packing::new(&linear, dtype);
        let copies = if self.rehearsal { 1 } else { UNCACHED_BYTES.div_ceil(packing.bytes()) };
        let (threads, mut staging) = (std::thread::available_parallelism()?.get(), Vec::new());
        let matrices = (0..copies).map(|_| Matrix::load(gpu, packing, threads, &mut staging));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;

        let most = rows.iter().copied().max().unwrap_or(0);
        let buffer = |width| Buffer::new(gpu, most, width, Precision::Working);
        let (input, scratch) = (buffer(linear.inputs())?, buffer(linear.inputs())?);
        let out = buffer(linear.outputs())?;
        // A GPU multiplies zeros faster, as they take less power.
        let mut random = fastrand::Rng::with_seed(1);
        let values: Vec<f32> = (0..most * input.stride).map(|_| random.f32() - 0.5).collect();
        let mut bits = vec![0; values.len()];
        packing::narrow(dtype, &values, &mut bits);
        input.memory().write(0, bytemuck::cast_slice(&bits))?;

        let mut queue = Queue::new(gpu, dtype, self.tuning)?;
        let each = |work: &dyn Fn() -> Result<()>| {
            // Once outside the graph, for what cuBLAS sets up on first use.
            work()?;
            let graph = gpu.capture(work)?;
            // SAFETY: the graph repeats the work that has just run, and all that it names is alive.
            anyhow::Ok(self.seconds(|| unsafe { graph.launch() })? / copies as f64)
        };
        let times = rows.iter().map(|&rows| {
            queue.clear();
            for matrix in &matrices {
                let source = Source { buffer: &input, norm: None, rows, scratch: &scratch };
                multiply(
                    &mut queue,
                    source,
                    matrix,
                    Target { buffer: &out, column: 0, add: false },
                );
            }
            let theirs = self.cublas.as_ref().ok().map(|cublas| {
                each(&|| {
                    // SAFETY: the matrices are plain, and the buffers have the most rows of them.
                    let multiply =
                        |matrix| unsafe { cublas.multiply(dtype, rows, &input, matrix, &out) };
                    matrices.iter().try_for_each(multiply)
                })
            });
            // SAFETY: the launches name only the matrices, and the buffers that were made for them.
            Ok((each(&|| unsafe { queue.start() })?, theirs.transpose()?))
        });
        times.collect()
    }

    /// The median, by the GPU's own clock.
    fn seconds(&self, work: impl Fn() -> Result<()>) -> Result<f64> {
        let marks = (0..if self.rehearsal { 2 } else { 12 }).map(|_| Event::new(&self.gpu, true));
        let marks = marks.collect::<Result<Vec<_>>>()?;
        marks.iter().try_for_each(|mark| work().and_then(|()| mark.record()))?;
        let times = marks.windows(2).map(|pair| pair[1].seconds_since(&pair[0]));
        let mut times = times.collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    }

    /// Computes real keys and values into all the pages that these steps will read. Which tokens they
    /// are of makes no difference to the time, so that is needed only once for a runner.
    pub fn fill_cache(runner: &mut dyn Runner, works: &[Work]) -> Result<()> {
        let capacity = runner.capacity();
        let pages = works.iter().map(|work| work.sequences * work.pages()).max().unwrap_or(0);
        ensure!(pages <= capacity.pages, "the KV cache is too small");
        let prompt = Work { sequences: 1, rows: capacity.max_rows, context: 0 };
        ensure!(prompt.rows.is_multiple_of(PAGE_TOKENS), "a step does not fill whole pages");
        for first in (0..pages).step_by(prompt.pages()) {
            let rows = prompt.rows.min((pages - first) * PAGE_TOKENS);
            runner.launch(&Work { rows, ..prompt }.step(first))?;
            runner.collect(&mut Outcome::default())?;
        }
        Ok(())
    }

    /// The mean time of a step, by the host's clock, with each launched before the last is read. The
    /// cache must have been [filled](Self::fill_cache).
    pub fn step_seconds(&self, runner: &mut dyn Runner, work: Work) -> Result<f64> {
        let (first, mut outcome) = (work.step(0), Outcome::default());
        // A decode step takes its tokens from the step before.
        let mut later = first.clone();
        if work.rows == 1 {
            later.tokens = (0..work.sequences as u32).map(Token::Sampled).collect();
        }
        let mut repeat = |times: usize| {
            let started = Instant::now();
            runner.launch(&first)?;
            for _ in 1..times {
                runner.launch(&later)?;
                runner.collect(&mut outcome)?;
            }
            runner.collect(&mut outcome)?;
            ensure!(outcome.picks.iter().all(|pick| pick.token.is_some()), "a logit is not finite");
            Ok(started.elapsed().as_secs_f64() / times as f64)
        };
        if self.rehearsal {
            return repeat(2);
        }
        // The warm-up is long enough for a small step's graph to be captured.
        let is_small = first.rows() <= Tuning::USUAL.graph_rows;
        let rough = repeat(if is_small { PREFILL_SIGHTINGS + 1 } else { 2 })?;
        repeat(((0.1 / rough) as usize).max(3))
    }
}

impl Work {
    /// Of one sequence.
    fn pages(self) -> usize {
        (self.context + self.rows).div_ceil(PAGE_TOKENS)
    }

    fn step(self, first_page: usize) -> Step {
        let pages = (first_page..).take(self.sequences * self.pages());
        let mut step =
            Step { page_table: pages.map(|page| page as u32).collect(), ..Step::default() };
        for sequence in 0..self.sequences {
            let rows = step.rows()..step.rows() + self.rows;
            let pages = sequence * self.pages()..(sequence + 1) * self.pages();
            step.tokens.extend(rows.clone().map(|row| Token::Known(row as u32 % 199)));
            step.samples.push(Sample::plain(rows.end - 1, Pick::Best, None));
            step.segments.push(Segment { rows, position: self.context, pages });
        }
        step
    }
}
