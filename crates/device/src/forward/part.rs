//! The weights that one device holds: the whole model, or the layers of one pipeline stage.

use std::ops::Range;

use anyhow::Result;
use wingbeat_model::{Convert, Converted, Model, Spec};

pub struct Part<C: Convert> {
    pub spec: Spec,
    /// Only the first stage has the token and position embeddings.
    pub embedding: Option<C::Linear>,
    pub positions: Option<C::Linear>,
    pub layers: Vec<Converted<C>>,
    /// Only the last stage has this, and only it samples.
    pub final_norm: Option<C::Norm>,
    /// This is `None` before the last stage, and also if the stage's embedding is tied to the
    /// output layer.
    pub head: Option<C::Linear>,
}

impl<C: Convert> Part<C> {
    /// Converts the weights in the order in which a step reads them.
    pub fn convert(model: &Model, layers: Range<usize>, to: &mut C) -> Result<Self> {
        let (first, last) = (layers.start == 0, layers.end == model.layers.len());
        let embedding = first.then_some(&model.embedding);
        let positions = model.positions.as_ref().filter(|_| first);
        let head = model.head.as_ref().or((!first).then_some(&model.embedding)).filter(|_| last);
        let layers = model.layers[layers].iter();
        Ok(Self {
            spec: model.spec.clone(),
            embedding: embedding.map(|table| to.convert_linear(table)).transpose()?,
            positions: positions.map(|table| to.convert_linear(table)).transpose()?,
            layers: layers.map(|layer| layer.convert(to)).collect::<Result<_>>()?,
            final_norm: last.then(|| to.convert_norm(&model.final_norm)).transpose()?,
            head: head.map(|head| to.convert_linear(head)).transpose()?,
        })
    }
}
