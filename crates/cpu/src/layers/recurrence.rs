//! Gated DeltaNet. A task handles one key head of one segment, with the value heads that share it.
//!
//! The columns of a state's matrix are independent, so one panel of columns stays in the L1 cache
//! while all the segment's tokens are applied to it in order. Prefill and decode use the same loop.

use std::ops::Range;

use anyhow::Result;
use wingbeat_device::operations::LayerRecurrence;
use wingbeat_device::{Recurrence, Segment, StateCheck, States, Step};
use wingbeat_model::DeltaNetSpec;

use crate::Cpu;
use crate::runtime::kernels::Isa;
use crate::runtime::memory::{Aligned, Buffer, Region, Shared};
use crate::runtime::thread_pool::{PerThread, ThreadPool};
use crate::simd::Simd;

/// The journal's length in tokens, which fits a typical draft. Each token adds about 2% to a
/// state's size.
pub const JOURNAL: usize = 16;

/// The layout of a state. Each key head's part holds its value heads' matrices, panel by panel, and
/// then its journal. The journal begins with the settled tokens that the convolution still needs.
///
/// A token's row is its query, its key, its values padded to whole panels, and then a strength and
/// a step for each value head. All sizes are in floats.
#[derive(Clone, Copy)]
pub struct StateLayout {
    spec: DeltaNetSpec,
    panel_width: usize,
}

impl StateLayout {
    pub fn new(spec: DeltaNetSpec, panel_width: usize) -> Self {
        Self { spec, panel_width }
    }

    /// The bytes of one layer's state.
    pub fn bytes(&self) -> usize {
        4 * self.spec.key_heads * self.head()
    }

    fn padded_values(&self) -> usize {
        self.spec.value_size.next_multiple_of(self.panel_width)
    }

    /// Where a value head's values start in a row.
    fn values(&self, member: usize) -> usize {
        2 * self.spec.key_size + member * self.padded_values()
    }

    fn convolved(&self) -> usize {
        self.values(self.spec.group_size())
    }

    fn row(&self) -> usize {
        (self.convolved() + 2 * self.spec.group_size()).next_multiple_of(16)
    }

    fn matrices(&self) -> usize {
        self.spec.group_size() * self.padded_values() * self.spec.key_size
    }

    fn head(&self) -> usize {
        (self.matrices() + (self.spec.taps - 1 + JOURNAL) * self.row()).next_multiple_of(16)
    }

    /// Fills the convolved part of a key head's row from all heads' queries, keys and values.
    fn gather(&self, key_head: usize, all: &[f32], row: &mut [f32]) {
        let spec @ DeltaNetSpec { key_size, value_size, .. } = self.spec;
        for (part, own) in row.chunks_mut(key_size).take(2).enumerate() {
            own.copy_from_slice(&all[part * spec.key_width() + key_head * key_size..][..key_size]);
        }
        for member in 0..spec.group_size() {
            let start = 2 * spec.key_width() + spec.value_head(key_head, member) * value_size;
            let (own, padding) =
                row[self.values(member)..self.values(member + 1)].split_at_mut(value_size);
            own.copy_from_slice(&all[start..][..value_size]);
            padding.fill(0.0);
        }
    }
}

#[derive(Default)]
struct Scratch {
    taps: Aligned<f32>,
    /// `inputs` holds the rows in the journal's form, and `rows` in the form that the recurrence
    /// reads.
    inputs: Aligned<f32>,
    rows: Aligned<f32>,
    panel: Aligned<f32>,
}

pub struct Recurrences {
    isa: Isa,
    layout: StateLayout,
    layers: usize,
    memory: Region,
    check: StateCheck,
    scratch: PerThread<Scratch>,
}

impl Recurrences {
    pub fn new(
        isa: Isa,
        layout: StateLayout,
        layers: usize,
        states: States,
        pool: &ThreadPool,
    ) -> Result<Self> {
        let memory = Region::new(states.count * layers * layout.bytes())?;
        Ok(Self {
            isa,
            layout,
            layers,
            memory,
            check: StateCheck::new(states),
            scratch: PerThread::new(pool),
        })
    }

    pub fn release(&mut self) -> Result<()> {
        self.memory.release()
    }

    /// `layer.index` counts only the recurrent layers. Returns the number of operations, and the
    /// bytes of states accessed.
    pub fn run(
        &mut self,
        pool: &mut ThreadPool,
        step: &Step,
        layer: LayerRecurrence<Cpu>,
        input: &Buffer,
        out: &mut Buffer,
    ) -> (usize, usize) {
        let (layout, spec) = (self.layout, self.layout.spec);
        self.check.check(step);
        assert!(
            step.segments_cover_rows()
                && spec.value_width() <= out.stride
                && layer.index < self.layers
        );
        let (out_stride, out, states) =
            (out.stride, out.shared(), Shared::new(self.memory.as_mut_slice()));
        pool.run(step.segments.len() * spec.key_heads, &|thread, task| {
            let (segment, key_head) = (task / spec.key_heads, task % spec.key_heads);
            let start_of = |state: u32| {
                ((state as usize * self.layers + layer.index) * spec.key_heads + key_head)
                    * layout.head()
            };
            let task = Task {
                isa: self.isa,
                layout,
                layer: &layer,
                step,
                segment: &step.segments[segment],
                recurrence: &step.recurrences[segment],
                key_head,
                state: &|state| states.pointer(start_of(state), layout.head()),
            };
            let scratch = &mut *self.scratch.get(thread);
            // SAFETY: the check above ensures that no segment uses a state that another writes. The
            // other tasks of this segment have other key heads, and so use other parts of each
            // state and of `out`.
            unsafe {
                task.prepare(input, scratch);
                task.advance(scratch);
                task.finish(input, scratch, &out, out_stride);
            }
        });
        let matrices = spec.value_width() * spec.key_size;
        (7 * step.rows() * matrices, 4 * (step.segments.len() + step.saves.len()) * matrices)
    }
}

struct Task<'a> {
    isa: Isa,
    layout: StateLayout,
    layer: &'a LayerRecurrence<'a, Cpu>,
    step: &'a Step,
    segment: &'a Segment,
    recurrence: &'a Recurrence,
    key_head: usize,
    /// Gives the start of this key head's part of a state.
    state: &'a dyn Fn(u32) -> *mut f32,
}

/// The unsafe methods require that, for this task's key head, no other thread writes the states
/// that they read, or accesses the states and outputs that they write.
impl Task<'_> {
    /// The number of tokens replayed from the journal before the segment's own.
    fn replayed(&self) -> usize {
        self.segment.position - self.recurrence.settled
    }

    fn tokens(&self) -> usize {
        self.replayed() + self.segment.rows.len()
    }

    fn saves(&self) -> impl Iterator<Item = (u32, Range<usize>)> {
        let (saves, settled) =
            (self.step.saves[self.recurrence.saves.clone()].iter(), self.recurrence.settled);
        saves.map(move |save| (save.state, save.tokens.start - settled..save.tokens.end - settled))
    }

    unsafe fn read(&self, start: usize, to: &mut [f32]) {
        assert!(start + to.len() <= self.layout.head());
        // SAFETY: the floats are within the part, and the caller guarantees that nothing writes to
        // it.
        unsafe {
            (self.state)(self.recurrence.state)
                .add(start)
                .copy_to_nonoverlapping(to.as_mut_ptr(), to.len())
        }
    }

    unsafe fn write(&self, state: u32, start: usize, from: &[f32]) {
        assert!(start + from.len() <= self.layout.head());
        // SAFETY: the floats are within the part, and the caller has exclusive access to it.
        unsafe {
            (self.state)(state).add(start).copy_from_nonoverlapping(from.as_ptr(), from.len())
        }
    }

    /// Writes the journals, and computes each token's convolution, normalisation, strength and
    /// decay.
    unsafe fn prepare(&self, input: &Buffer, scratch: &mut Scratch) {
        let (layout, spec, weights) = (&self.layout, &self.layout.spec, self.layer.weights);
        let (row, convolved, earlier) = (layout.row(), layout.convolved(), spec.taps - 1);
        let heads = || (0..spec.group_size()).map(|member| spec.value_head(self.key_head, member));
        let inputs = scratch.inputs.at_least((earlier + self.tokens()) * row);
        let (kept, new) = inputs.split_at_mut((earlier + self.replayed()) * row);
        match self.segment.position {
            0 => kept.fill(0.0),
            // SAFETY: the caller upholds this function's safety requirements.
            _ => unsafe { self.read(layout.matrices(), kept) },
        }
        for (index, own) in self.segment.rows.clone().zip(new.chunks_mut(row)) {
            let all = &input.row(index)[spec.value_width()..];
            layout.gather(self.key_head, all, own);
            for (head, pair) in heads().zip(own[convolved..].as_chunks_mut().0) {
                *pair = [head, spec.value_heads + head].map(|at| all[spec.convolved_width() + at]);
            }
        }
        for (state, tokens) in self.saves() {
            // SAFETY: as above.
            unsafe {
                self.write(
                    state,
                    layout.matrices(),
                    &inputs[tokens.start * row..(earlier + tokens.end) * row],
                )
            };
        }

        let taps = scratch.taps.at_least(spec.taps * convolved);
        for (all, own) in
            weights.convolution.chunks(spec.convolved_width()).zip(taps.chunks_mut(convolved))
        {
            layout.gather(self.key_head, all, own);
        }
        for (token, own) in scratch.rows.at_least(self.tokens() * row).chunks_mut(row).enumerate() {
            let (own, factors) = own.split_at_mut(convolved);
            self.isa.convolve(taps, &inputs[token * row..], row, own);
            self.isa.set_length(&mut own[..spec.key_size], (spec.key_size as f32).sqrt().recip());
            self.isa.set_length(&mut own[spec.key_size..2 * spec.key_size], 1.0);
            let given = inputs[(earlier + token) * row + convolved..].as_chunks().0;
            for ((head, &[strength, step]), pair) in
                heads().zip(given).zip(factors.as_chunks_mut().0)
            {
                let step = step + weights.step_biases[head];
                let softplus = step.max(0.0) + self.isa.exp(-step.abs()).ln_1p();
                *pair = [
                    1.0 / (1.0 + self.isa.exp((-strength).min(80.0))),
                    self.isa.exp(weights.rates[head] * softplus),
                ];
            }
        }
    }

    /// Runs the recurrence, and overwrites each token's values with its outputs.
    unsafe fn advance(&self, scratch: &mut Scratch) {
        let (layout, key_size) = (&self.layout, self.layout.spec.key_size);
        let rows = scratch.rows.at_least(self.tokens() * layout.row());
        let panel = scratch.panel.at_least(key_size * layout.panel_width);
        for column in (0..layout.matrices() / key_size).step_by(layout.panel_width) {
            match self.recurrence.settled {
                0 => panel.fill(0.0),
                // SAFETY: the caller upholds this function's safety requirements.
                _ => unsafe { self.read(column * key_size, panel) },
            }
            let places = RowPlaces {
                stride: layout.row(),
                key_size,
                values: layout.values(0) + column,
                factors: layout.convolved() + 2 * (column / layout.padded_values()),
            };
            let mut settled = 0;
            for (state, tokens) in self.saves() {
                self.isa.recur(
                    places,
                    &mut rows[settled * places.stride..tokens.start * places.stride],
                    panel,
                );
                // SAFETY: as above.
                unsafe { self.write(state, column * key_size, panel) };
                settled = tokens.start;
            }
            self.isa.recur(places, &mut rows[settled * places.stride..], panel);
        }
    }

    unsafe fn finish(
        &self,
        input: &Buffer,
        scratch: &mut Scratch,
        out: &Shared<f32>,
        out_stride: usize,
    ) {
        let (layout, spec) = (&self.layout, &self.layout.spec);
        let rows = scratch.rows.at_least(self.tokens() * layout.row()).chunks_mut(layout.row());
        for (index, own) in self.segment.rows.clone().zip(rows.skip(self.replayed())) {
            for member in 0..spec.group_size() {
                let start = spec.value_head(self.key_head, member) * spec.value_size;
                let values = &mut own[layout.values(member)..][..spec.value_size];
                self.isa.normalise(&self.layer.weights.norm, values);
                // SAFETY: these are the outputs of one of this key head's value heads.
                let out = unsafe { out.part(index * out_stride + start, spec.value_size) };
                let gates = &input.row(index)[start..][..spec.value_size];
                out.iter_mut()
                    .zip(values)
                    .zip(gates)
                    .for_each(|((out, value), gate)| *out = *value * gate);
                self.isa.gate(gates, out);
            }
        }
    }
}

/// The offsets in a token's row of one panel's values, and of its strength and decay.
#[derive(Clone, Copy)]
pub struct RowPlaces {
    stride: usize,
    key_size: usize,
    values: usize,
    factors: usize,
}

/// Applies each token in `rows` to a panel. A single pass updates the panel, computes the token's
/// output, and computes the product with the next token's key.
///
/// # Safety
///
/// `S` must be supported.
#[inline(always)]
pub unsafe fn recur<S: Simd>(places: RowPlaces, rows: &mut [f32], panel: &mut [f32]) {
    let RowPlaces { stride, key_size, values, factors } = places;
    let (count, width) = (rows.len() / stride, 2 * S::LANES);
    assert!(
        panel.len() == key_size * width
            && (values + width).max(factors + 2).max(2 * key_size) <= stride
    );
    if count == 0 {
        return;
    }
    let (rows, panel) = (rows.as_mut_ptr(), panel.as_mut_ptr());
    // SAFETY: `S` is supported, and every offset was just checked to lie within its row or the
    // panel.
    unsafe {
        let (zeros, mut recalled) = ([S::splat(0); 2], [S::splat(0); 2]);
        for k in 0..key_size {
            let key = S::splat(rows.add(key_size + k).read().to_bits());
            for (half, sum) in recalled.iter_mut().enumerate() {
                *sum =
                    S::mul_add(S::load(panel.add(k * width + half * S::LANES).cast()), key, *sum);
            }
        }
        for token in 0..count {
            let (row, next) =
                (rows.add(token * stride), rows.add((token + 1).min(count - 1) * stride));
            let [strength, decay] = row.add(factors).cast::<[f32; 2]>().read();
            let mut deltas = zeros;
            for half in 0..2 {
                let value = S::load(row.add(values + half * S::LANES).cast());
                let lacking = S::mul_add(S::splat((-decay).to_bits()), recalled[half], value);
                deltas[half] = S::mul(lacking, S::splat(strength.to_bits()));
            }
            let (decay, mut outputs) = (S::splat(decay.to_bits()), zeros);
            recalled = zeros;
            for k in 0..key_size {
                let query = S::splat(row.add(k).read().to_bits());
                let key = S::splat(row.add(key_size + k).read().to_bits());
                let next_key = S::splat(next.add(key_size + k).read().to_bits());
                for half in 0..2 {
                    let at = panel.add(k * width + half * S::LANES);
                    let weight = S::mul_add(key, deltas[half], S::mul(decay, S::load(at.cast())));
                    S::store(at, weight);
                    outputs[half] = S::mul_add(weight, query, outputs[half]);
                    recalled[half] = S::mul_add(weight, next_key, recalled[half]);
                }
            }
            S::store(row.add(values), outputs[0]);
            S::store(row.add(values + S::LANES), outputs[1]);
        }
    }
}
