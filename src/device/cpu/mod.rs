//! The CPU device. `tile` multiplies floats and `coded_tile` quantised weights, both over `simd`;
//! `matmul` and `attention` spread them across the `thread_pool`.

mod arena;
mod attention;
mod budget;
mod cache;
mod coded_layout;
mod coded_tile;
mod finish;
mod host;
mod kernels;
mod layout;
mod math;
mod matmul;
mod matrix;
mod memory;
mod moe;
mod peak;
mod prefetch;
mod profile;
mod roofline;
mod rope_and_cache;
mod sampler;
mod simd;
#[cfg(test)]
mod tests;
mod thread_pool;
mod tile;

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Context, Result};

pub use self::cache::SPLIT;
pub use self::host::available_memory;
pub use self::profile::{Cost, Timed, profile};
pub use self::roofline::Roofline;

use self::arena::WeightArena;
use self::attention::{Attention, Operands};
use self::budget::Budget;
use self::cache::{Cache, PAGE_TOKENS};
use self::kernels::Isa;
use self::matmul::{Matmul, Source, Target};
use self::matrix::{Format, Matrix};
use self::memory::{Buffer, Region, Shared, at_least};
use self::moe::MoE;
use self::profile::{Operation, Stopwatch};
use self::rope_and_cache::Placement;
use self::sampler::{Answer, Sampler};
use self::thread_pool::{PerThread, ThreadPool};
use super::cache_size::reserve_cache;
use super::decoder::Decoder;
use super::operations::{Device, Experts, Input, LayerAttention, Output, Precision};
use super::{Capacity, DeviceSettings, Outcome, Picked, Runner, Step, quantize};
use crate::model::{AttentionSpec, Convert, Linear, Model, Norm, Routing};

/// In tiles. Enough to hide the reading of the weights; more would only make streams wait longer.
const USUAL_STEP_TILES: usize = 16;
const SAMPLES_AT_ONCE: usize = 48;

pub fn open(model: &Model, settings: &DeviceSettings) -> Result<Box<dyn Runner>> {
    open_with(kernels::supported()[0], model, settings)
}

fn open_with(isa: Isa, model: &Model, settings: &DeviceSettings) -> Result<Box<dyn Runner>> {
    let model = &quantize::apply(model, settings);
    Ok(Box::new(Decoder::load(model, Cpu::new(isa, model, settings)?)?))
}

struct Cpu {
    isa: Isa,
    budget: Budget,
    max_rows: usize,
    spec: AttentionSpec,
    pool: ThreadPool,
    arena: WeightArena,
    cache: Cache,
    matmul: Matmul,
    placement: Placement,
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
        let mut budget = Budget::new(isa, model, settings, host::available_memory())?;
        let pool = ThreadPool::new(
            settings.threads.unwrap_or_else(host::physical_cores),
            settings.seat.clone(),
        )?;
        let max_rows = settings.max_rows.unwrap_or(USUAL_STEP_TILES * isa.tile_rows());
        let arena = WeightArena::new(budget.weights, isa)?;
        let cache;
        (cache, budget.pages) = reserve_cache(settings, budget.pages, |pages| {
            // A default size leaves as much again for everything else, under a `ulimit` too.
            let spare = settings.cache_bytes.is_none().then_some(pages * budget.page.bytes);
            let _spare = spare.map(Region::new).transpose()?;
            Cache::new(budget.page, pages)
        })?;
        Ok(Self {
            isa,
            max_rows,
            spec: model.spec.attention.clone(),
            arena,
            cache,
            matmul: Matmul::new(isa, &pool),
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

    fn convert_linear(&mut self, linear: &Linear) -> Result<Matrix> {
        self.arena.load(linear, self.budget.floats, &mut self.pool)
    }

    fn convert_norm(&mut self, norm: &Norm) -> Result<Norm> {
        Ok(norm.clone())
    }

    fn convert_routing(&mut self, routing: &Routing) -> Result<Routing> {
        Ok(routing.clone())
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
            host::cpu_name(),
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

    fn capacity(&self) -> Capacity {
        // About 4 on AVX2 with 16-bit weights. It grows with the multiplications in an instruction
        // and with the bytes in a weight.
        let format = self.budget.usual;
        let products = format.instruction(self.isa).products().min(2);
        let cheap_rows = (self.isa.panel_width() * products * format.bits() / 64).max(2);
        Capacity {
            page_tokens: PAGE_TOKENS,
            pages: self.budget.pages,
            max_rows: self.max_rows,
            cheap_rows,
            asynchronous: false,
        }
    }

    unsafe fn run(&mut self, step: &Step, forward: impl FnOnce(&mut Self)) -> Result<()> {
        step.copies.iter().for_each(|copy| self.cache.copy(copy));
        self.running.clear();
        if step.rows() > 0 {
            self.placement.update(step, &self.spec);
            forward(self);
        }
        self.last_picks.clear();
        self.last_picks.extend(self.running.picks.iter().map(|pick| pick.token.unwrap_or(0)));
        self.finished.push_back(std::mem::take(&mut self.running));
        Ok(())
    }

    fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        // The caller's old lists serve the next step.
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
            let source =
                Source { buffer: input.buffer, column: block * weights.depth, norm: input.norm };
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
        let spec = &self.spec;
        self.placement.rotate_and_cache(
            self.isa,
            &mut self.pool,
            spec,
            &layer,
            qkv,
            &mut self.cache,
        );
        self.lap(Operation::Named("rotary and cache"), 0, 0);
        let (spec, cache) = (&self.spec, &self.cache);
        let operands = Operands { step, spec, layer: &layer, cache, qkv };
        self.attention.run(&mut self.pool, &operands, out);
        if let Some(stopwatch) = &mut self.stopwatch {
            let (operations, bytes) = operands.cost();
            stopwatch.lap(Operation::Named("attention"), operations, bytes);
        }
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
        self.moe.route(self.isa, rows, &experts, scores, hidden);
        let used = self.moe.mix(self.isa, &mut self.pool, &mut self.matmul, &experts, hidden);
        for matrix in [&experts.weights.up, &experts.weights.down] {
            let (operations, bytes) = matrix.cost(rows * experts.routing.chosen, used);
            self.lap(Operation::Named("experts"), operations, bytes);
        }
    }

    fn gather(&mut self, step: &Step, samples: Range<usize>, from: &Buffer, out: &mut Buffer) {
        for (index, sample) in step.samples[samples].iter().enumerate() {
            out.row_mut(index).copy_from_slice(from.row(sample.row));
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
