//! One layer's weights. The type parameters `L`, `N`, `R` and `V` are its linear layers, norms,
//! expert routings and vectors, either as the checkpoint describes them or as a device holds them.

use anyhow::Result;

use crate::{Convert, Linear, Norm, Role, Routing};

#[derive(Clone)]
pub struct Layer<L = Linear, N = Norm, R = Routing, V = Vec<f32>> {
    pub mixer_norm: N,
    pub mixer: Mixer<L, N, V>,
    pub mixer_output: L,
    pub feed_forward_norm: N,
    pub feed_forward: FeedForward<L, R>,
}

/// The part of a layer that mixes information across positions: attention or a recurrence.
#[derive(Clone)]
pub enum Mixer<L = Linear, N = Norm, V = Vec<f32>> {
    Attention(Attention<L, N, V>),
    DeltaNet(DeltaNet<L, N, V>),
}

#[derive(Clone)]
pub struct Attention<L = Linear, N = Norm, V = Vec<f32>> {
    pub projection: Projection<L, N>,
    /// Applied to the start of each query head, before the rotary embedding.
    pub query_norm: Option<N>,
    /// Like `query_norm`, for each key head.
    pub key_norm: Option<N>,
    /// Multiplies each query-key product.
    pub score_scale: f32,
    /// The sliding window: a row attends to this many positions, including its own. `None` means
    /// all.
    pub window: Option<usize>,
    /// Attention sinks: each head's score for an extra position whose value is zero.
    pub sinks: Option<V>,
    /// An output gate: attention's output is multiplied elementwise by the sigmoid of this layer's
    /// output.
    pub gate: Option<L>,
}

/// How the normed input becomes attention's `[queries | keys | values]`.
#[derive(Clone)]
pub enum Projection<L = Linear, N = Norm> {
    Fused(L),
    /// Multi-head latent attention (MLA). It runs directly on the compressed keys, so only those
    /// are cached.
    Latent {
        query_compression: Option<(L, N)>,
        query: L,
        /// One block per head, which maps the head's query into the space of the compressed keys.
        query_to_latent: L,
        key: L,
        /// One block per head, which maps the head's output back from that space.
        latent_to_value: L,
    },
}

/// [`crate::DeltaNetSpec`] says how these are used.
#[derive(Clone)]
pub struct DeltaNet<L = Linear, N = Norm, V = Vec<f32>> {
    /// The input projections, each with the first column that it writes. There is more than one if
    /// their quantisation types differ.
    pub projections: Vec<(usize, L)>,
    /// The short convolution's weights: for each tap, oldest first, one for each convolved column.
    /// SiLU is applied afterwards.
    pub convolution: V,
    /// `rates` and `step_biases` have one number for each value head. No rate is above zero.
    pub rates: V,
    pub step_biases: V,
    pub norm: N,
}

#[derive(Clone)]
pub struct FeedForward<L = Linear, R = Routing> {
    /// The layer's MLP, or its shared experts.
    pub dense: Option<Mlp<L>>,
    /// A gate with one output, whose sigmoid multiplies the output of `dense`.
    pub dense_gate: Option<L>,
    pub routed: Option<RoutedExperts<L, R>>,
}

/// The routed part of a mixture-of-experts (MoE) layer.
#[derive(Clone)]
pub struct RoutedExperts<L = Linear, R = Routing> {
    /// Gives each row a score for each expert.
    pub router: L,
    pub routing: R,
    /// Each expert is one block of these matrices.
    pub experts: Mlp<L>,
}

#[derive(Clone)]
pub struct Mlp<L = Linear> {
    pub up: L,
    pub down: L,
}

/// A layer whose weights have been converted by `C`.
pub type Converted<C> = Layer<
    <C as Convert>::Linear,
    <C as Convert>::Norm,
    <C as Convert>::Routing,
    <C as Convert>::Vector,
>;

/// Lists a layer's matrices with their roles. It is a macro so that it works on shared and mutable
/// borrows.
macro_rules! matrices {
    ($layer:expr) => {{
        let Layer {
            mixer,
            mixer_output,
            feed_forward: FeedForward { dense, dense_gate, routed },
            ..
        } = $layer;
        let projections: Vec<_> = match mixer {
            Mixer::DeltaNet(DeltaNet { projections, .. }) => {
                projections.into_iter().map(|(_, part)| part).collect()
            }
            Mixer::Attention(Attention { projection: Projection::Fused(qkv), gate, .. }) => {
                [qkv].into_iter().chain(gate).collect()
            }
            Mixer::Attention(Attention {
                projection:
                    Projection::Latent {
                        query_compression,
                        query,
                        query_to_latent,
                        key,
                        latent_to_value,
                    },
                gate,
                ..
            }) => {
                let compress = query_compression.into_iter().map(|(compress, _)| compress);
                compress.chain([query, query_to_latent, key, latent_to_value]).chain(gate).collect()
            }
        };
        let dense =
            dense.into_iter().flat_map(|Mlp { up, down }| [(Role::Up, up), (Role::Down, down)]);
        let routed = routed.into_iter().flat_map(
            |RoutedExperts { router, experts: Mlp { up, down }, .. }| {
                [(Role::Router, router), (Role::Up, up), (Role::Down, down)]
            },
        );
        (projections.into_iter().map(|linear| (Role::Projection, linear)))
            .chain([(Role::AttentionOutput, mixer_output)])
            .chain(dense)
            .chain(dense_gate.into_iter().map(|gate| (Role::Router, gate)))
            .chain(routed)
    }};
}

impl<L, N, R, V> Layer<L, N, R, V> {
    pub fn attention(&self) -> Option<&Attention<L, N, V>> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    pub fn attention_mut(&mut self) -> Option<&mut Attention<L, N, V>> {
        if let Mixer::Attention(attention) = &mut self.mixer { Some(attention) } else { None }
    }
}

impl Layer {
    /// Applies `change` to the layer's attention. A recurrent layer is returned unchanged.
    pub fn with_attention(mut self, change: impl FnOnce(Attention) -> Attention) -> Self {
        if let Some(attention) = self.attention_mut() {
            *attention = change(attention.clone());
        }
        self
    }

    pub fn with_window(self, window: Option<usize>) -> Self {
        self.with_attention(|attention| Attention { window, ..attention })
    }

    pub fn linears(&self) -> Vec<&Linear> {
        matrices!(self).map(|(_, linear)| linear).collect()
    }

    pub(crate) fn visit_linears(&mut self, visit: &mut impl FnMut(Role, &mut Linear)) {
        matrices!(self).for_each(|(role, linear)| visit(role, linear));
    }

    pub fn convert<C: Convert>(&self, to: &mut C) -> Result<Converted<C>> {
        let FeedForward { dense, dense_gate, routed } = &self.feed_forward;
        Ok(Layer {
            mixer_norm: to.convert_norm(&self.mixer_norm)?,
            mixer: match &self.mixer {
                Mixer::Attention(attention) => Mixer::Attention(attention.convert(to)?),
                Mixer::DeltaNet(delta_net) => Mixer::DeltaNet(delta_net.convert(to)?),
            },
            mixer_output: to.convert_linear(&self.mixer_output)?,
            feed_forward_norm: to.convert_norm(&self.feed_forward_norm)?,
            feed_forward: FeedForward {
                dense: dense.as_ref().map(|mlp| mlp.convert(to)).transpose()?,
                dense_gate: dense_gate.as_ref().map(|gate| to.convert_router(gate)).transpose()?,
                routed: routed.as_ref().map(|moe| moe.convert(to)).transpose()?,
            },
        })
    }
}

impl Attention {
    pub fn plain(projection: Projection, score_scale: f32) -> Self {
        Self {
            projection,
            query_norm: None,
            key_norm: None,
            score_scale,
            window: None,
            sinks: None,
            gate: None,
        }
    }

    fn convert<C: Convert>(&self, to: &mut C) -> Result<Attention<C::Linear, C::Norm, C::Vector>> {
        Ok(Attention {
            projection: self.projection.convert(to)?,
            query_norm: self.query_norm.as_ref().map(|norm| to.convert_norm(norm)).transpose()?,
            key_norm: self.key_norm.as_ref().map(|norm| to.convert_norm(norm)).transpose()?,
            score_scale: self.score_scale,
            window: self.window,
            sinks: self.sinks.as_ref().map(|sinks| to.convert_vector(sinks)).transpose()?,
            gate: self.gate.as_ref().map(|gate| to.convert_linear(gate)).transpose()?,
        })
    }
}

impl DeltaNet {
    fn convert<C: Convert>(&self, to: &mut C) -> Result<DeltaNet<C::Linear, C::Norm, C::Vector>> {
        let projections =
            self.projections.iter().map(|(column, part)| Ok((*column, to.convert_linear(part)?)));
        Ok(DeltaNet {
            projections: projections.collect::<Result<_>>()?,
            convolution: to.convert_vector(&self.convolution)?,
            rates: to.convert_vector(&self.rates)?,
            step_biases: to.convert_vector(&self.step_biases)?,
            norm: to.convert_norm(&self.norm)?,
        })
    }
}

impl Projection {
    fn convert<C: Convert>(&self, to: &mut C) -> Result<Projection<C::Linear, C::Norm>> {
        Ok(match self {
            Self::Fused(qkv) => Projection::Fused(to.convert_linear(qkv)?),
            Self::Latent { query_compression, query, query_to_latent, key, latent_to_value } => {
                Projection::Latent {
                    query_compression: match query_compression {
                        Some((compress, norm)) => {
                            Some((to.convert_linear(compress)?, to.convert_norm(norm)?))
                        }
                        None => None,
                    },
                    query: to.convert_linear(query)?,
                    query_to_latent: to.convert_linear(query_to_latent)?,
                    key: to.convert_linear(key)?,
                    latent_to_value: to.convert_linear(latent_to_value)?,
                }
            }
        })
    }
}

impl FeedForward {
    pub fn of(dense: Option<Mlp>, routed: Option<RoutedExperts>) -> Self {
        Self { dense, dense_gate: None, routed }
    }
}

impl RoutedExperts {
    fn convert<C: Convert>(&self, to: &mut C) -> Result<RoutedExperts<C::Linear, C::Routing>> {
        Ok(RoutedExperts {
            router: to.convert_router(&self.router)?,
            routing: to.convert_routing(&self.routing)?,
            experts: self.experts.convert(to)?,
        })
    }
}

impl Mlp {
    fn convert<C: Convert>(&self, to: &mut C) -> Result<Mlp<C::Linear>> {
        Ok(Mlp { up: to.convert_linear(&self.up)?, down: to.convert_linear(&self.down)? })
    }
}
