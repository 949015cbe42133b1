//! A model's weights, organised by their role in the forward pass. They stay in the checkpoint's
//! format until a device converts them.

use anyhow::Result;

use crate::tensor::coding::Coding;
use crate::{Coded, Layer, RoutedExperts, Routing, Spec, Tensor};

#[derive(Clone)]
pub struct Model {
    pub spec: Spec,
    /// One row per token.
    pub embedding: Linear,
    /// One row per position, added to the token's.
    pub positions: Option<Linear>,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
    /// `None` when the embedding serves as the output layer too.
    pub head: Option<Linear>,
}

/// `activation(x · blockᵀ + bias)`.
#[derive(Clone)]
pub struct Linear {
    /// Each block is an `[outputs, inputs]` matrix. With several, they have one shape and are heads
    /// or experts.
    pub blocks: Vec<Tensor>,
    /// One for each row of each block.
    pub bias: Option<Vec<f32>>,
    pub activation: Option<Activation>,
    /// If this is set, a block is gate rows followed by as many up rows, and its output is
    /// `activation(gate) * up`.
    pub gated: bool,
}

impl Linear {
    pub fn plain(weight: Tensor, bias: Option<Vec<f32>>) -> Self {
        Self { bias, ..Self::of_blocks(vec![weight]) }
    }

    pub fn of_blocks(blocks: Vec<Tensor>) -> Self {
        Self { blocks, bias: None, activation: None, gated: false }
    }

    /// The quantisation format, or `None` unless one format can hold all the blocks.
    pub fn coded(&self) -> Option<Coded> {
        Coded::common(&self.blocks)
    }

    pub fn with_blocks(&self, change: impl FnMut(&Tensor) -> Tensor) -> Self {
        Self { blocks: self.blocks.iter().map(change).collect(), ..self.clone() }
    }

    /// The number of inputs of one block.
    pub fn inputs(&self) -> usize {
        self.blocks[0].columns
    }

    /// The number of outputs of one block.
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
    /// Exact GELU, using the error function.
    Gelu,
    GeluTanh,
    /// gpt-oss's activation, which is always gated: `g * sigmoid(1.702 g) * (up + 1)`. `g` is the
    /// gate capped at [`Activation::LIMIT`], and `up` is clamped to plus or minus that limit.
    ClampedSwiglu,
}

impl Activation {
    pub const SLOPE: f32 = 1.702;
    pub const LIMIT: f32 = 7.0;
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

/// Converts each kind of weight into another representation, such as a device's.
pub trait Convert {
    type Linear;
    type Norm;
    type Routing;
    type Vector;

    fn convert_linear(&mut self, linear: &Linear) -> Result<Self::Linear>;
    /// Converts an expert router, which a device may keep at a higher precision than other
    /// matrices.
    fn convert_router(&mut self, linear: &Linear) -> Result<Self::Linear> {
        self.convert_linear(linear)
    }
    fn convert_norm(&mut self, norm: &Norm) -> Result<Self::Norm>;
    fn convert_routing(&mut self, routing: &Routing) -> Result<Self::Routing>;
    fn convert_vector(&mut self, values: &[f32]) -> Result<Self::Vector>;
}

/// What a matrix does in the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// An embedding table, which is only used for lookups.
    Table,
    /// The output layer, which may also be the tied embedding.
    Head,
    /// A projection to queries, keys, values or their gates.
    Projection,
    AttentionOutput,
    /// An expert router, or the gate of a shared expert.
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

    /// The quantisation format with the most parameters, or `None` if most parameters are floats.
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

    /// The number of parameters in the matrices. Norms and biases are too small to matter.
    pub fn parameters(&self) -> usize {
        self.linears().into_iter().map(Linear::parameters).sum()
    }

    /// The number of parameters that each token is multiplied by. This excludes lookup-only
    /// embedding tables, and the experts that a token is not routed to.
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
