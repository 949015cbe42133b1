//! The CUDA device. An operation only records its kernel launches in a queue. A step then uploads its
//! description (the step buffer), starts those launches or replays their CUDA graph, and starts the
//! download of the results, all without waiting for the GPU.
//!
//! `kernels/module.cu` defines the terms that this crate shares with the kernels.

mod attention;
mod check;
#[cfg(test)]
mod cuda_tests;
mod driver;
mod layers;
mod matmul;
mod placement;
mod step;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use wingbeat_device::operations::{
    Device, Experts, Gate, Input, LayerAttention, LayerRecurrence, Output, Precision,
};
use wingbeat_device::pools::{LayerSlots, Pool, Pools};
use wingbeat_device::{
    Capacity, DeviceSettings, Gpus, Outcome, Runner, Step, conformance, quantize,
};
use wingbeat_model::coding::Coding;
use wingbeat_model::{Convert, Dtype, Layer, Linear, Model, Projection, Routing, Spec};

use self::attention::Attention;
use self::attention::tiles::{PAGE_TOKENS, Tiler};
pub use self::check::profile::{Profiler, Work};
pub use self::check::self_check::check_as_at_start;
pub use self::check::stress::{OpenCpu, RealSize};
use self::driver::{Gpu, Properties};
use self::layers::moe::{LoadedRouting, MoE};
use self::layers::recurrence::Recurrences;
use self::layers::sampler::Sampler;
use self::matmul::packing::Packing;
use self::matmul::weights::{Buffer, Matrix, Norm, Vector};
use self::matmul::{Source, Target};
use self::placement::budget::Formats;
pub use self::placement::pipeline::Pipeline;
use self::placement::pipeline::{Inbound, Stage};
use self::placement::plan::{Card, Plan, Share};
use self::placement::selection::lacks_bf16;
pub use self::placement::selection::{extended_to, first_usable, free_memory};
use self::step::bounds::StepBounds;
use self::step::buffer::{Addresses, StepBuffer};
use self::step::exchange::Exchange;
use self::step::queue::{Call, Queue};
pub use self::step::tuning::Tuning;

/// The fewest positions of a context that attention gives to one block.
pub const SPLIT: usize = attention::tiles::PIECE_SPLITS * attention::tiles::SPLIT_TOKENS;
const USUAL_ROWS: usize = 2048;
/// With 16-bit weights, about this many rows take as long to compute as the weights take to read.
const CHEAP_ROWS: usize = 64;
/// Quantised weights are read sooner, so they hide the arithmetic of fewer rows.
const CHEAP_QUANTISED_ROWS: usize = 32;
const SAMPLES_AT_ONCE: usize = 128;
/// The number of values that one block of `kernels/gate.cu` handles.
const GATE_VALUES: usize = 2048;

pub fn computes_in(gpus: Gpus, dtype: Dtype) -> bool {
    match dtype {
        Dtype::F32 => false,
        Dtype::F16 => true,
        Dtype::Bf16 => !lacks_bf16(gpus),
    }
}

/// What `wingbeat check` runs on these GPUs.
pub fn conformance_cases(gpus: Gpus) -> Vec<conformance::Case> {
    conformance::cases(conformance::Subject {
        is_cpu: false,
        computes_in: &|dtype| computes_in(gpus, dtype),
        attention_split: SPLIT,
        with_formats: quantize::apply,
    })
}

pub fn open(gpus: Gpus, model: &Model, settings: &DeviceSettings) -> Result<Box<dyn Runner>> {
    let gpus = placement::selection::open(gpus)?;
    Ok(Box::new(open_with(&gpus, Tuning::from_environment()?, model, settings)?))
}

/// Opens a model to serve it, once the GPUs have passed the check at the start.
pub fn open_checked(
    gpus: Gpus,
    model: &Model,
    settings: &DeviceSettings,
) -> Result<Box<dyn Runner>> {
    let (tuning, gpus) = (Tuning::from_environment()?, placement::selection::open(gpus)?);
    let (plan, stages) = place(&gpus, model, settings)?;
    let used = Vec::from_iter(stages.iter().map(|stage| stage.gpu.properties.clone()));
    if used.iter().any(|gpu| gpu.architecture != used[0].architecture) {
        log::warn!(
            "the GPUs are of different generations, so the last bits of an answer may depend on \
             which of them has which layers"
        );
    }
    check::self_check::run(&used, plan.formats, tuning, &quantize::apply(model, settings))?;
    match Pipeline::load(&stages, plan.formats, tuning, model, settings) {
        Ok(pipeline) => Ok(Box::new(pipeline)),
        // The plan only has an upper bound for the buffers, so a model that seemed too large was tried.
        Err(error) if !plan.has_room_to_run() => {
            let enough = enough_gpus(placement::selection::cards(&gpus)?, model, settings);
            Err(error.context(plan.refusal(enough)))
        }
        Err(error) => Err(error),
    }
}

fn open_with(
    gpus: &[Arc<Gpu>],
    tuning: Tuning,
    model: &Model,
    settings: &DeviceSettings,
) -> Result<Pipeline> {
    let (plan, stages) = place(gpus, model, settings)?;
    Pipeline::load(&stages, plan.formats, tuning, model, settings)
}

/// Assigns the layers to GPUs, or refuses a model that cannot fit before any time is spent loading it.
fn place(
    gpus: &[Arc<Gpu>],
    model: &Model,
    settings: &DeviceSettings,
) -> Result<(Plan, Vec<Stage>)> {
    model.spec.delta_net.iter().try_for_each(layers::recurrence::check_sizes)?;
    let cards = placement::selection::cards(gpus)?;
    let plan = Plan::new(&cards, model, settings)?;
    if !plan.holds_weights() {
        return Err(plan.refusal(enough_gpus(cards, model, settings)));
    }
    plan.check_cache(settings.cache_bytes)?;
    let stage =
        |share: &Share| Stage { gpu: gpus[share.card].clone(), layers: share.layers.clone() };
    let stages = plan.shares.iter().map(stage).collect();
    Ok((plan, stages))
}

/// These cards and as many of the machine's others as it takes to serve the model.
fn enough_gpus(cards: Vec<Card>, model: &Model, settings: &DeviceSettings) -> Option<Gpus> {
    let serves =
        |cards: &[Card]| Plan::new(cards, model, settings).is_ok_and(|plan| plan.has_room_to_run());
    placement::selection::extended_until(cards, serves)
}

/// One stage of a [`Pipeline`].
struct Cuda {
    gpu: Arc<Gpu>,
    spec: Spec,
    formats: Formats,
    /// The quantised format that most of the weights have, if any.
    coding: Option<Coding>,
    threads: Option<usize>,
    max_rows: usize,
    /// This is zero in every stage but the last.
    max_samples: usize,
    staging: Vec<u8>,
    queue: Queue,
    places: LayerSlots,
    attention: Attention,
    recurrences: Option<Recurrences>,
    moe: MoE,
    /// A matmul's input, once it is normed or padded.
    prepared: Buffer,
    sampler: Sampler,
    tiler: Tiler,
    bounds: StepBounds,
    step_buffer: StepBuffer,
    /// Those of the step whose launches are being recorded.
    addresses: Addresses,
    exchange: Exchange,
    /// The link on which hidden rows arrive from the previous stage.
    inbound: Option<Inbound>,
}

impl Cuda {
    /// It has no cache yet, and refuses every step until it does.
    fn new(
        Stage { gpu, layers }: &Stage,
        formats: Formats,
        tuning: Tuning,
        model: &Model,
        settings: &DeviceSettings,
    ) -> Result<Self> {
        let (max_rows, max_samples) = row_limits(model, layers, settings);
        let attention = Attention::new(gpu, model, max_rows)?;
        Ok(Self {
            gpu: gpu.clone(),
            spec: model.spec.clone(),
            places: LayerSlots::default(),
            recurrences: None,
            formats,
            coding: model.usual_coding(),
            threads: settings.threads,
            max_rows,
            max_samples,
            staging: Vec::new(),
            queue: Queue::new(gpu, formats.dtype, tuning)?,
            moe: MoE::new(gpu, model, max_rows)?,
            prepared: Buffer::new(gpu, max_rows, widest_input(model), Precision::Working)?,
            sampler: Sampler::new(gpu, tuning, max_samples, model.spec.vocab_size)?,
            tiler: attention.tiler(tuning),
            attention,
            bounds: StepBounds::new(model, max_rows),
            step_buffer: StepBuffer::default(),
            addresses: Addresses::default(),
            exchange: Exchange::new(gpu, max_rows)?,
            inbound: None,
        })
    }

    fn allocate_cache(&mut self, layers: &[Layer], pools: Pools) -> Result<()> {
        self.places = LayerSlots::new(layers, pools.windows.is_some());
        self.attention.allocate_cache(&self.gpu, pools, &self.places)?;
        let recurrences = self.spec.delta_net.zip(pools.states).map(|(spec, states)| {
            Recurrences::new(&self.gpu, spec, self.places.layers(Pool::States), states)
        });
        (self.recurrences, self.bounds.pools) = (recurrences.transpose()?, pools);
        self.gpu.finish()
    }

    /// Changes the tuning without loading anything again. No step may be in flight.
    fn retune(&mut self, tuning: Tuning) -> Result<()> {
        self.exchange.forget_graphs();
        self.sampler = Sampler::new(&self.gpu, tuning, self.max_samples, self.spec.vocab_size)?;
        (self.tiler, self.queue.tuning) = (self.attention.tiler(tuning), tuning);
        Ok(())
    }

    fn free_cache(&mut self) {
        (self.recurrences, self.bounds.pools) = (None, Pools::default());
        self.attention.free_cache();
    }
}

/// The most rows in a step, and the most samples at once, of a stage with these layers.
fn row_limits(model: &Model, layers: &Range<usize>, settings: &DeviceSettings) -> (usize, usize) {
    let rows = settings.max_rows.unwrap_or(USUAL_ROWS);
    (rows, if layers.end == model.layers.len() { rows.min(SAMPLES_AT_ONCE) } else { 0 })
}

/// The most columns that any matmul reads from one row, with each block's inputs padded.
fn widest_input(model: &Model) -> usize {
    // An act-order matrix needs room for its inputs before and after they are reordered.
    let copies = |linear: &Linear| {
        1 + usize::from(linear.coded().is_some_and(|coded| coded.order.is_some()))
    };
    let padded = |linear: &Linear| copies(linear) * linear.inputs().next_multiple_of(8);
    // A row feeds only one expert's block at a time, but it feeds the blocks of all heads at once.
    let all_heads =
        model.layers.iter().filter_map(Layer::attention).map(|layer| match &layer.projection {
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
    type Vector = Vector;

    fn convert_linear(&mut self, linear: &Linear) -> Result<Matrix> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = *self.threads.get_or_insert_with(cores);
        Matrix::load(
            &self.gpu,
            Packing::new(linear, self.formats.dtype),
            threads,
            &mut self.staging,
        )
    }

    fn convert_norm(&mut self, norm: &wingbeat_model::Norm) -> Result<Norm> {
        Norm::load(&self.gpu, norm)
    }

    fn convert_vector(&mut self, values: &[f32]) -> Result<Vector> {
        Vector::load(&self.gpu, values)
    }

    fn convert_routing(&mut self, routing: &Routing) -> Result<LoadedRouting> {
        LoadedRouting::load(&self.gpu, routing)
    }
}

impl Device for Cuda {
    type Buffer = Buffer;

    fn describe(&self) -> String {
        let Properties { name, architecture, .. } = &self.gpu.properties;
        let weights = self.coding.map(|coding| format!(" with {} weights", coding.name()));
        let weights = weights.unwrap_or_default();
        format!("{name} (CUDA, sm_{architecture}, {}{weights})", self.formats.dtype.name())
    }

    fn row_limits(&self) -> (usize, usize) {
        (self.max_rows, self.max_samples)
    }

    fn buffer(&mut self, rows: usize, width: usize, precision: Precision) -> Result<Buffer> {
        Buffer::new(&self.gpu, rows, width, precision)
    }

    fn capacity(&self) -> Capacity {
        Capacity {
            page_tokens: PAGE_TOKENS,
            pages: self.bounds.pools.pages,
            windows: self.bounds.pools.windows,
            states: self.bounds.pools.states,
            max_rows: self.max_rows,
            cheap_rows: if self.coding.is_some() { CHEAP_QUANTISED_ROWS } else { CHEAP_ROWS },
            asynchronous: true,
            draft_sequences: self.queue.tuning.draft_sequences,
        }
    }

    unsafe fn run(&mut self, step: &Step, forward: impl FnOnce(&mut Self)) -> Result<()> {
        self.bounds.check(step);
        self.recurrences.iter_mut().for_each(|recurrences| recurrences.check.check(step));
        self.step_buffer.write(step, &self.tiler, &self.spec.attention);
        self.addresses = self.exchange.upload(&self.step_buffer)?;
        if let Some(inbound) = &mut self.inbound {
            // SAFETY: the step's rows were checked, and the addresses are those of its upload.
            unsafe { inbound.receive(step.rows(), &self.addresses)? };
        }
        self.queue.clear();
        if self.attention.copy_pages(&mut self.queue, &self.addresses, step) {
            // SAFETY: the copies were checked to name pages of the cache.
            unsafe { self.queue.start()? };
        }
        if let Some(graph) = self.exchange.graph(step) {
            // SAFETY: it holds what `forward` would list for a step of this shape, and `upload` retires
            // every graph before it moves the step buffer. The rest is as below.
            unsafe { graph.launch()? };
        } else {
            self.queue.clear();
            forward(self);
            // SAFETY: the caller vouches for the buffers, and every index in the step was checked.
            unsafe { self.exchange.start(step, &self.queue)? };
        }
        self.bounds.last_samples = step.samples.len();
        match self.max_samples {
            0 => self.exchange.download(0, 0),
            _ => self.exchange.download(step.samples.len(), self.step_buffer.result_words),
        }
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
        let arguments = step::arguments::Embed {
            tokens: tokens.table(),
            positions: positions.map(Matrix::table).unwrap_or_default(),
            ids: self.addresses.ids,
            rows: self.addresses.places[0],
            scale: self.spec.embedding_scale,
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

    fn recur(
        &mut self,
        step: &Step,
        layer: LayerRecurrence<Self>,
        input: &Buffer,
        out: &mut Buffer,
    ) {
        let layer = LayerRecurrence { index: self.places.of(layer.index).1, ..layer };
        let recurrences = self.recurrences.as_ref().expect("the model has such layers");
        recurrences.run(&mut self.queue, (step, self.addresses.start), layer, input, out);
    }

    fn gate(&mut self, rows: usize, gate: Gate<Self>, values: &mut Buffer) {
        let arguments = step::arguments::Gate {
            logits: gate.logits.address(),
            values: values.address(),
            logit_stride: gate.logits.stride as i32,
            value_stride: values.stride as i32,
            width: gate.width as i32,
            is_shared: gate.is_shared.into(),
        };
        self.queue.push([rows, gate.width.div_ceil(GATE_VALUES), 1], 0, Call::Gate(arguments));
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
        let arguments = step::arguments::Gather {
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
