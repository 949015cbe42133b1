//! Generates models with random weights, for checks and benchmarks.

mod quantised;

pub use quantised::{coded, coded_tensor, codings, shuffled};

use crate::{
    Activation, Attention, AttentionSpec, DeltaNet, DeltaNetSpec, Dtype, FeedForward, Layer,
    Linear, Mixer, Mlp, Model, Norm, NormKind, Pairing, Projection, QueryGrowth, Rope,
    RoutedExperts, Routing, Scoring, Spec, Tensor,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub vocab: usize,
    pub hidden: usize,
    pub inner: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub context: usize,
}

impl Shape {
    /// No size is a multiple of a tile.
    pub const TINY: Self = Self {
        vocab: 211,
        hidden: 70,
        inner: 101,
        layers: 2,
        heads: 6,
        kv_heads: 2,
        head_size: 20,
        context: 2048,
    };

    /// The shape of Qwen2.5-Coder-1.5B.
    pub const QWEN_CODER_SMALL: Self = Self {
        vocab: 151_936,
        hidden: 1536,
        inner: 8960,
        layers: 28,
        heads: 12,
        kv_heads: 2,
        head_size: 128,
        context: 4096,
    };
}

/// Together these styles cover every feature that a [`Model`] can express.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// RMS norms, a gated MLP and tied embeddings.
    Llama,
    /// LayerNorm, biases, a parallel residual, and a partial rotary embedding on adjacent pairs.
    GptJ,
    /// Learned positions, multi-query attention, a sliding window and exact GELU.
    Positions,
    /// Query and key norms, and experts chosen by softmax.
    Experts,
    /// Latent attention, with shared experts beside grouped ones chosen by sigmoid.
    Latent,
    /// Gated DeltaNet in every other layer, gated attention, and a gated MLP.
    Hybrid,
    /// Attention sinks, a window with its own rotary embedding, position-scaled queries, scaled
    /// embeddings, and clamped experts with biases.
    Sinks,
}

impl Style {
    pub const ALL: [Self; 7] = [
        Self::Llama,
        Self::GptJ,
        Self::Positions,
        Self::Experts,
        Self::Latent,
        Self::Hybrid,
        Self::Sinks,
    ];
}

/// Every weight is exact in both 16-bit types, and scaled so that attention is not flat.
pub fn model(style: Style, shape: Shape, seed: u64) -> Model {
    let mut maker = Maker { style, shape, random: fastrand::Rng::with_seed(seed) };
    let attention = maker.attention();
    Model {
        embedding: Linear::plain(maker.tensor(shape.vocab, shape.hidden, 2.0), None),
        positions: (style == Style::Positions)
            .then(|| Linear::plain(maker.tensor(shape.context, shape.hidden, 2.0), None)),
        layers: (0..shape.layers).map(|index| maker.layer(index, &attention)).collect(),
        final_norm: maker.norm(shape.hidden),
        head: (style != Style::Llama).then(|| maker.linear(shape.vocab, shape.hidden)),
        spec: Spec {
            vocab_size: shape.vocab,
            hidden_size: shape.hidden,
            context_length: shape.context,
            attention,
            delta_net: (style == Style::Hybrid).then(|| maker.delta_net_spec()),
            embedding_scale: if style == Style::Sinks { 1.5 } else { 1.0 },
            parallel_residual: style == Style::GptJ,
            stored: Dtype::Bf16,
        },
    }
}

struct Maker {
    style: Style,
    shape: Shape,
    random: fastrand::Rng,
}

impl Maker {
    fn has_biases(&self) -> bool {
        matches!(self.style, Style::GptJ | Style::Positions)
    }

    fn attention(&self) -> AttentionSpec {
        let Shape { heads, kv_heads, head_size, .. } = self.shape;
        let rope = |offset, pairs: usize, pairing| {
            let frequencies =
                (0..pairs).map(|pair| 1e4f32.powf(-(pair as f32) / pairs as f32)).collect();
            Some(Rope { offset, pairing, frequencies, scale: 1.0 })
        };
        let usual = AttentionSpec {
            rope: rope(0, head_size / 2, Pairing::Halves),
            ..AttentionSpec::plain(heads, kv_heads, head_size)
        };
        match self.style {
            Style::Llama | Style::Experts => usual,
            Style::Hybrid => {
                AttentionSpec { rope: rope(0, head_size / 4, Pairing::Halves), ..usual }
            }
            Style::Sinks => AttentionSpec {
                window_rope: usual.rope.clone().map(|rope| Rope {
                    frequencies: rope.frequencies.iter().map(|frequency| frequency / 3.0).collect(),
                    ..rope
                }),
                query_growth: Some(QueryGrowth { rate: 0.1, period: 30 }),
                ..usual
            },
            Style::GptJ => AttentionSpec {
                kv_heads: heads,
                rope: rope(0, head_size / 4, Pairing::Adjacent),
                ..usual
            },
            Style::Positions => AttentionSpec { kv_heads: 1, rope: None, ..usual },
            Style::Latent => AttentionSpec {
                kv_heads: 1,
                key_size: 2 * head_size + head_size / 4 * 2,
                value_size: 2 * head_size,
                values_in_keys: true,
                rope: rope(2 * head_size, head_size / 4, Pairing::Adjacent),
                ..usual
            },
        }
    }

    fn layer(&mut self, index: usize, attention: &AttentionSpec) -> Layer {
        let (Shape { hidden, heads, head_size, .. }, style) = (self.shape, self.style);
        let mixer_norm = self.norm(hidden);
        let (mixer, mixed) = match style {
            Style::Hybrid if index.is_multiple_of(2) => {
                (Mixer::DeltaNet(self.delta_net()), self.delta_net_spec().value_width())
            }
            _ => (Mixer::Attention(self.attention_weights(index, attention)), heads * head_size),
        };
        let only_experts = matches!(style, Style::Experts | Style::Sinks);
        Layer {
            mixer_norm,
            mixer,
            mixer_output: self.linear(hidden, mixed),
            feed_forward_norm: self.norm(hidden),
            feed_forward: FeedForward {
                dense: (!only_experts).then(|| self.mlp(1)),
                dense_gate: (style == Style::Hybrid).then(|| self.linear(1, hidden)),
                routed: (only_experts || style == Style::Latent && index > 0)
                    .then(|| self.experts()),
            },
        }
    }

    fn attention_weights(&mut self, index: usize, attention: &AttentionSpec) -> Attention {
        let (Shape { hidden, heads, head_size, .. }, style) = (self.shape, self.style);
        let head_norms = matches!(style, Style::Experts | Style::Hybrid);
        let slides = matches!(style, Style::Positions | Style::Sinks) && index.is_multiple_of(2);
        Attention {
            projection: match style {
                Style::Latent => self.latent_projection(index, attention),
                _ => Projection::Fused(self.linear(attention.input_width(), hidden)),
            },
            query_norm: head_norms.then(|| self.norm(head_size)),
            key_norm: (head_norms || style == Style::Latent)
                .then(|| self.norm(attention.value_size)),
            score_scale: 2.0 / (attention.key_size as f32).sqrt(),
            window: slides.then_some(75),
            sinks: (style == Style::Sinks)
                .then(|| (0..heads).map(|head| 4.0 - head as f32).collect()),
            gate: (style == Style::Hybrid).then(|| self.linear(attention.output_width(), hidden)),
        }
    }

    fn delta_net_spec(&self) -> DeltaNetSpec {
        let Shape { heads, kv_heads, head_size, .. } = self.shape;
        let size = head_size.min(128);
        DeltaNetSpec {
            key_heads: kv_heads,
            value_heads: heads,
            key_size: size,
            value_size: (size + 2).min(128),
            taps: 4,
            is_tiled: false,
        }
    }

    /// The heads' decay rates range from a memory of a few tokens to hundreds.
    fn delta_net(&mut self) -> DeltaNet {
        let (spec, hidden) = (self.delta_net_spec(), self.shape.hidden);
        let first = spec.value_width() + spec.convolved_width();
        DeltaNet {
            projections: vec![
                (0, self.linear(first, hidden)),
                (first, self.linear(2 * spec.value_heads, hidden)),
            ],
            convolution: self
                .vector(spec.taps * spec.convolved_width(), 0.0)
                .iter()
                .map(|tap| 4.0 * tap)
                .collect(),
            rates: (0..spec.value_heads).map(|head| -0.004 * 4f32.powi(head as i32 % 4)).collect(),
            step_biases: self.vector(spec.value_heads, 0.0),
            norm: self.norm(spec.value_size),
        }
    }

    fn latent_projection(&mut self, index: usize, attention: &AttentionSpec) -> Projection {
        let Shape { hidden, heads, head_size, .. } = self.shape;
        let rank = index.is_multiple_of(2).then_some(hidden / 2);
        Projection::Latent {
            query_compression: rank.map(|rank| (self.linear(rank, hidden), self.norm(rank))),
            query: self.linear(heads * (head_size + 2), rank.unwrap_or(hidden)),
            query_to_latent: self.blocks(heads, attention.key_size, head_size + 2),
            key: self.linear(attention.key_size, hidden),
            latent_to_value: self.blocks(heads, head_size, attention.value_size),
        }
    }

    fn experts(&mut self) -> RoutedExperts {
        let plain = Routing {
            experts: 12,
            chosen: 3,
            scoring: Scoring::Softmax,
            choice_bias: Vec::new(),
            groups: 1,
            groups_kept: 1,
            group_best: 1,
            normalise: true,
            scale: 1.0,
        };
        let routing = match self.style {
            Style::Latent => Routing {
                scoring: Scoring::Sigmoid,
                choice_bias: self.vector(plain.experts, 0.0),
                groups: 3,
                groups_kept: 2,
                group_best: 2,
                scale: 1.5,
                ..plain
            },
            _ => plain,
        };
        let (router, experts) =
            (self.linear(routing.experts, self.shape.hidden), self.mlp(routing.experts));
        RoutedExperts { router, routing, experts }
    }

    fn mlp(&mut self, count: usize) -> Mlp {
        let Shape { hidden, inner, .. } = self.shape;
        let (activation, gated) = match self.style {
            Style::GptJ => (Activation::GeluTanh, false),
            Style::Positions => (Activation::Gelu, false),
            Style::Sinks => (Activation::ClampedSwiglu, true),
            _ => (Activation::Silu, true),
        };
        let mut up = self.blocks(count, if gated { 2 * inner } else { inner }, hidden);
        if self.style == Style::Sinks {
            // Make a few outputs large enough to be clamped.
            up.bias.iter_mut().flatten().step_by(41).for_each(|bias| *bias = 8f32.copysign(*bias));
        }
        Mlp {
            up: Linear { activation: Some(activation), gated, ..up },
            down: self.blocks(count, hidden, inner),
        }
    }

    fn linear(&mut self, outputs: usize, inputs: usize) -> Linear {
        self.blocks(1, outputs, inputs)
    }

    fn blocks(&mut self, count: usize, outputs: usize, inputs: usize) -> Linear {
        Linear {
            blocks: (0..count).map(|_| self.tensor(outputs, inputs, 1.0)).collect(),
            bias: (self.has_biases() || self.style == Style::Sinks)
                .then(|| self.vector(count * outputs, 0.0)),
            activation: None,
            gated: false,
        }
    }

    fn norm(&mut self, size: usize) -> Norm {
        Norm {
            kind: if self.has_biases() { NormKind::Layer } else { NormKind::Rms },
            epsilon: 1e-5,
            weight: self.vector(size, 1.0),
            bias: self.has_biases().then(|| self.vector(size, 0.0)),
        }
    }

    fn vector(&mut self, size: usize, centre: f32) -> Vec<f32> {
        (0..size).map(|_| centre + f32::from(self.random.i8(-32..32)) / 128.0).collect()
    }

    /// Each row's Euclidean norm is about `gain`.
    fn tensor(&mut self, rows: usize, columns: usize, gain: f32) -> Tensor {
        let seed = self.random.u64(..);
        // A random signed byte has a standard deviation of 74. A power-of-two unit keeps the
        // weights exact.
        let unit = (gain / 74.0 / (columns as f32).sqrt()).log2().round().exp2();
        Tensor::new(rows, columns, move |rows, out| {
            for (row, out) in rows.zip(out.chunks_mut(columns)) {
                let mut random = fastrand::Rng::with_seed(seed.wrapping_add(row as u64));
                for out in out.chunks_mut(8) {
                    let bytes = random.u64(..).to_le_bytes();
                    out.iter_mut()
                        .zip(bytes)
                        .for_each(|(out, byte)| *out = f32::from(byte as i8) * unit);
                }
            }
            Ok(())
        })
    }
}
