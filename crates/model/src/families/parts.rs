//! The pieces that families have in common. Config fields go by the names that Llama gives them.

use anyhow::{Result, ensure};

use crate::architecture::rope;
use crate::checkpoint::config::Config;
use crate::store::{Scope, Store};
use crate::{
    Activation, Attention, AttentionSpec, Dtype, FeedForward, Layer, Linear, Mixer, Mlp, Model,
    Norm, NormKind, Projection, Spec, Tensor,
};

/// Weights that are ignored: vision towers and multi-token prediction (MTP) layers.
const UNREAD: [&str; 8] = [
    "visual",
    "vision_tower",
    "multi_modal_projector",
    "mtp",
    "model.visual",
    "model.vision_tower",
    "model.multi_modal_projector",
    "model.mtp",
];

#[derive(Clone)]
pub struct Parts<'a> {
    pub config: &'a Config,
    /// The scope that contains the output layer.
    pub root: Scope<'a>,
    /// The scope that contains all other weights.
    pub body: Scope<'a>,
    pub hidden: usize,
    pub vocab: usize,
    stored: Dtype,
    /// Added to the weights of each norm.
    norm_offset: f32,
}

/// The names of a model's weights outside its layers.
pub struct Names {
    pub embedding: &'static str,
    pub final_norm: &'static str,
    pub head: &'static str,
}

impl<'a> Parts<'a> {
    pub fn new(config: &'a Config, store: &'a Store, prefix: &str) -> Result<Self> {
        let top = store.root();
        UNREAD.iter().for_each(|name| top.at(name).ignore());
        let first_of =
            |names: &[&str]| names.iter().map(|name| top.at(name)).find(|at| !at.is_empty());
        // In a multimodal checkpoint, the text model is under either of two names.
        let root = first_of(&["language_model"]).unwrap_or(top.clone());
        let body = first_of(&["model.language_model", "language_model.model", prefix])
            .unwrap_or(root.clone());
        let (hidden, vocab) = (config.size("hidden_size")?, config.size("vocab_size")?);
        Ok(Self { config, root, body, hidden, vocab, stored: store.dtype(), norm_offset: 0.0 })
    }

    /// For a family whose norms multiply by `1 + weight`. In a GGUF the 1 has already been added.
    pub fn with_norms_around_zero(&self) -> Result<Self> {
        let norm_offset = if self.config.flag("gguf_norms_have_one")? { 0.0 } else { 1.0 };
        Ok(Self { norm_offset, ..self.clone() })
    }

    /// Multi-head attention with a head size of `hidden / heads`, and no rotary embedding.
    pub fn even_heads(&self) -> Result<AttentionSpec> {
        let heads = self.config.size("num_attention_heads")?;
        ensure!(
            self.hidden.is_multiple_of(heads),
            self.config.fault("num_attention_heads", format!("it must divide {}", self.hidden))
        );
        Ok(AttentionSpec::plain(heads, heads, self.hidden / heads))
    }

    pub fn norm(&self, at: &Scope, kind: NormKind, size: usize) -> Result<Norm> {
        let key = "rms_norm_eps";
        let epsilon = self.config.within(key, 0.0..=1.0)?;
        Ok(Norm {
            kind,
            epsilon: epsilon.map_or_else(|| self.config.require(key), Ok)?,
            weight: at
                .vector("weight", size)?
                .iter()
                .map(|weight| weight + self.norm_offset)
                .collect(),
            bias: at.bias(size, kind == NormKind::Layer)?,
        })
    }

    pub fn activation(&self) -> Result<Activation> {
        match self.config.require::<String>("hidden_act")?.as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu" | "gelu_python" => Ok(Activation::Gelu),
            "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh"
            | "gelu_python_tanh" => Ok(Activation::GeluTanh),
            _ => Err(self.config.fault("hidden_act", "only SiLU and GELU are supported")),
        }
    }

    pub fn inner_size(&self) -> Result<usize> {
        Ok(self.config.optional_size("intermediate_size")?.unwrap_or(4 * self.hidden))
    }

    pub fn gated_mlp(&self, at: &Scope, inner: usize, bias: bool) -> Result<Mlp> {
        let half = |name| at.at(name).linear(inner, self.hidden, bias);
        let up = fuse([half("gate_proj")?, half("up_proj")?]);
        Ok(Mlp {
            up: Linear { activation: Some(self.activation()?), gated: true, ..up },
            down: at.at("down_proj").linear(self.hidden, inner, bias)?,
        })
    }

    pub fn plain_mlp(&self, at: &Scope, [up, down]: [&str; 2], bias: bool) -> Result<Mlp> {
        let inner = self.inner_size()?;
        let up = at.at(up).linear(inner, self.hidden, bias)?;
        Ok(Mlp {
            up: Linear { activation: Some(self.activation()?), ..up },
            down: at.at(down).linear(self.hidden, inner, bias)?,
        })
    }

    /// Fuses separate query, key and value matrices into one projection.
    pub fn projection(
        &self,
        at: &Scope,
        attention: &AttentionSpec,
        bias: bool,
    ) -> Result<Projection> {
        let part = |name, outputs| at.at(name).linear(outputs, self.hidden, bias);
        let (queries, keys) = (attention.query_width(), attention.key_width());
        let parts = [part("q_proj", queries)?, part("k_proj", keys)?, part("v_proj", keys)?];
        Ok(Projection::Fused(fuse(parts)))
    }

    pub fn layers(
        &self,
        name: &str,
        layer: impl Fn(usize, &Scope) -> Result<Layer>,
    ) -> Result<Vec<Layer>> {
        let count = self.config.size("num_hidden_layers")?;
        (0..count).map(|index| layer(index, &self.body.at(name).at(index))).collect()
    }

    pub fn model(
        &self,
        names: &Names,
        attention: AttentionSpec,
        layers: Vec<Layer>,
    ) -> Result<Model> {
        let (embedding, head) = self.embedding_and_head(names)?;
        let kind = layers[0].mixer_norm.kind;
        Ok(Model {
            spec: Spec {
                vocab_size: self.vocab,
                hidden_size: self.hidden,
                context_length: rope::context_length(self.config)?,
                attention,
                delta_net: None,
                embedding_scale: 1.0,
                parallel_residual: false,
                stored: self.stored,
            },
            embedding: Linear::plain(embedding, None),
            positions: None,
            final_norm: self.norm(&self.body.at(names.final_norm), kind, self.hidden)?,
            head: head.map(|head| Linear::plain(head, None)),
            layers,
        })
    }

    /// A tied checkpoint may hold the matrix under either name, or both. If the two differ, it was
    /// trained untied whatever its config says.
    fn embedding_and_head(&self, names: &Names) -> Result<(Tensor, Option<Tensor>)> {
        let (embedding, head) = (self.body.at(names.embedding), self.root.at(names.head));
        let matrix = |at: &Scope| at.weight(self.vocab, self.hidden);
        let tied = self.config.flag("tie_word_embeddings")?;
        match (embedding.has_weight(), head.has_weight()) {
            (_, false) if tied => Ok((matrix(&embedding)?, None)),
            (false, true) if tied => Ok((matrix(&head)?, None)),
            _ => {
                let (embedding, head) = (matrix(&embedding)?, matrix(&head)?);
                let same = tied && equal(&embedding, &head)?;
                Ok((embedding, (!same).then_some(head)))
            }
        }
    }
}

/// A layer with full attention at the usual scale.
pub fn layer(
    attention: &AttentionSpec,
    [mixer_norm, feed_forward_norm]: [Norm; 2],
    projection: Projection,
    mixer_output: Linear,
    feed_forward: FeedForward,
) -> Layer {
    let score_scale = (attention.key_size as f32).sqrt().recip();
    let mixer = Mixer::Attention(Attention::plain(projection, score_scale));
    Layer { mixer_norm, mixer, mixer_output, feed_forward_norm, feed_forward }
}

pub fn dense(mlp: Mlp) -> FeedForward {
    FeedForward::of(Some(mlp), None)
}

/// Reorders a QKV matrix that is interleaved by head into all queries, then keys, then values.
pub fn regroup_heads(packed: Linear, heads: usize) -> Result<Linear> {
    let regroup = |tensor: &Tensor| Tensor::stack(tensor.deinterleave_three(heads).into());
    let bias = packed.bias.map(|bias| regroup(&Tensor::from_values(1, bias)).to_vec());
    Ok(Linear::plain(regroup(&packed.blocks[0]), bias.transpose()?))
}

/// Fuses linear layers into one whose output is their outputs concatenated.
pub fn fuse<const N: usize>(parts: [Linear; N]) -> Linear {
    let biases: Option<Vec<_>> = parts.iter().map(|part| part.bias.as_deref()).collect();
    let weight = Tensor::stack(parts.iter().map(|part| part.blocks[0].clone()).collect());
    Linear::plain(weight, biases.map(|biases| biases.concat()))
}

fn equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    for start in (0..a.rows).step_by(32) {
        let rows = start..a.rows.min(start + 32);
        if a.slice(rows.clone()).to_vec()? != b.slice(rows).to_vec()? {
            return Ok(false);
        }
    }
    Ok(true)
}
