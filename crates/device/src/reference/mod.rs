//! The reference device that the fast devices are checked against. Every operation is a simple loop
//! with `f64` sums.

mod delta_net;
mod rounding;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use anyhow::{Context, Result};
use wingbeat_model::{
    Activation, AttentionSpec, Convert, Linear, Model, Norm, NormKind, Routing, Spec,
};

use self::rounding::Rounding;
use crate::forward::decoder::Decoder;
use crate::forward::operations::{
    Device, Experts, Gate, Input, LayerAttention, LayerRecurrence, Output, Precision,
};
use crate::forward::routing::Router;
use crate::resources::pools::LayerSlots;
use crate::step::sampling;
use crate::{ActivationRounding, Capacity, NO_ROUNDING, Outcome, Pool, Runner, Step};

pub fn open(model: &Model, capacity: Capacity) -> Result<Box<dyn Runner>> {
    open_rounding(model, capacity, NO_ROUNDING)
}

pub fn open_rounding(
    model: &Model,
    capacity: Capacity,
    rounding: ActivationRounding,
) -> Result<Box<dyn Runner>> {
    let device = Reference {
        rounding,
        spec: model.spec.clone(),
        layers: model.layers.len(),
        layer_slots: LayerSlots::new(&model.layers, capacity.windows.is_some()),
        states: HashMap::new(),
        capacity,
        cache: HashMap::new(),
        last_picks: Vec::new(),
        outcomes: VecDeque::new(),
    };
    Ok(Box::new(Decoder::load(model, device)?))
}

struct Reference {
    rounding: ActivationRounding,
    spec: Spec,
    layers: usize,
    layer_slots: LayerSlots,
    /// The recurrent states, by layer and slot.
    states: HashMap<(usize, u32), delta_net::State>,
    capacity: Capacity,
    /// A row's keys and values by layer, page and slot. Reading a slot never written panics.
    cache: HashMap<(usize, u32, usize), Vec<f32>>,
    last_picks: Vec<u32>,
    outcomes: VecDeque<Outcome>,
}

struct Matrix {
    shape: Linear,
    blocks: Vec<Vec<f32>>,
    rounding: Option<Rounding>,
}

impl Convert for Reference {
    type Linear = Matrix;
    type Norm = Norm;
    type Routing = Routing;
    type Vector = Vec<f32>;

    fn convert_linear(&mut self, linear: &Linear) -> Result<Matrix> {
        let blocks = linear.blocks.iter().map(|block| block.to_vec()).collect::<Result<_>>()?;
        let rounding = linear.coded().and_then(|coded| {
            let highest = (self.rounding)(coded.coding.levels)?;
            Some(Rounding::new(linear, coded, highest))
        });
        Ok(Matrix { shape: linear.clone(), blocks, rounding: rounding.transpose()? })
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

impl Device for Reference {
    type Buffer = Vec<Vec<f32>>;

    fn describe(&self) -> String {
        "the plain reference".into()
    }

    fn row_limits(&self) -> (usize, usize) {
        (self.capacity.max_rows, self.capacity.max_rows)
    }

    fn buffer(&mut self, rows: usize, width: usize, _: Precision) -> Result<Self::Buffer> {
        Ok(vec![vec![0.0; width]; rows])
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    unsafe fn run(&mut self, step: &Step, forward: impl FnOnce(&mut Self)) -> Result<()> {
        let layers = (0..self.layers).map(|layer| (layer, self.layer_slots.of(layer).0));
        for (layer, pool) in layers.filter(|(_, pool)| *pool != Pool::States) {
            let copies = step.copies_in(pool).iter();
            for (copy, slot) in
                copies.flat_map(|copy| (0..copy.tokens).map(move |slot| (copy, slot)))
            {
                let entry = self.cache[&(layer, copy.from, slot)].clone();
                self.cache.insert((layer, copy.to, slot), entry);
            }
        }
        self.outcomes.push_back(Outcome::default());
        forward(self);
        self.last_picks = self.outcome().picks.iter().map(|pick| pick.token.unwrap_or(0)).collect();
        Ok(())
    }

    fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        *outcome = self.outcomes.pop_front().context("no step was launched")?;
        Ok(())
    }

    fn embed(
        &mut self,
        step: &Step,
        tokens: &Matrix,
        positions: Option<&Matrix>,
        out: &mut Self::Buffer,
    ) {
        for ((&token, (_, position)), out) in step.tokens.iter().zip(step.placed_rows()).zip(out) {
            let id = token.id(&self.last_picks);
            out.fill(0.0);
            add(out, tokens.row(0, id as usize), self.spec.embedding_scale);
            if let Some(positions) = positions {
                add(out, positions.row(0, position), 1.0);
            }
        }
    }

    fn linear(&mut self, rows: usize, input: Input<Self>, weights: &Matrix, mut out: Output<Self>) {
        for row in 0..rows {
            let x = normed(&input.buffer[row], input.norm);
            let runs = x.chunks(weights.shape.inputs()).take(weights.blocks.len());
            let y: Vec<f32> =
                runs.enumerate().flat_map(|(block, x)| weights.apply(block, x)).collect();
            match &mut out {
                Output::Store(buffer, column) => {
                    buffer[row][*column..][..y.len()].copy_from_slice(&y)
                }
                Output::Add(buffer) => add(&mut buffer[row], &y, 1.0),
            }
        }
    }

    fn attend(
        &mut self,
        step: &Step,
        layer: LayerAttention<Self>,
        qkv: &mut Self::Buffer,
        out: &mut Self::Buffer,
    ) {
        let (spec, (pool, _)) = (self.spec.attention.clone(), self.layer_slots.of(layer.index));
        let page_tokens = self.capacity.page_tokens;
        let slot = |pages: &[u32], position: usize| {
            (layer.index, pages[position / page_tokens], position % page_tokens)
        };
        for ((segment, position), row) in step.placed_rows().zip(qkv.iter_mut()) {
            let heads = row.chunks_mut(spec.key_size).take(spec.heads + spec.kv_heads);
            for (index, head) in heads.enumerate() {
                let norm = if index < spec.heads { layer.query_norm } else { layer.key_norm };
                head.copy_from_slice(&normed(head, norm));
                rotate(&spec, layer.window, position, head);
            }
            self.cache.insert(
                slot(step.pages(pool, segment), position),
                row[spec.query_width()..].to_vec(),
            );
        }
        for (((segment, position), row), out) in step.placed_rows().zip(qkv.iter()).zip(out) {
            let first = layer.window.map_or(0, |window| (position + 1).saturating_sub(window));
            let seen: Vec<&[f32]> = (first..=position)
                .map(|at| &self.cache[&slot(step.pages(pool, segment), at)][..])
                .collect();
            for (head, out) in out.chunks_mut(spec.value_size).take(spec.heads).enumerate() {
                let query = &row[head * spec.key_size..][..spec.key_size];
                let scale = layer.score_scale * spec.query_scale(position);
                let sink = layer.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks[head].into());
                attend_head(&spec, head / spec.group_size(), query, scale, sink, &seen, out);
            }
        }
    }

    fn recur(
        &mut self,
        step: &Step,
        layer: LayerRecurrence<Self>,
        input: &Self::Buffer,
        out: &mut Self::Buffer,
    ) {
        let spec = self.spec.delta_net.expect("the model has such layers");
        for (segment, recurrence) in step.segments.iter().zip(&step.recurrences) {
            let mut run = match segment.position {
                0 => delta_net::State::new(&spec),
                _ => self.states[&(layer.index, recurrence.state)].clone(),
            };
            run.go_back_to(recurrence.settled..segment.position);
            run.inputs.extend_from_slice(&input[segment.rows.clone()]);
            for settled in recurrence.settled..=run.inputs.len() {
                let saves = step.saves[recurrence.saves.clone()].iter();
                for save in saves.filter(|save| save.tokens.start == settled) {
                    let mut saved = run.clone();
                    saved.go_back_to(save.tokens.clone());
                    self.states.insert((layer.index, save.state), saved);
                }
                let output = run.settle_next(&spec, layer.weights);
                if let Some((output, row)) = output.zip(settled.checked_sub(segment.position)) {
                    out[segment.rows.start + row][..output.len()].copy_from_slice(&output);
                }
            }
        }
    }

    fn gate(&mut self, rows: usize, gate: Gate<Self>, values: &mut Self::Buffer) {
        for (logits, values) in gate.logits.iter().zip(values).take(rows) {
            for (i, value) in values[..gate.width].iter_mut().enumerate() {
                *value *= sigmoid(logits[if gate.is_shared { 0 } else { i }].into()) as f32;
            }
        }
    }

    fn mix_experts(
        &mut self,
        rows: usize,
        experts: Experts<Self>,
        scores: &mut Self::Buffer,
        hidden: &mut Self::Buffer,
    ) {
        self.linear(
            rows,
            Input::normed(hidden, experts.norm),
            experts.router,
            Output::Store(scores, 0),
        );
        for (hidden, scores) in hidden.iter_mut().zip(scores).take(rows) {
            let x = normed(hidden, Some(experts.norm));
            for &(expert, weight) in Router::default().route(experts.routing, scores) {
                let inner = experts.weights.up.apply(expert, &x);
                add(hidden, &experts.weights.down.apply(expert, &inner), weight);
            }
        }
    }

    fn gather(
        &mut self,
        step: &Step,
        samples: Range<usize>,
        from: &Self::Buffer,
        out: &mut Self::Buffer,
    ) {
        for (sample, out) in step.samples[samples].iter().zip(out) {
            out.copy_from_slice(&from[sample.row]);
        }
    }

    fn sample(&mut self, step: &Step, samples: Range<usize>, logits: &mut Self::Buffer) {
        for (sample, logits) in step.samples[samples].iter().zip(logits) {
            let input = step.tokens[sample.row].id(&self.last_picks);
            sampling::sample(step, sample, input, logits, f32::exp, self.outcome());
        }
    }
}

impl Reference {
    fn outcome(&mut self) -> &mut Outcome {
        self.outcomes.back_mut().expect("a step is running")
    }
}

impl Matrix {
    fn row(&self, block: usize, row: usize) -> &[f32] {
        &self.blocks[block][row * self.shape.inputs()..][..self.shape.inputs()]
    }

    fn apply(&self, block: usize, x: &[f32]) -> Vec<f32> {
        let shape = &self.shape;
        let x = &x[..shape.inputs()];
        let (weights, x) = match &self.rounding {
            Some(rounding) => (rounding.weights(block), rounding.inputs(x)),
            None => (&self.blocks[block][..], x.to_vec()),
        };
        let affine = |row: usize| {
            let bias = shape.bias.as_ref().map(|bias| bias[block * shape.blocks[0].rows + row]);
            dot(&weights[row * x.len()..], &x) + bias.map_or(0.0, f64::from)
        };
        let limit = f64::from(Activation::LIMIT);
        let up = |row| match shape.activation {
            Some(Activation::ClampedSwiglu) => affine(row).clamp(-limit, limit) + 1.0,
            _ => affine(row),
        };
        let output = |row| {
            let y = shape
                .activation
                .map_or(affine(row), |activation| activate(activation, affine(row)));
            if shape.gated { y * up(row + shape.outputs()) } else { y }
        };
        (0..shape.outputs()).map(|row| output(row) as f32).collect()
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn add(sum: &mut [f32], values: &[f32], weight: f32) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn activate(activation: Activation, x: f64) -> f64 {
    unsafe extern "C" {
        safe fn erf(x: f64) -> f64;
    }
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::ClampedSwiglu => {
            let x = x.min(Activation::LIMIT.into());
            x * sigmoid(f64::from(Activation::SLOPE) * x)
        }
        Activation::Gelu => 0.5 * x * (1.0 + erf(x / std::f64::consts::SQRT_2)),
        Activation::GeluTanh => {
            0.5 * x
                * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
    }
}

fn normed(row: &[f32], norm: Option<&Norm>) -> Vec<f32> {
    let mut row = row.to_vec();
    let Some(norm) = norm else { return row };
    let x: Vec<f64> = row[..norm.weight.len()].iter().map(|&x| f64::from(x)).collect();
    let mean = match norm.kind {
        NormKind::Rms => 0.0,
        NormKind::Layer => x.iter().sum::<f64>() / x.len() as f64,
    };
    let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64;
    let deviation = (variance + f64::from(norm.epsilon)).sqrt();
    for (i, x) in x.iter().enumerate() {
        row[i] = ((x - mean) / deviation) as f32 * norm.weight[i]
            + norm.bias.as_ref().map_or(0.0, |bias| bias[i]);
    }
    row
}

fn rotate(spec: &AttentionSpec, window: Option<usize>, position: usize, head: &mut [f32]) {
    let Some(rope) = spec.rope_of(window) else { return };
    for pair in 0..rope.frequencies.len() {
        let (cos, sin) = rope.cos_sin(position, pair);
        let (a, b) = rope.dimensions(pair);
        (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
    }
}

fn attend_head(
    spec: &AttentionSpec,
    kv_head: usize,
    query: &[f32],
    scale: f32,
    sink: f64,
    seen: &[&[f32]],
    out: &mut [f32],
) {
    let key = kv_head * spec.key_size;
    let value =
        if spec.values_in_keys { key } else { spec.key_width() + kv_head * spec.value_size };
    let scores: Vec<f64> =
        seen.iter().map(|entry| dot(query, &entry[key..]) * f64::from(scale)).collect();
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| (score - max).exp()).collect();
    let total = weights.iter().sum::<f64>() + (sink - max).exp();
    for (i, out) in out.iter_mut().enumerate() {
        let sum: f64 = weights
            .iter()
            .zip(seen)
            .map(|(weight, entry)| weight * f64::from(entry[value + i]))
            .sum();
        *out = (sum / total) as f32;
    }
}
