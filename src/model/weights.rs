//! A model's weights by their part in the forward pass. `L`, `N` and `R` are the linear maps,
//! norms and routings: as the checkpoint describes them, or as a device holds them.

use anyhow::Result;

use super::coding::Coding;
use super::{Coded, Routing, Spec, Tensor};

#[derive(Clone)]
pub struct Model<L = Linear, N = Norm, R = Routing> {
    pub spec: Spec,
    /// One row per token.
    pub embedding: L,
    /// One row per position, added to the token's.
    pub positions: Option<L>,
    pub layers: Vec<Layer<L, N, R>>,
    pub final_norm: N,
    /// `None` when the embedding serves as the output layer too.
    pub head: Option<L>,
}

#[derive(Clone)]
pub struct Layer<L = Linear, N = Norm, R = Routing> {
    pub attention_norm: N,
    pub projection: Projection<L, N>,
    /// Applied to the start of each query head, before the rotary embedding.
    pub query_norm: Option<N>,
    /// The same for each key head.
    pub key_norm: Option<N>,
    /// Multiplies each query-key product.
    pub score_scale: f32,
    /// A row sees this many positions, its own included. `None` for all.
    pub window: Option<usize>,
    pub attention_output: L,
    pub feed_forward_norm: N,
    pub feed_forward: FeedForward<L, R>,
}

/// How the normed input becomes attention's `[queries | keys | values]`.
#[derive(Clone)]
pub enum Projection<L = Linear, N = Norm> {
    Fused(L),
    /// Attention runs on the compressed keys themselves, so only those are cached.
    Latent {
        query_compression: Option<(L, N)>,
        query: L,
        /// One block per head: takes its query into the compressed keys' space.
        query_to_latent: L,
        key: L,
        /// One block per head: takes its output back.
        latent_to_value: L,
    },
}

#[derive(Clone)]
pub struct FeedForward<L = Linear, R = Routing> {
    /// The layer's MLP, or its shared experts.
    pub dense: Option<Mlp<L>>,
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

/// `activation(x · blockᵀ + bias)`.
#[derive(Clone)]
pub struct Linear {
    /// Each is `[outputs, inputs]`. Several are heads or experts, of one shape and with no bias.
    pub blocks: Vec<Tensor>,
    /// One for each row of the block.
    pub bias: Option<Vec<f32>>,
    pub activation: Option<Activation>,
    /// A block is gate rows, then as many up rows, and gives `activation(gate) * up`.
    pub gated: bool,
}

impl Linear {
    pub fn plain(weight: Tensor, bias: Option<Vec<f32>>) -> Self {
        Self { bias, ..Self::of_blocks(vec![weight]) }
    }

    pub fn of_blocks(blocks: Vec<Tensor>) -> Self {
        Self { blocks, bias: None, activation: None, gated: false }
    }

    /// `None` unless all its blocks can be read as groups of one kind.
    pub fn coded(&self) -> Option<Coded> {
        Coded::common(&self.blocks)
    }

    pub fn with_blocks(&self, change: impl FnMut(&Tensor) -> Tensor) -> Self {
        Self { blocks: self.blocks.iter().map(change).collect(), ..self.clone() }
    }

    /// Of one block.
    pub fn inputs(&self) -> usize {
        self.blocks[0].columns
    }

    /// Of one block.
    pub fn outputs(&self) -> usize {
        self.blocks[0].rows / if self.gated { 2 } else { 1 }
    }

    pub fn parameters(&self) -> usize {
        self.blocks.iter().map(|block| block.rows * block.columns).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// By the error function.
    Gelu,
    GeluTanh,
}

/// Normalises the first `weight.len()` values of its input.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: Vec<f32>,
    pub bias: Option<Vec<f32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    Layer,
}

/// Turns each of a model's weights into another form.
pub trait Convert {
    type Linear;
    type Norm;
    type Routing;

    fn convert_linear(&mut self, linear: &Linear) -> Result<Self::Linear>;
    fn convert_norm(&mut self, norm: &Norm) -> Result<Self::Norm>;
    fn convert_routing(&mut self, routing: &Routing) -> Result<Self::Routing>;
}

/// What a matrix does in the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Rows are only looked up in it.
    Table,
    /// It gives the logits, and may be the embedding too.
    Head,
    /// It makes attention's queries, keys or values.
    Projection,
    AttentionOutput,
    Router,
    Up,
    Down,
}

impl Model {
    /// Replaces each matrix, in the order of [`Model::linears`].
    pub fn map_linears(&self, mut change: impl FnMut(Role, &Linear) -> Linear) -> Self {
        let mut model = self.clone();
        let mut put = |role, linear: &mut Linear| *linear = change(role, linear);
        put(if self.head.is_some() { Role::Table } else { Role::Head }, &mut model.embedding);
        model.positions.iter_mut().for_each(|table| put(Role::Table, table));
        model.layers.iter_mut().for_each(|layer| layer.visit_linears(&mut put));
        model.head.iter_mut().for_each(|head| put(Role::Head, head));
        model
    }

    pub fn linears(&self) -> Vec<&Linear> {
        let mut all = vec![&self.embedding];
        all.extend(&self.positions);
        all.extend(self.layers.iter().flat_map(Layer::linears));
        all.extend(&self.head);
        all
    }

    /// That of the most quantised weights, unless most weights are floats.
    pub fn usual_coding(&self) -> Option<Coding> {
        let mut shares = Vec::<(Coding, usize)>::new();
        for linear in self.linears() {
            let Some(Coded { coding, .. }) = linear.coded() else { continue };
            match shares.iter_mut().find(|(own, _)| *own == coding) {
                Some((_, share)) => *share += linear.parameters(),
                None => shares.push((coding, linear.parameters())),
            }
        }
        let quantised: usize = shares.iter().map(|(_, share)| share).sum();
        let (usual, _) = shares.into_iter().max_by_key(|&(_, share)| share)?;
        (quantised >= self.parameters() / 2).then_some(usual)
    }

    /// Of the matrices; norms and biases are too small to matter.
    pub fn parameters(&self) -> usize {
        self.linears().into_iter().map(Linear::parameters).sum()
    }

    /// Counts the parameters that each token is multiplied by. That leaves out the tables in which
    /// it is only looked up, and the experts that it does not choose.
    pub fn active_parameters(&self) -> usize {
        let tables = self.positions.iter().chain(self.head.as_ref().map(|_| &self.embedding));
        let routed = self.layers.iter().flat_map(|layer| &layer.feed_forward.routed);
        let idle = routed.map(|RoutedExperts { routing, experts, .. }| {
            let each = (experts.up.parameters() + experts.down.parameters()) / routing.experts;
            each * (routing.experts - routing.chosen)
        });
        self.parameters() - tables.map(Linear::parameters).chain(idle).sum::<usize>()
    }
}

impl Layer {
    pub fn linears(&self) -> Vec<&Linear> {
        let mut all = match &self.projection {
            Projection::Fused(qkv) => vec![qkv],
            Projection::Latent {
                query_compression,
                query,
                query_to_latent,
                key,
                latent_to_value,
            } => {
                let compress = query_compression.iter().map(|(compress, _)| compress);
                compress.chain([query, query_to_latent, key, latent_to_value]).collect()
            }
        };
        all.push(&self.attention_output);
        let FeedForward { dense, routed } = &self.feed_forward;
        all.extend(dense.iter().flat_map(|mlp| [&mlp.up, &mlp.down]));
        all.extend(routed.iter().flat_map(|moe| [&moe.router, &moe.experts.up, &moe.experts.down]));
        all
    }

    fn visit_linears(&mut self, visit: &mut impl FnMut(Role, &mut Linear)) {
        match &mut self.projection {
            Projection::Fused(qkv) => visit(Role::Projection, qkv),
            Projection::Latent {
                query_compression,
                query,
                query_to_latent,
                key,
                latent_to_value,
            } => {
                let compress = query_compression.iter_mut().map(|(compress, _)| compress);
                let all = compress.chain([query, query_to_latent, key, latent_to_value]);
                all.for_each(|linear| visit(Role::Projection, linear));
            }
        }
        visit(Role::AttentionOutput, &mut self.attention_output);
        let FeedForward { dense, routed } = &mut self.feed_forward;
        if let Some(Mlp { up, down }) = dense {
            visit(Role::Up, up);
            visit(Role::Down, down);
        }
        if let Some(RoutedExperts { router, experts, .. }) = routed {
            visit(Role::Router, router);
            visit(Role::Up, &mut experts.up);
            visit(Role::Down, &mut experts.down);
        }
    }

    pub fn convert<C: Convert>(&self, to: &mut C) -> Result<Layer<C::Linear, C::Norm, C::Routing>> {
        let FeedForward { dense, routed } = &self.feed_forward;
        Ok(Layer {
            attention_norm: to.convert_norm(&self.attention_norm)?,
            projection: self.projection.convert(to)?,
            query_norm: self.query_norm.as_ref().map(|norm| to.convert_norm(norm)).transpose()?,
            key_norm: self.key_norm.as_ref().map(|norm| to.convert_norm(norm)).transpose()?,
            score_scale: self.score_scale,
            window: self.window,
            attention_output: to.convert_linear(&self.attention_output)?,
            feed_forward_norm: to.convert_norm(&self.feed_forward_norm)?,
            feed_forward: FeedForward {
                dense: dense.as_ref().map(|mlp| mlp.convert(to)).transpose()?,
                routed: routed.as_ref().map(|moe| moe.convert(to)).transpose()?,
            },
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

impl RoutedExperts {
    fn convert<C: Convert>(&self, to: &mut C) -> Result<RoutedExperts<C::Linear, C::Routing>> {
        Ok(RoutedExperts {
            router: to.convert_linear(&self.router)?,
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
