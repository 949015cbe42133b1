//! The weights that one device holds: the whole model's, or those of a run of its layers.

use std::ops::Range;

use anyhow::Result;
use wingbeat_model::{Convert, Converted, Model, Spec};

pub struct Part<C: Convert> {
    pub spec: Spec,
    /// The first part has these two, if the model does.
    pub embedding: Option<C::Linear>,
    pub positions: Option<C::Linear>,
    pub layers: Vec<Converted<C>>,
    /// The last part has this, and samples.
    pub final_norm: Option<C::Norm>,
    /// It is `None` there if the part's own embedding serves as the output layer too.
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
