//! The CUDA device. An operation only lists its launches in the `queue`; a step then sends its
//! `step_buffer`, starts the launches or replays their graph, and asks for the results, without waiting.

mod arguments;
mod attention;
mod attention_layout;
mod attention_tiles;
mod budget;
mod cublas;
mod driver;
mod exchange;
mod matmul;
mod matmul_choice;
mod matmul_tiling;
mod moe;
mod packing;
mod profile;
mod queue;
mod sampler;
mod step_bounds;
mod step_buffer;
#[cfg(test)]
mod tests;
mod tuning;
mod weights;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

pub use self::profile::{Profiler, Work};
pub use self::tuning::Tuning;

use self::attention::Attention;
use self::attention_tiles::{PAGE_TOKENS, Tiler};
use self::budget::Formats;
use self::driver::{Gpu, Properties};
use self::exchange::Exchange;
use self::matmul::{Source, Target};
use self::moe::{LoadedRouting, MoE};
use self::packing::WeightFormat;
use self::queue::{Call, Queue};
use self::sampler::Sampler;
use self::step_bounds::StepBounds;
use self::step_buffer::{Addresses, StepBuffer};
use self::weights::{Buffer, Matrix, Norm};
use super::cache_size::reserve_cache;
use super::decoder::Decoder;
use super::operations::{Device, Experts, Input, LayerAttention, Output, Precision};
use super::{Capacity, DeviceSettings, Outcome, Runner, Step};
use crate::model::{self, Convert, Linear, Model, Projection, Routing};

/// The least of a context that attention gives to a block.
pub const SPLIT: usize = attention_tiles::PIECE_SPLITS * attention_tiles::SPLIT_TOKENS;
const OLDEST_ARCHITECTURE: usize = 75;
const USUAL_ROWS: usize = 2048;
/// With 16-bit weights, about this many rows take as long to compute as the weights take to read.
const CHEAP_ROWS: usize = 64;
/// Quantised weights are read sooner, so they hide the arithmetic of fewer rows.
const CHEAP_QUANTISED_ROWS: usize = 32;
const SAMPLES_AT_ONCE: usize = 128;

/// The first GPU that this build can use. If there are only others, the log says why not.
pub fn first_usable() -> Option<usize> {
    let explain = |error: &anyhow::Error| log::warn!("not using the GPU: {error:#}");
    let count = driver::count().inspect_err(explain).ok()?;
    (0..count).find(|&index| usable(index).inspect_err(explain).is_ok())
}

/// A GPU that cannot be found has nothing against bf16, and fails when it is opened.
pub fn lacks_bf16(index: usize) -> bool {
    Properties::of(index).is_ok_and(|gpu| gpu.is_turing())
}

pub fn free_memory(index: usize) -> Result<usize> {
    Ok(Gpu::open(usable(index)?)?.memory()?.0)
}

fn usable(index: usize) -> Result<Properties> {
    let properties = Properties::of(index)?;
    let Properties { name, architecture, .. } = &properties;
    let nvcc: i32 = env!("WINGBEAT_BUILT_CUDA").parse()?;
    ensure!(
        *architecture >= OLDEST_ARCHITECTURE,
        "{name} is sm_{architecture}, and the kernels need sm_{OLDEST_ARCHITECTURE} or newer"
    );
    ensure!(nvcc > 0, "this build has no CUDA kernels for {name}; build with scripts/build-cuda");
    let mut built = env!("WINGBEAT_BUILT_ARCHS").split(',').flat_map(|name| name.trim().parse());
    let assembled =
        built.any(|built: usize| built / 10 == architecture / 10 && built <= *architecture);
    ensure!(
        assembled || *architecture >= 90,
        "this build has no code for {name}; add {architecture} to WINGBEAT_CUDA_ARCHS"
    );
    // Machine code runs on any driver of its major version, but PTX needs one that is as new.
    properties.check_driver(if assembled { nvcc / 1000 * 1000 } else { nvcc })?;
    Ok(properties)
}

pub fn open(index: usize, model: &Model, settings: &DeviceSettings) -> Result<Box<dyn Runner>> {
    let gpu = Arc::new(Gpu::open(usable(index)?)?);
    open_with(&gpu, Tuning::from_environment()?, model, settings)
}

fn open_with(
    gpu: &Arc<Gpu>,
    tuning: Tuning,
    model: &Model,
    settings: &DeviceSettings,
) -> Result<Box<dyn Runner>> {
    let reordered = attention::with_adjacent_pairs(model);
    let model = reordered.as_ref().unwrap_or(model);
    Ok(Box::new(Decoder::load(model, Cuda::new(gpu, tuning, model, settings)?)?))
}

struct Cuda {
    gpu: Arc<Gpu>,
    formats: Formats,
    settings: DeviceSettings,
    max_rows: usize,
    context_length: usize,
    staging: Vec<u8>,
    queue: Queue,
    attention: Attention,
    moe: MoE,
    /// A matmul's input, once it is normed or padded.
    prepared: Buffer,
    sampler: Sampler,
    tiler: Tiler,
    bounds: StepBounds,
    step_buffer: StepBuffer,
    /// Of the step that is being listed.
    addresses: Addresses,
    exchange: Exchange,
}

impl Cuda {
    fn new(
        gpu: &Arc<Gpu>,
        tuning: Tuning,
        model: &Model,
        settings: &DeviceSettings,
    ) -> Result<Self> {
        let formats = Formats::choose(&gpu.properties, model, settings)?;
        formats.check_room(model, settings.cache_bytes, gpu.memory()?.0)?;
        let max_rows = settings.max_rows.unwrap_or(USUAL_ROWS);
        let attention = Attention::new(gpu, model, max_rows)?;
        let (samples, vocabulary) = (max_rows.min(SAMPLES_AT_ONCE), model.spec.vocab_size);
        Ok(Self {
            gpu: gpu.clone(),
            formats,
            settings: settings.clone(),
            max_rows,
            context_length: model.spec.context_length,
            staging: Vec::new(),
            queue: Queue::new(gpu, formats.dtype, tuning)?,
            moe: MoE::new(gpu, model, max_rows)?,
            prepared: Buffer::new(gpu, max_rows, widest_input(model), Precision::Working)?,
            sampler: Sampler::new(gpu, tuning, samples, vocabulary)?,
            tiler: attention.tiler(tuning.attention_split),
            attention,
            bounds: StepBounds::new(model, max_rows),
            step_buffer: StepBuffer::default(),
            addresses: Addresses::default(),
            exchange: Exchange::new(gpu, max_rows)?,
        })
    }

    fn load(&mut self, linear: &Linear, sensitive: bool) -> Result<Matrix> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = *self.settings.threads.get_or_insert_with(cores);
        Matrix::load(&self.gpu, self.formats.packing(linear, sensitive), threads, &mut self.staging)
    }
}

/// The most columns that any matmul reads from one row, with each block's inputs padded.
fn widest_input(model: &Model) -> usize {
    let padded = |linear: &Linear| linear.inputs().next_multiple_of(8);
    // A row feeds only one expert's block at a time, but it feeds the blocks of all heads at once.
    let all_heads = model.layers.iter().map(|layer| match &layer.projection {
        Projection::Fused(_) => 0,
        Projection::Latent { query_to_latent, latent_to_value, .. } => {
            model.spec.attention.heads * padded(query_to_latent).max(padded(latent_to_value))
        }
    });
    model.linears().into_iter().map(padded).chain(all_heads).max().unwrap_or(0)
}

impl Convert for Cuda {
    type Linear = Matrix;
    type Norm = Norm;
    type Routing = LoadedRouting;

    fn convert_linear(&mut self, linear: &Linear) -> Result<Matrix> {
        self.load(linear, false)
    }

    fn convert_sensitive(&mut self, linear: &Linear) -> Result<Matrix> {
        self.load(linear, true)
    }

    fn convert_norm(&mut self, norm: &model::Norm) -> Result<Norm> {
        Norm::load(&self.gpu, norm)
    }

    fn convert_routing(&mut self, routing: &Routing) -> Result<LoadedRouting> {
        LoadedRouting::load(&self.gpu, routing)
    }
}

impl Device for Cuda {
    type Buffer = Buffer;

    fn describe(&self) -> String {
        let Properties { name, architecture, .. } = &self.gpu.properties;
        let weights = match self.formats.weights {
            WeightFormat::Plain => "",
            WeightFormat::Int8 => " with int8 weights",
            WeightFormat::Int4 => " with int4 weights",
        };
        format!("{name} (CUDA, sm_{architecture}, {}{weights})", self.formats.dtype.name())
    }

    fn row_limits(&self) -> (usize, usize) {
        (self.max_rows, self.max_rows.min(SAMPLES_AT_ONCE))
    }

    fn buffer(&mut self, rows: usize, width: usize, precision: Precision) -> Result<Buffer> {
        Buffer::new(&self.gpu, rows, width, precision)
    }

    fn allocate_cache(&mut self) -> Result<Capacity> {
        self.staging = Vec::new();
        let (asked, page_bytes) = (self.settings.cache_bytes, self.attention.page_bytes());
        let pages =
            budget::cache_pages(asked, self.gpu.memory()?, page_bytes, self.context_length)?;
        let allocate = |pages| self.attention.allocate_cache(&self.gpu, pages);
        let ((), pages) = reserve_cache(&self.settings, pages, allocate)?;
        self.gpu.finish()?;
        self.bounds.pages = pages;
        Ok(Capacity {
            page_tokens: PAGE_TOKENS,
            pages,
            max_rows: self.max_rows,
            cheap_rows: match self.formats.weights {
                WeightFormat::Plain => CHEAP_ROWS,
                WeightFormat::Int8 | WeightFormat::Int4 => CHEAP_QUANTISED_ROWS,
            },
            asynchronous: true,
        })
    }

    unsafe fn run(&mut self, step: &Step, forward: impl FnOnce(&mut Self)) -> Result<()> {
        self.bounds.check(step);
        self.gpu.enter()?;
        self.step_buffer.write(step, &self.tiler);
        self.addresses = self.exchange.upload(&self.step_buffer)?;
        if !step.copies.is_empty() {
            self.queue.clear();
            self.attention.copy_pages(&mut self.queue, self.addresses.copies, step.copies.len());
            // SAFETY: the copies were checked to name pages of the cache.
            unsafe { self.queue.start()? };
        }
        if let Some(graph) = self.exchange.graph(step) {
            // SAFETY: it holds what `forward` would list for a step of this shape, and `upload` drops
            // every graph before it moves the step buffer. The rest is as below.
            unsafe { graph.launch()? };
        } else {
            self.queue.clear();
            forward(self);
            // SAFETY: the caller vouches for the buffers, and every index in the step was checked.
            unsafe { self.exchange.start(step, &mut self.queue)? };
        }
        self.bounds.last_samples = step.samples.len();
        self.exchange.download(step, &self.step_buffer)
    }

    fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        self.exchange.collect(outcome)
    }

    fn embed(
        &mut self,
        step: &Step,
        tokens: &Matrix,
        positions: Option<&Matrix>,
        out: &mut Buffer,
    ) {
        let arguments = arguments::Embed {
            tokens: tokens.table(),
            positions: positions.map(Matrix::table).unwrap_or_default(),
            ids: self.addresses.ids,
            rows: self.addresses.places,
            picks: self.exchange.results(),
            output: out.address(),
            output_stride: out.stride as i32,
        };
        self.queue.push([step.rows(), 1, 1], 0, Call::Embed(arguments));
    }

    fn linear(&mut self, rows: usize, input: Input<Self>, weights: &Matrix, out: Output<Self>) {
        let source =
            Source { buffer: input.buffer, norm: input.norm, rows, scratch: &self.prepared };
        let target = match out {
            Output::Store(buffer, column) => Target { buffer, column, add: false },
            Output::Add(buffer) => Target { buffer, column: 0, add: true },
        };
        matmul::multiply(&mut self.queue, source, weights, target);
    }

    fn attend(
        &mut self,
        step: &Step,
        layer: LayerAttention<Self>,
        qkv: &mut Buffer,
        out: &mut Buffer,
    ) {
        self.attention.place(&mut self.queue, &self.addresses, &layer, step.rows(), qkv);
        self.attention.attend(&mut self.queue, &self.addresses, &layer, step.rows(), out);
    }

    fn mix_experts(
        &mut self,
        rows: usize,
        experts: Experts<Self>,
        scores: &mut Buffer,
        hidden: &mut Buffer,
    ) {
        let source =
            Source { buffer: hidden, norm: Some(experts.norm), rows, scratch: &self.prepared };
        self.moe.mix(&mut self.queue, source, experts, scores);
    }

    fn gather(&mut self, _: &Step, samples: Range<usize>, from: &Buffer, out: &mut Buffer) {
        let arguments = arguments::Gather {
            input: from.address(),
            output: out.address(),
            rows: self.addresses.sample_rows + 4 * samples.start as u64,
            stride: from.stride as i32,
        };
        self.queue.push([samples.len(), 1, 1], 0, Call::Gather(arguments));
    }

    fn sample(&mut self, _: &Step, samples: Range<usize>, logits: &mut Buffer) {
        let results = self.exchange.results();
        self.sampler.sample(&mut self.queue, &self.addresses, samples, logits, results);
    }
}
