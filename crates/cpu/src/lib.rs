//! The CPU device. `matmul::tile` multiplies floats and `matmul::coded_tile` quantised weights,
//! both written over `simd`. `matmul` and `attention` spread that work across the thread pool.

mod attention;
mod bench;
mod layers;
mod matmul;
mod runtime;
mod simd;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Context, Result};
use wingbeat_device::cache_size::reserve_cache;
use wingbeat_device::decoder::Decoder;
use wingbeat_device::operations::{
    Device, Experts, Gate, Input, LayerAttention, LayerRecurrence, Output, Precision,
};
use wingbeat_device::pools::{LayerSlots, Pool, Pools};
use wingbeat_device::{
    ActivationRounding, Capacity, DeviceSettings, Outcome, Picked, Runner, Step, conformance,
    quantize,
};
use wingbeat_model::{AttentionSpec, Convert, Linear, Model, Norm, NormKind, Role, Routing};
use wingbeat_system::os;

pub use self::attention::cache::SPLIT;
use self::attention::cache::{Cache, PAGE_TOKENS};
use self::attention::rope_and_cache::Placement;
use self::attention::{Attention, Operands};
pub use self::bench::profile::{Cost, Timed, profile};
use self::bench::profile::{Operation, Stopwatch};
pub use self::bench::roofline::Roofline;
use self::layers::moe::MoE;
use self::layers::recurrence::Recurrences;
use self::layers::sampler::{Answer, Sampler};
use self::matmul::arena::WeightArena;
use self::matmul::layout::Partition;
use self::matmul::matrix::{Format, Matrix};
use self::matmul::{Matmul, Source, Target};
use self::runtime::budget::Budget;
use self::runtime::kernels::Isa;
use self::runtime::memory::{Buffer, Region, Shared, at_least};
use self::runtime::thread_pool::{PerThread, ThreadPool};

/// The default step size in tiles. It is enough to amortise reading the weights, and more would
/// only delay decoding sequences.
const USUAL_STEP_TILES: usize = 16;
const SAMPLES_AT_ONCE: usize = 48;
const GATE_TASK_ROWS: usize = 8;

pub fn open(model: &Model, settings: &DeviceSettings) -> Result<Box<dyn Runner>> {
    open_with(runtime::kernels::supported()[0], model, settings)
}

/// What `wingbeat check` runs on the CPU.
pub fn conformance_cases() -> Vec<conformance::Case> {
    let computes_in = &|_| true;
    conformance::cases(conformance::Subject {
        is_cpu: true,
        computes_in,
        attention_split: SPLIT,
        with_formats,
    })
}

fn open_with(isa: Isa, model: &Model, settings: &DeviceSettings) -> Result<Box<dyn Runner>> {
    let model = &with_formats(model, settings);
    Ok(Box::new(Decoder::load(model, Cpu::new(isa, model, settings)?)?))
}

/// The model in the formats that the CPU holds. Its int8 uses a Hadamard rotation, because
/// activations are quantised to int8 too.
pub fn with_formats(model: &Model, settings: &DeviceSettings) -> Model {
    quantize::apply_with(model, settings, |role, source| match (role, model.final_norm.kind) {
        // After a LayerNorm, the output layer's inputs have huge constant components, which would
        // magnify the weights' quantisation error.
        (Role::Head, NormKind::Layer) => source,
        _ => matmul::coded_rows::rotated(source),
    })
}

/// The default rows per step. Each row uses only some of a model's experts, so such a model needs
/// more rows to amortise reading them all.
fn usual_rows(isa: Isa, model: &Model) -> usize {
    let sparsity = model.parameters() / model.active_parameters();
    USUAL_STEP_TILES * isa.tile_rows() * (sparsity / 2).clamp(1, 4)
}

struct Cpu {
    isa: Isa,
    budget: Budget,
    max_rows: usize,
    spec: AttentionSpec,
    pool: ThreadPool,
    arena: WeightArena,
    embedding_scale: f32,
    pools: Pools,
    places: LayerSlots,
    /// One for each of [`Pool::PAGED`].
    caches: [Cache; 2],
    recurrences: Option<Recurrences>,
    matmul: Matmul,
    /// For the layers without a window, and for those with one if there are any.
    placement: Placement,
    window_placement: Option<Placement>,
    attention: Attention,
    moe: MoE,
    samplers: PerThread<Sampler>,
    answers: Vec<Answer>,
    last_picks: Vec<u32>,
    running: Outcome,
    finished: VecDeque<Outcome>,
    stopwatch: Option<Stopwatch>,
}

impl Cpu {
    fn new(isa: Isa, model: &Model, settings: &DeviceSettings) -> Result<Self> {
        let budget = Budget::new(isa, model, settings, os::available_memory())?;
        let mut pool = ThreadPool::new(
            settings.threads.unwrap_or_else(os::performance_cores),
            settings.device_share.clone(),
        )?;
        let max_rows = settings.max_rows.unwrap_or_else(|| usual_rows(isa, model));
        let arena = WeightArena::new(budget.weights, isa)?;
        // Check this first, so that a size that can never work is not reported as a lack of memory.
        budget.units.divide(model, budget.pages, max_rows)?;
        let ((pools, places, caches, recurrences), _) =
            reserve_cache(settings, budget.pages, |pages| {
                // A default size must leave as much memory again for everything else, even under a
                // `ulimit`.
                let spare = settings
                    .cache_bytes
                    .is_none()
                    .then_some(pages * budget.units.whole_page_bytes(model));
                let _spare = spare.map(Region::new).transpose()?;
                let pools = budget.units.divide(model, pages, max_rows)?;
                let places = LayerSlots::new(&model.layers, pools.windows.is_some());
                let cache =
                    |kind| Cache::new(budget.page.times(places.layers(kind)), pools.size(kind));
                let caches = [cache(Pool::Pages)?, cache(Pool::Windows)?];
                let recurrences = budget.state.zip(pools.states).map(|(layout, states)| {
                    Recurrences::new(isa, layout, places.layers(Pool::States), states, &pool)
                });
                Ok((pools, places, caches, recurrences.transpose()?))
            })?;
        let mut matmul = Matmul::new(isa, &pool);
        let (format, depth) = (budget.usual, model.spec.hidden_size);
        let pattern =
            matmul::tuning::fastest_pattern(isa, &arena, format, depth, &mut pool, &mut matmul)?;
        log::debug!("the weights are read fastest as {pattern:?}");
        let has_window =
            model.layers.iter().filter_map(|layer| layer.attention()?.window).next().is_some();
        Ok(Self {
            isa,
            max_rows,
            spec: model.spec.attention.clone(),
            arena: arena.with(pattern),
            embedding_scale: model.spec.embedding_scale,
            pools,
            places,
            caches,
            recurrences,
            window_placement: has_window.then(Placement::default),
            matmul,
            placement: Placement::default(),
            attention: Attention::new(isa, &pool),
            moe: MoE::new(model, max_rows)?,
            samplers: PerThread::new(&pool),
            answers: Vec::new(),
            last_picks: Vec::new(),
            running: Outcome::default(),
            finished: VecDeque::new(),
            stopwatch: None,
            budget,
            pool,
        })
    }

    fn lap(&mut self, operation: Operation, operations: usize, bytes: usize) {
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.lap(operation, operations, bytes);
        }
    }
}

impl Convert for Cpu {
    type Linear = Matrix;
    type Norm = Norm;
    type Routing = Routing;
    type Vector = Vec<f32>;

    fn convert_linear(&mut self, linear: &Linear) -> Result<Matrix> {
        self.arena.load(linear, self.budget.floats, &mut self.pool)
    }

    fn convert_router(&mut self, linear: &Linear) -> Result<Matrix> {
        self.arena.load(linear, runtime::budget::ROUTER_FORMAT, &mut self.pool)
    }

    fn convert_norm(&mut self, norm: &Norm) -> Result<Norm> {
        Ok(norm.clone())
    }

    fn convert_routing(&mut self, routing: &Routing) -> Result<Routing> {
        Ok(routing.clone())
    }

    fn convert_vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.into())
    }
}

impl Device for Cpu {
    type Buffer = Buffer;

    fn describe(&self) -> String {
        let weights = match self.budget.usual {
            Format::Codes(coding) => coding.name(),
            Format::Floats(_) => self.budget.dtype.name().into(),
        };
        format!(
            "the CPU ({}, {}, {} threads, {weights})",
            os::cpu_name(),
            self.isa.name(),
            self.pool.threads()
        )
    }

    fn row_limits(&self) -> (usize, usize) {
        (self.max_rows, SAMPLES_AT_ONCE)
    }

    fn buffer(&mut self, rows: usize, width: usize, _: Precision) -> Result<Buffer> {
        Buffer::new(rows, width)
    }

    fn release_cache(&mut self) -> Result<()> {
        self.caches.iter_mut().try_for_each(Cache::release)?;
        self.recurrences.iter_mut().try_for_each(Recurrences::release)
    }

    fn capacity(&self) -> Capacity {
        // This is about 4 on AVX2 with 16-bit weights. It grows with the multiplications per
        // instruction and with the bytes per weight.
        let format = self.budget.usual;
        let products = format.instruction(self.isa).products().min(2);
        let cheap_rows = (self.isa.panel_width() * products * format.bits() / 64).max(2);
        Capacity {
            page_tokens: PAGE_TOKENS,
            pages: self.pools.pages,
            windows: self.pools.windows,
            states: self.pools.states,
            max_rows: self.max_rows,
            cheap_rows,
            asynchronous: false,
            draft_sequences: usize::MAX,
        }
    }

    fn activation_rounding(&self) -> ActivationRounding {
        self.isa.activation_rounding()
    }

    unsafe fn run(&mut self, step: &Step, forward: impl FnOnce(&mut Self)) -> Result<()> {
        for (pool, cache) in Pool::PAGED.into_iter().zip(&mut self.caches) {
            step.copies_in(pool).iter().for_each(|copy| cache.copy(copy));
        }
        assert!(step.samples.is_sorted_by(|a, b| a.row < b.row), "samples are out of order");
        self.running.clear();
        if step.rows() > 0 {
            self.placement.update(step, Pool::Pages, self.spec.rope.as_ref());
            if let Some(placement) = &mut self.window_placement {
                let pool = self.pools.windows.map_or(Pool::Pages, |_| Pool::Windows);
                placement.update(step, pool, self.spec.rope_of(Some(0)));
            }
            forward(self);
        }
        self.last_picks.clear();
        self.last_picks.extend(self.running.picks.iter().map(|pick| pick.token.unwrap_or(0)));
        self.finished.push_back(std::mem::take(&mut self.running));
        Ok(())
    }

    fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        // The caller's old buffers are reused for the next step.
        self.running =
            std::mem::replace(outcome, self.finished.pop_front().context("no step was launched")?);
        Ok(())
    }

    fn embed(
        &mut self,
        step: &Step,
        tokens: &Matrix,
        positions: Option<&Matrix>,
        out: &mut Buffer,
    ) {
        let (width, stride, out) = (tokens.depth, out.stride, out.shared());
        assert!(width <= stride);
        self.pool.run(step.rows(), &|_, row| {
            let id = step.tokens[row].id(&self.last_picks);
            // SAFETY: each row is one task.
            let out = unsafe { out.part(row * stride, width) };
            out.fill(0.0);
            tokens.add_row(id as usize, out);
            out.iter_mut().for_each(|x| *x *= self.embedding_scale);
            if let Some(positions) = positions {
                positions.add_row(self.placement.position(row), out);
            }
        });
        self.lap(Operation::Named("embedding"), 0, 0);
    }

    fn linear(&mut self, rows: usize, input: Input<Self>, weights: &Matrix, out: Output<Self>) {
        let (buffer, column, add) = match out {
            Output::Store(buffer, column) => (buffer, column, false),
            Output::Add(buffer) => (buffer, 0, true),
        };
        for block in 0..weights.blocks {
            let source = Source {
                buffer: input.buffer,
                column: block * weights.depth,
                norm: input.norm,
                rows: None,
            };
            let target = Target { buffer, column: column + block * weights.outputs, add };
            self.matmul.run(&mut self.pool, rows, source, weights, block, target);
        }
        let (operations, bytes) = weights.cost(rows * weights.blocks, weights.blocks);
        let (inputs, outputs) = (weights.depth, weights.outputs);
        self.lap(Operation::Linear { inputs, outputs }, operations, bytes);
    }

    fn attend(
        &mut self,
        step: &Step,
        layer: LayerAttention<Self>,
        qkv: &mut Buffer,
        out: &mut Buffer,
    ) {
        let (pool, index) = self.places.of(layer.index);
        let layer = LayerAttention { index, ..layer };
        let placement = layer.window.and(self.window_placement.as_ref()).unwrap_or(&self.placement);
        let cache = &mut self.caches[pool as usize];
        placement.rotate_and_cache(self.isa, &mut self.pool, &self.spec, &layer, qkv, cache);
        self.lap(Operation::Named("rotary and cache"), 0, 0);
        let (spec, cache) = (&self.spec, &self.caches[pool as usize]);
        let operands = Operands { step, spec, layer: &layer, cache, pool, qkv };
        self.attention.run(&mut self.pool, &operands, out);
        if let Some(stopwatch) = &mut self.stopwatch {
            let (operations, bytes) = operands.cost();
            stopwatch.lap(Operation::Named("attention"), operations, bytes);
        }
    }

    fn recur(
        &mut self,
        step: &Step,
        layer: LayerRecurrence<Self>,
        input: &Buffer,
        out: &mut Buffer,
    ) {
        let layer = LayerRecurrence { index: self.places.of(layer.index).1, ..layer };
        let recurrences = self.recurrences.as_mut().expect("the model has such layers");
        let (operations, bytes) = recurrences.run(&mut self.pool, step, layer, input, out);
        self.lap(Operation::Named("recurrence"), operations, bytes);
    }

    fn gate(&mut self, rows: usize, gate: Gate<Self>, values: &mut Buffer) {
        let (stride, values, tasks) =
            (values.stride, values.shared(), Partition::new(rows, GATE_TASK_ROWS));
        assert!(gate.width <= stride);
        self.pool.run(tasks.count, &|_, task| {
            for row in tasks.rows(task) {
                // SAFETY: each row is in one task.
                let (logits, values) =
                    (gate.logits.row(row), unsafe { values.part(row * stride, gate.width) });
                if gate.is_shared {
                    let mut factor = [1.0];
                    self.isa.gate(logits, &mut factor);
                    values.iter_mut().for_each(|value| *value *= factor[0]);
                } else {
                    self.isa.gate(logits, values);
                }
            }
        });
        self.lap(Operation::Named("gates"), 0, 0);
    }

    fn mix_experts(
        &mut self,
        rows: usize,
        experts: Experts<Self>,
        scores: &mut Buffer,
        hidden: &mut Buffer,
    ) {
        self.linear(
            rows,
            Input::normed(hidden, experts.norm),
            experts.router,
            Output::Store(scores, 0),
        );
        self.moe.route(self.isa, &mut self.pool, rows, &experts, scores, hidden);
        let used = self.moe.mix(self.isa, &mut self.pool, &mut self.matmul, &experts, hidden);
        for matrix in [&experts.weights.up, &experts.weights.down] {
            let (operations, bytes) = matrix.cost(rows * experts.routing.chosen, used);
            self.lap(Operation::Named("experts"), operations, bytes);
        }
    }

    fn keep_sampled_rows(&mut self, step: &Step, buffers: [&mut Buffer; 3]) -> usize {
        for buffer in buffers {
            for (to, sample) in step.samples.iter().enumerate() {
                buffer.copy_row(sample.row, to);
            }
        }
        step.samples.len()
    }

    fn gather(&mut self, _: &Step, samples: Range<usize>, from: &Buffer, out: &mut Buffer) {
        for (index, kept) in samples.enumerate() {
            out.row_mut(index).copy_from_slice(from.row(kept));
        }
    }

    fn sample(&mut self, step: &Step, samples: Range<usize>, logits: &mut Buffer) {
        let samples = &step.samples[samples];
        let answers = Shared::new(at_least(&mut self.answers, samples.len()));
        self.pool.run(samples.len(), &|thread, index| {
            // SAFETY: each sample is one task.
            let answer = unsafe { &mut answers.part(index, 1)[0] };
            self.samplers.get(thread).sample(
                self.isa,
                step,
                &samples[index],
                step.tokens[samples[index].row].id(&self.last_picks),
                logits.row(index),
                answer,
            );
        });
        for Answer { token, logprob, top } in &self.answers[..samples.len()] {
            let start = self.running.top.len();
            self.running.top.extend(top);
            self.running.picks.push(Picked {
                token: *token,
                logprob: *logprob,
                top: start..self.running.top.len(),
            });
        }
        self.lap(Operation::Named("sampling"), 0, 0);
    }
}
