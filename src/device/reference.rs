//! Every operation as a plain loop with `f64` sums: what the fast devices are checked against.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use anyhow::{Context, Result};

use super::decoder::Decoder;
use super::operations::{Device, Experts, Input, LayerAttention, Output, Precision};
use super::routing::Router;
use super::{Capacity, Outcome, Runner, Step, sampling};
use crate::model::{Activation, AttentionSpec, Convert, Linear, Model, Norm, NormKind, Routing};

pub fn open(model: &Model, capacity: Capacity) -> Result<Box<dyn Runner>> {
    let device = Reference {
        attention: model.spec.attention.clone(),
        layers: model.layers.len(),
        capacity,
        cache: HashMap::new(),
        last_picks: Vec::new(),
        outcomes: VecDeque::new(),
    };
    Ok(Box::new(Decoder::load(model, device)?))
}

struct Reference {
    attention: AttentionSpec,
    layers: usize,
    capacity: Capacity,
    /// A row's keys and values by layer, page and slot. Reading a slot never written panics.
    cache: HashMap<(usize, u32, usize), Vec<f32>>,
    last_picks: Vec<u32>,
    outcomes: VecDeque<Outcome>,
}

struct Matrix {
    shape: Linear,
    blocks: Vec<Vec<f32>>,
}

impl Convert for Reference {
    type Linear = Matrix;
    type Norm = Norm;
    type Routing = Routing;

    fn convert_linear(&mut self, linear: &Linear) -> Result<Matrix> {
        let blocks = linear.blocks.iter().map(|block| block.to_vec()).collect::<Result<_>>()?;
        Ok(Matrix { shape: linear.clone(), blocks })
    }

    fn convert_norm(&mut self, norm: &Norm) -> Result<Norm> {
        Ok(norm.clone())
    }

    fn convert_routing(&mut self, routing: &Routing) -> Result<Routing> {
        Ok(routing.clone())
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
        for copy in &step.copies {
            for (layer, slot) in
                (0..self.layers).flat_map(|layer| (0..copy.tokens).map(move |slot| (layer, slot)))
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
            out.copy_from_slice(tokens.row(0, id as usize));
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
        let spec = self.attention.clone();
        let page_tokens = self.capacity.page_tokens;
        let slot = |pages: &[u32], position: usize| {
            (layer.index, pages[position / page_tokens], position % page_tokens)
        };
        for ((segment, position), row) in step.placed_rows().zip(qkv.iter_mut()) {
            let heads = row.chunks_mut(spec.key_size).take(spec.heads + spec.kv_heads);
            for (index, head) in heads.enumerate() {
                let norm = if index < spec.heads { layer.query_norm } else { layer.key_norm };
                head.copy_from_slice(&normed(head, norm));
                rotate(&spec, position, head);
            }
            self.cache
                .insert(slot(step.pages(segment), position), row[spec.query_width()..].to_vec());
        }
        for (((segment, position), row), out) in step.placed_rows().zip(qkv.iter()).zip(out) {
            let first = layer.window.map_or(0, |window| (position + 1).saturating_sub(window));
            let seen: Vec<&[f32]> = (first..=position)
                .map(|at| &self.cache[&slot(step.pages(segment), at)][..])
                .collect();
            for (head, out) in out.chunks_mut(spec.value_size).enumerate() {
                let query = &row[head * spec.key_size..][..spec.key_size];
                attend_head(&spec, head / spec.group_size(), query, layer.score_scale, &seen, out);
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
        let affine = |row| {
            dot(self.row(block, row), x)
                + shape.bias.as_ref().map_or(0.0, |bias| f64::from(bias[row]))
        };
        let output = |row| {
            let y = shape
                .activation
                .map_or(affine(row), |activation| activate(activation, affine(row)));
            if shape.gated { y * affine(row + shape.outputs()) } else { y }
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

pub(super) fn activate(activation: Activation, x: f64) -> f64 {
    unsafe extern "C" {
        safe fn erf(x: f64) -> f64;
    }
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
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

fn rotate(spec: &AttentionSpec, position: usize, head: &mut [f32]) {
    let Some(rope) = &spec.rope else { return };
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
    let total: f64 = weights.iter().sum();
    for (i, out) in out.iter_mut().enumerate() {
        let sum: f64 = weights
            .iter()
            .zip(seen)
            .map(|(weight, entry)| weight * f64::from(entry[value + i]))
            .sum();
        *out = (sum / total) as f32;
    }
}
