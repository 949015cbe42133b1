//! The forward pass, for every model and every device.

use std::ops::Range;

use anyhow::Result;
use wingbeat_model::{Attention, Converted, Linear, Mixer, Model, Projection, RoutedExperts, Spec};

use super::operations::{
    Device, Experts, Gate, Input, LayerAttention, LayerRecurrence, Output, Precision,
};
use super::part::Part;
use crate::{ActivationRounding, Capacity, Outcome, Runner, Step};

pub struct Decoder<D: Device> {
    weights: Part<D>,
    buffers: Buffers<D>,
    device: D,
}

struct Buffers<D: Device> {
    hidden: D::Buffer,
    qkv: D::Buffer,
    attended: D::Buffer,
    /// The MLP's intermediate activations.
    inner: D::Buffer,
    /// In latent attention, the queries before their last projection, and later the values. In a
    /// recurrent layer, the recurrence's input.
    heads: D::Buffer,
    gates: D::Buffer,
    /// The MLP's intermediate width, in the layers whose shared expert has a gate.
    gated_inner: usize,
    scores: D::Buffer,
    sampled: D::Buffer,
    logits: D::Buffer,
}

impl<D: Device> Decoder<D> {
    pub fn load(model: &Model, device: D) -> Result<Self> {
        Self::load_layers(model, 0..model.layers.len(), device)
    }

    /// Loads a range of layers as one pipeline stage. A step reads its input from [`Self::hidden`]
    /// unless these are the model's first layers, and leaves its output there unless they are the
    /// last. The device numbers the stage's layers from zero.
    pub fn load_layers(model: &Model, layers: Range<usize>, mut device: D) -> Result<Self> {
        let weights = Part::convert(model, layers, &mut device)?;
        let buffers = Buffers::new(model, &mut device)?;
        Ok(Self { weights, buffers, device })
    }

    /// The residual stream.
    pub fn hidden(&self) -> &D::Buffer {
        &self.buffers.hidden
    }

    pub fn device(&mut self) -> &mut D {
        &mut self.device
    }
}

impl<D: Device> Runner for Decoder<D> {
    fn describe(&self) -> String {
        self.device.describe()
    }

    fn capacity(&self) -> Capacity {
        self.device.capacity()
    }

    fn activation_rounding(&self) -> ActivationRounding {
        self.device.activation_rounding()
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        let Self { weights, buffers, device } = self;
        let forward = |device: &mut D| {
            if let Some(tokens) = &weights.embedding {
                device.embed(step, tokens, weights.positions.as_ref(), &mut buffers.hidden);
            }
            for (index, layer) in weights.layers.iter().enumerate() {
                let is_last = weights.final_norm.is_some() && index + 1 == weights.layers.len();
                buffers.mix(device, step, &weights.spec, (index, is_last), layer);
                let Buffers { hidden, attended, heads, .. } = buffers;
                let rows = match is_last {
                    true => device.keep_sampled_rows(step, [hidden, attended, heads]),
                    false => step.rows(),
                };
                if rows > 0 {
                    buffers.update_hidden(device, rows, &weights.spec, layer);
                }
            }
            buffers.sample(device, step, weights);
        };
        // SAFETY: `load_layers` had the device create these weights and buffers, with the model's
        // sizes and the device's row limits, and they are never replaced.
        unsafe { device.run(step, forward) }
    }

    fn collect(&mut self, outcome: &mut Outcome) -> Result<()> {
        self.device.collect(outcome)
    }

    fn release_cache(&mut self) -> Result<()> {
        self.device.release_cache()
    }
}

impl<D: Device> Buffers<D> {
    fn new(model: &Model, device: &mut D) -> Result<Self> {
        let width = |linear: &Linear| linear.outputs() * linear.blocks.len();
        let spec = &model.spec;
        let (mut inner, mut scores, mut gates, mut gated_inner) = (1, 1, 1, 0);
        let mut heads = spec.delta_net.map_or(1, |delta_net| delta_net.input_width());
        let attended =
            spec.attention.output_width().max(spec.delta_net.map_or(0, |it| it.value_width()));
        for layer in &model.layers {
            let (attention, feed_forward) = (layer.attention(), &layer.feed_forward);
            gates = gates.max(attention.and_then(|it| it.gate.as_ref()).map_or(0, width));
            if let (Some(mlp), Some(_)) = (&feed_forward.dense, &feed_forward.dense_gate) {
                gated_inner = gated_inner.max(width(&mlp.up));
            }
            if let Some(Projection::Latent { query_compression, query, latent_to_value, .. }) =
                attention.map(|attention| &attention.projection)
            {
                inner = inner
                    .max(query_compression.as_ref().map_or(0, |(compress, _)| width(compress)));
                heads = heads.max(width(query)).max(width(latent_to_value));
            }
            inner = inner.max(layer.feed_forward.dense.as_ref().map_or(0, |mlp| width(&mlp.up)));
            scores =
                scores.max(layer.feed_forward.routed.as_ref().map_or(0, |moe| width(&moe.router)));
        }
        let (rows, sample_rows) = device.row_limits();
        Ok(Self {
            hidden: device.buffer(rows, spec.hidden_size, Precision::Full)?,
            qkv: device.buffer(rows, spec.attention.input_width(), Precision::Working)?,
            attended: device.buffer(rows, attended, Precision::Working)?,
            inner: device.buffer(rows, inner, Precision::Working)?,
            heads: device.buffer(rows, heads, Precision::Working)?,
            gates: device.buffer(rows, gates, Precision::Working)?,
            gated_inner,
            scores: device.buffer(rows, scores, Precision::Full)?,
            sampled: device.buffer(sample_rows, spec.hidden_size, Precision::Full)?,
            logits: device.buffer(sample_rows, spec.vocab_size, Precision::Full)?,
        })
    }

    /// The rest of a layer after attention or the recurrence: the output projection and the MLP.
    fn update_hidden(&mut self, device: &mut D, rows: usize, spec: &Spec, layer: &Converted<D>) {
        if spec.parallel_residual {
            self.expand(device, rows, layer);
        }
        if let Some(gate) = layer.attention().and_then(|attention| attention.gate.as_ref()) {
            let input = Input::normed(&self.hidden, &layer.mixer_norm);
            device.linear(rows, input, gate, Output::Store(&mut self.gates, 0));
            let gate = Gate {
                logits: &self.gates,
                width: spec.attention.output_width(),
                is_shared: false,
            };
            device.gate(rows, gate, &mut self.attended);
        }
        let attended = match layer.attention() {
            Some(Attention { projection: Projection::Latent { .. }, .. }) => &self.heads,
            _ => &self.attended,
        };
        device.linear(
            rows,
            Input::plain(attended),
            &layer.mixer_output,
            Output::Add(&mut self.hidden),
        );
        if !spec.parallel_residual {
            self.expand(device, rows, layer);
        }
        if let Some(RoutedExperts { router, routing, experts: weights }) =
            &layer.feed_forward.routed
        {
            let experts = Experts { norm: &layer.feed_forward_norm, router, routing, weights };
            device.mix_experts(rows, experts, &mut self.scores, &mut self.hidden);
        }
        if let Some(mlp) = &layer.feed_forward.dense {
            device.linear(
                rows,
                Input::plain(&self.inner),
                &mlp.down,
                Output::Add(&mut self.hidden),
            );
        }
    }

    fn mix(
        &mut self,
        device: &mut D,
        step: &Step,
        spec: &Spec,
        (index, is_last): (usize, bool),
        layer: &Converted<D>,
    ) {
        let rows = step.rows();
        let input = || Input::normed(&self.hidden, &layer.mixer_norm);
        let weights = match &layer.mixer {
            Mixer::Attention(weights) => weights,
            Mixer::DeltaNet(weights) => {
                for (column, part) in &weights.projections {
                    device.linear(rows, input(), part, Output::Store(&mut self.heads, *column));
                }
                return device.recur(
                    step,
                    LayerRecurrence { index, weights },
                    &self.heads,
                    &mut self.attended,
                );
            }
        };
        let attention = LayerAttention {
            index,
            query_norm: weights.query_norm.as_ref(),
            key_norm: weights.key_norm.as_ref(),
            score_scale: weights.score_scale,
            window: weights.window,
            sinks: weights.sinks.as_ref(),
            is_last,
        };
        match &weights.projection {
            Projection::Fused(qkv) => {
                device.linear(rows, input(), qkv, Output::Store(&mut self.qkv, 0));
                device.attend(step, attention, &mut self.qkv, &mut self.attended);
            }
            Projection::Latent {
                query_compression,
                query,
                query_to_latent,
                key,
                latent_to_value,
            } => {
                let query_input = match query_compression {
                    Some((compress, norm)) => {
                        device.linear(rows, input(), compress, Output::Store(&mut self.inner, 0));
                        Input::normed(&self.inner, norm)
                    }
                    None => input(),
                };
                device.linear(rows, query_input, query, Output::Store(&mut self.heads, 0));
                device.linear(
                    rows,
                    Input::plain(&self.heads),
                    query_to_latent,
                    Output::Store(&mut self.qkv, 0),
                );
                device.linear(
                    rows,
                    input(),
                    key,
                    Output::Store(&mut self.qkv, spec.attention.query_width()),
                );
                device.attend(step, attention, &mut self.qkv, &mut self.attended);
                device.linear(
                    rows,
                    Input::plain(&self.attended),
                    latent_to_value,
                    Output::Store(&mut self.heads, 0),
                );
            }
        }
    }

    /// The first half of the MLP: the up projection and its activation.
    fn expand(&mut self, device: &mut D, rows: usize, layer: &Converted<D>) {
        let input = || Input::normed(&self.hidden, &layer.feed_forward_norm);
        if let Some(mlp) = &layer.feed_forward.dense {
            device.linear(rows, input(), &mlp.up, Output::Store(&mut self.inner, 0));
        }
        // The down projection is linear, so the gate can be applied before it instead of after.
        if let Some(gate) = &layer.feed_forward.dense_gate {
            device.linear(rows, input(), gate, Output::Store(&mut self.gates, 0));
            let gate = Gate { logits: &self.gates, width: self.gated_inner, is_shared: true };
            device.gate(rows, gate, &mut self.inner);
        }
    }

    /// Computes logits and samples a few rows at a time, so that scoring a long prompt needs no
    /// more memory than decoding.
    fn sample(&mut self, device: &mut D, step: &Step, weights: &Part<D>) {
        let head = weights.head.as_ref().or(weights.embedding.as_ref());
        let Some((norm, head)) = weights.final_norm.as_ref().zip(head) else { return };
        let (_, at_once) = device.row_limits();
        for start in (0..step.samples.len()).step_by(at_once) {
            let samples = start..step.samples.len().min(start + at_once);
            device.gather(step, samples.clone(), &self.hidden, &mut self.sampled);
            let input = Input::normed(&self.sampled, norm);
            device.linear(samples.len(), input, head, Output::Store(&mut self.logits, 0));
            device.sample(step, samples, &mut self.logits);
        }
    }
}
