//! DeepSeek-V2 and DeepSeek-Coder-V2: latent attention, and shared experts beside routed ones.

use anyhow::{Result, ensure};

use super::parts::Parts;
use super::{Family, experts, llama, parts};
use crate::architecture::rope;
use crate::checkpoint::config::MAX_SIZE;
use crate::store::Scope;
use crate::{
    Attention, AttentionSpec, FeedForward, Linear, Model, Norm, NormKind, Pairing, Projection,
    Rope, Routing,
};

pub const FAMILY: Family = Family {
    model_type: "deepseek_v2",
    prefix: "model",
    defaults: r#"{
        "vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2,
        "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "first_k_dense_replace": 0, "num_experts": 64, "n_shared_experts": 2,
        "moe_intermediate_size": 1407, "routed_scaling_factor": 1.0, "topk_method": "greedy"
    }"#,
    renamed: &[("num_experts", "n_routed_experts")],
    build: |parts| build(parts, Pairing::Adjacent, |_| routing(parts)),
};

fn routing(parts: &Parts) -> Result<Routing> {
    let config = parts.config;
    let scoring = config.get::<String>("scoring_func")?;
    ensure!(
        scoring.is_none_or(|scoring| scoring == "softmax"),
        config.fault("scoring_func", "this family scores by softmax")
    );
    // No published model sets this, and the family's two reference implementations disagree on its
    // meaning.
    ensure!(!config.flag("norm_topk_prob")?, config.fault("norm_topk_prob", "it must be false"));
    let (groups, groups_kept) = match config.require::<String>("topk_method")?.as_str() {
        "greedy" => (1, 1),
        "group_limited_greedy" => (config.size("n_group")?, config.size("topk_group")?),
        _ => return Err(config.fault("topk_method", "use greedy or group_limited_greedy")),
    };
    Ok(Routing { groups, groups_kept, ..experts::by_softmax(config)? })
}

pub fn build(
    parts: &Parts,
    pairing: Pairing,
    routing: impl Fn(&Scope) -> Result<Routing>,
) -> Result<Model> {
    let config = parts.config;
    let latent = Latent::read(parts)?;
    let rope = Rope { offset: latent.rank, ..rope::read(config, latent.rotary_dims, pairing)? };
    let attention = AttentionSpec {
        key_size: latent.rank + latent.rotary_dims,
        values_in_keys: true,
        rope: Some(rope),
        ..AttentionSpec::plain(latent.heads, 1, latent.rank)
    };
    let score_scale = rope::score_correction(config)? / (latent.query_size() as f32).sqrt();
    let dense_layers: usize = config.require("first_k_dense_replace")?;
    let layers = parts.layers("layers", |index, at| {
        let feed_forward = if index < dense_layers {
            llama::mlp(parts, at, config.flag("mlp_bias")?)?
        } else {
            mixture(parts, &at.at("mlp"), routing(&at.at("mlp"))?)?
        };
        let inside = at.at("self_attn");
        let layer = parts::layer(
            &attention,
            llama::norms(parts, at, NormKind::Rms)?,
            latent.projection(parts, &inside)?,
            inside.at("o_proj").linear(parts.hidden, latent.heads * latent.value, latent.bias)?,
            feed_forward,
        );
        let key_norm = inner_norm(parts, &inside.at("kv_a_layernorm"), latent.rank)?;
        Ok(layer.with_attention(|plain| Attention {
            key_norm: Some(key_norm),
            score_scale,
            ..plain
        }))
    })?;
    parts.model(&llama::NAMES, attention, layers)
}

fn mixture(parts: &Parts, mlp: &Scope, routing: Routing) -> Result<FeedForward> {
    let config = parts.config;
    let scale = config.positive("routed_scaling_factor")?.unwrap_or(1.0);
    let shared = config.within("n_shared_experts", 0..=MAX_SIZE)?.unwrap_or(0);
    let (inner, bias) = (shared * config.size("moe_intermediate_size")?, config.flag("mlp_bias")?);
    let shared_experts = || parts.gated_mlp(&mlp.at("shared_experts"), inner, bias);
    Ok(FeedForward {
        dense_gate: None,
        dense: (shared > 0).then(shared_experts).transpose()?,
        routed: Some(experts::routed(parts, mlp, Routing { scale, ..routing })?),
    })
}

struct Latent {
    heads: usize,
    /// The size of the compressed keys and values.
    rank: usize,
    /// The number of a query head's dimensions without and with the rotary embedding.
    nope_dims: usize,
    rotary_dims: usize,
    value: usize,
    bias: bool,
}

impl Latent {
    fn read(parts: &Parts) -> Result<Self> {
        let config = parts.config;
        Ok(Self {
            heads: config.size("num_attention_heads")?,
            rank: config.size("kv_lora_rank")?,
            nope_dims: config.size("qk_nope_head_dim")?,
            rotary_dims: config.size("qk_rope_head_dim")?,
            value: config.size("v_head_dim")?,
            bias: config.flag("attention_bias")?,
        })
    }

    fn query_size(&self) -> usize {
        self.nope_dims + self.rotary_dims
    }

    /// Weight absorption: the matrix that would expand the cached latent into keys and values is
    /// applied to each head's query and output instead.
    fn projection(&self, parts: &Parts, at: &Scope) -> Result<Projection> {
        let &Self { heads, rank, nope_dims, rotary_dims, value, bias } = self;
        let (hidden, queries) = (parts.hidden, heads * self.query_size());
        let (query_compression, query) = match parts.config.optional_size("q_lora_rank")? {
            Some(size) => {
                let compress = at.at("q_a_proj").linear(size, hidden, bias)?;
                let norm = inner_norm(parts, &at.at("q_a_layernorm"), size)?;
                (Some((compress, norm)), at.at("q_b_proj").linear(queries, size, false)?)
            }
            None => (None, at.at("q_proj").linear(queries, hidden, false)?),
        };
        let expand = at.at("kv_b_proj").weight(heads * (nope_dims + value), rank)?;
        let starts = (0..heads).map(|head| head * (nope_dims + value));
        let to_latent =
            |start| expand.slice(start..start + nope_dims).transposed().with_identity(rotary_dims);
        let to_value = |start| expand.slice(start + nope_dims..start + nope_dims + value);
        Ok(Projection::Latent {
            query_compression,
            query,
            query_to_latent: Linear::of_blocks(starts.clone().map(to_latent).collect()),
            key: at.at("kv_a_proj_with_mqa").linear(rank + rotary_dims, hidden, bias)?,
            latent_to_value: Linear::of_blocks(starts.map(to_value).collect()),
        })
    }
}

/// These norms have a fixed epsilon, whatever the config says.
fn inner_norm(parts: &Parts, at: &Scope, size: usize) -> Result<Norm> {
    Ok(Norm { epsilon: 1e-6, ..parts.norm(at, NormKind::Rms, size)? })
}
