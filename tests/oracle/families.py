"""A tiny random checkpoint for each entry of CASES, at awkward sizes and in the forms that
checkpoints are published in. Each is in a folder of its name, with a tokenizer and an expected.json
that holds `scored` and `greedy`, as in real.py but with no text.

defaults.json has, for each model type, what its config class makes of an empty config.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch
from common import (
    Json,
    greedy,
    load,
    random_model,
    random_tokens,
    scored,
    tiny_tokenizer,
    write_json,
)
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

VOCAB = 509
ENDS = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0}
EVEN: Json = ENDS | {
    "hidden_size": 7 * 20,
    "intermediate_size": 203,
    "num_hidden_layers": 3,
    "num_attention_heads": 7,
    "max_position_embeddings": 512,
}
LLAMA = EVEN | {"num_key_value_heads": 1}
GROUPED = LLAMA | {"hidden_size": 90, "num_attention_heads": 6, "num_key_value_heads": 2}
GPT: Json = ENDS | {"n_embd": 7 * 20, "n_inner": 203, "n_layer": 3, "n_head": 7, "n_positions": 512}
WINDOW: Json = {"sliding_window": 37}
LATENT = EVEN | {
    "num_key_value_heads": 7,
    "kv_lora_rank": 44,
    "q_lora_rank": 30,
    "qk_nope_head_dim": 18,
    "qk_rope_head_dim": 12,
    "v_head_dim": 22,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 45,
}
GROUPS: Json = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
EXPERTS = LLAMA | {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 45}
STRETCHED: Json = {"factor": 8.0, "original_max_position_embeddings": 64}
YARN = STRETCHED | {"rope_type": "yarn"}

TYPES: Json = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
HYBRID = GROUPED | {
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 22,
}
# Rounding can send a token to another expert, and a recurrent layer remembers that. With most
# experts chosen it is a light one, so that errors in 16 bits measure the arithmetic alone.
SHARED: Json = {
    "num_experts": 11,
    "num_experts_per_tok": 9,
    "moe_intermediate_size": 45,
    "shared_expert_intermediate_size": 37,
}
MELLUM = (
    EXPERTS
    | WINDOW
    | TYPES
    | {
        "head_dim": 24,
        "rope_parameters": {
            "full_attention": YARN | {"rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
        },
    }
)
GPT_OSS = (
    GROUPED
    | WINDOW
    | {
        "hidden_size": 96,
        "intermediate_size": 64,
        "head_dim": 20,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "rope_parameters": YARN | {"rope_theta": 500.0, "truncate": False},
    }
)
GROWING = YARN | {
    "rope_theta": 500.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.4,
}
MINISTRAL = GROUPED | {"head_dim": 18, "rope_parameters": GROWING}

Save = Callable[[Any, Path], None]


def rope(**parameters: Any) -> Json:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | parameters}


def is_centred(model_type: str, name: str) -> bool:
    """Whether the weight is a norm's that multiplies by one more."""
    is_norm = name.endswith("norm.weight") and "linear_attn" not in name
    return is_norm and model_type.startswith(("gemma", "qwen3_next", "qwen3_5"))


def family_model(model_type: str, seed: int, **fields: Any) -> Any:
    """Its recurrent heads remember far, its sinks weigh, and its experts meet their clamps."""
    model = random_model(model_type, seed, **fields)
    for name, weight in model.state_dict().items():
        if is_centred(model_type, name):
            weight -= 1
        elif name.endswith("A_log"):
            weight.copy_(8 * weight - 3)
        elif model_type == "gemma" and "embed" in name:
            weight /= 4
        elif name.endswith("sinks"):
            weight *= 16
        elif name.endswith("gate_up_proj_bias"):
            weight[:, ::9] = 8 * weight[:, ::9].sign()
        weight.copy_(weight.bfloat16())
    return model


def edit_config(folder: Path, edit: Callable[[Json], Json]) -> None:
    write_json(folder / "config.json", edit(json.loads((folder / "config.json").read_text())))


def edit_weights(folder: Path, edit: Callable[[Json], Json]) -> None:
    path = folder / "model.safetensors"
    save_file(edit({k: v.clone() for k, v in load_file(path).items()}), path, {"format": "pt"})


def saved(dtype: Any = torch.bfloat16, **options: Any) -> Save:
    return lambda model, folder: model.to(dtype).save_pretrained(folder, **options)


def version_4(model: Any, folder: Path) -> None:
    """The config as `transformers` 4 wrote it."""

    def edit(config: Json) -> Json:
        scaling = config.pop("rope_parameters")
        config["torch_dtype"] = config.pop("dtype")
        config.pop("layer_types", None)
        base = "rotary_emb_base" if config["model_type"] == "gpt_neox" else "rope_theta"
        config[base] = scaling.pop("rope_theta")
        if "partial_rotary_factor" in scaling:
            config["rotary_pct"] = scaling.pop("partial_rotary_factor")
        kind = scaling.pop("rope_type")
        return config | {"rope_scaling": None if kind == "default" else scaling | {"type": kind}}

    saved(torch.float16)(model, folder)
    edit_config(folder, edit)


def without_prefix(model: Any, folder: Path) -> None:
    model.base_model.save_pretrained(folder)


def pickled(model: Any, folder: Path) -> None:
    """As CodeGen was published, with each layer's attention mask among the weights."""
    weights = model.half().state_dict()
    for layer in range(model.config.n_layer):
        weights[f"transformer.h.{layer}.attn.causal_mask"] = torch.ones(1, 1, 9, 9).tril().byte()
    weights["lm_head.weight"] = weights["lm_head.weight"].T.contiguous().T
    model.config.save_pretrained(folder)
    torch.save(weights, folder / "pytorch_model.bin")


def pickled_shards(model: Any, folder: Path) -> None:
    weights = model.state_dict()
    places = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(weights)}
    for file in set(places.values()):
        torch.save({n: w for n, w in weights.items() if places[n] == file}, folder / file)
    model.config.save_pretrained(folder)
    write_json(folder / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": places})


def block_scaled(model: Any, folder: Path) -> None:
    """As DeepSeek-V3 was published. The oracle reads the widened twin in `folder/widened`."""
    block = (16, 32)
    scaled: Json = {}

    def widen(weights: Json) -> Json:
        for name, weight in weights.items():
            if "proj" in name and weight.dim() == 2:
                shape = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
                scales = (1 + torch.rand(shape, generator=torch.Generator().manual_seed(0))) / 512
                each = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
                scaled[name] = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
                scaled[f"{name}_scale_inv"] = scales
                weights[name] = scaled[name].float() * each
        return weights

    saved(torch.float32)(model, folder / "widened")
    edit_weights(folder / "widened", widen)
    saved()(model, folder)
    # The layer that predicts a second token in training.
    extra = {f"model.layers.{model.config.num_hidden_layers}.eh_proj.weight": torch.zeros(2, 2)}
    edit_weights(folder, lambda weights: weights | scaled | extra)
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    edit_config(folder, lambda config: config | {"quantization_config": method})


def beside_vision(model_type: str, vision: Json) -> Save:
    """The oracle reads the text model alone, in `folder/widened`."""

    def save(model: Any, folder: Path) -> None:
        saved()(model, folder / "widened")
        tied = model.config.tie_word_embeddings
        config = AutoConfig.for_model(
            model_type,
            text_config=model.config.to_dict(),
            vision_config=vision,
            tie_word_embeddings=tied,
        )
        whole = AutoModelForImageTextToText.from_config(config)
        whole.model.language_model.load_state_dict(model.model.state_dict())
        whole.lm_head.load_state_dict(model.lm_head.state_dict())
        saved()(whole, folder)

    return save


def in_mxfp4(model: Any, folder: Path) -> None:
    """As gpt-oss was published. `transformers` itself widens the twin in `folder/widened`."""
    packed: Json = {}
    for name, weight in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            stored = gguf.quantize(weight.mT.contiguous().numpy(), gguf.GGMLQuantizationType.MXFP4)
            blocks = torch.from_numpy(stored).unflatten(-1, (-1, 17))
            codes, scales = blocks[..., 1:].contiguous(), blocks[..., 0].contiguous()
            weight.copy_(convert_moe_packed_tensors(codes, scales))
            packed |= {f"{name}_blocks": codes, f"{name}_scales": scales}
    saved()(model, folder / "widened")
    saved()(model, folder)
    edit_weights(
        folder, lambda old: {k: v for k, v in old.items() if f"{k}_blocks" not in packed} | packed
    )
    edit_config(folder, lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}})


def tensor_scaled(model: Any, folder: Path) -> None:
    """As Devstral 2 was published, but for its vision tower: FP8, with one scale for a matrix."""
    scaled: Json = {}
    for name, weight in model.state_dict().items():
        if name.endswith("proj.weight"):
            scaled[name] = (512 * weight).to(torch.float8_e4m3fn)
            scaled[f"{name}_scale_inv"] = torch.tensor(1 / 512)
            scaled[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
            weight.copy_(scaled[name].float() / 512)
    saved()(model, folder / "widened")
    saved()(model, folder)
    edit_weights(folder, lambda weights: weights | scaled)
    method = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_config(folder, lambda config: config | {"quantization_config": method})


QWEN_VISION: Json = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 90,
    "num_position_embeddings": 4,
}
PIXTRAL: Json = {
    "model_type": "pixtral",
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
}

# A name begins with its model type.
CASES: dict[str, tuple[Json, Save]] = {
    "llama-linear": (LLAMA | rope(rope_type="linear", factor=4.0), version_4),
    "llama-llama3": (
        GROUPED
        | rope(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED)
        | {"head_dim": 26, "attention_bias": True, "mlp_bias": True},
        saved(max_shard_size="100KB"),
    ),
    "llama-yarn": (LLAMA | rope(**YARN), saved(torch.float32)),
    "qwen2": (LLAMA | rope() | {"tie_word_embeddings": True}, version_4),
    "qwen2-window": (
        LLAMA | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
        version_4,
    ),
    "qwen3": (
        GROUPED | WINDOW | {"head_dim": 24, "use_sliding_window": True, "max_window_layers": 2},
        saved(),
    ),
    "mistral": (GROUPED | WINDOW | {"head_dim": 18}, saved()),
    "starcoder2": (LLAMA | WINDOW, saved(torch.float32)),
    "gpt_bigcode": (GPT, saved()),
    "gpt_bigcode-heads": (GPT | {"multi_query": False}, pickled_shards),
    "gpt2": (GPT | {"scale_attn_by_inverse_layer_idx": True}, without_prefix),
    "gpt_neox": (EVEN | rope(partial_rotary_factor=0.3), version_4),
    "gpt_neox-serial": (
        EVEN | rope(partial_rotary_factor=0.5) | {"use_parallel_residual": False},
        saved(),
    ),
    "gptj": (GPT | {"rotary_dim": 14}, saved()),
    "codegen": (GPT | {"n_embd": 12 * 14, "n_head": 12, "rotary_dim": 6}, pickled),
    "qwen3_moe": (EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}, saved()),
    "qwen3_moe-stacked": (EXPERTS | {"decoder_sparse_step": 2}, saved(save_original_format=False)),
    "deepseek_v2-lite": (
        LATENT | rope(mscale=0.707, mscale_all_dim=0.707, **YARN) | {"q_lora_rank": None},
        version_4,
    ),
    "deepseek_v2": (LATENT | GROUPS | {"topk_method": "group_limited_greedy"}, saved()),
    "deepseek_v3": (LATENT | GROUPS | {"rope_interleave": False}, saved()),
    "deepseek_v3-fp8": (
        LATENT | GROUPS | rope(mscale=1.0, mscale_all_dim=1.0, **YARN),
        block_scaled,
    ),
    "qwen3_next": (HYBRID | SHARED | {"mlp_only_layers": [1], "attention_bias": True}, saved()),
    "qwen3_5_text": (
        HYBRID | {"tie_word_embeddings": True},
        beside_vision("qwen3_5", QWEN_VISION),
    ),
    "qwen3_5_text-alone": (
        HYBRID | {"linear_conv_kernel_dim": 2, "layer_types": None, "num_hidden_layers": 4},
        saved(),
    ),
    "qwen3_5_moe_text": (HYBRID | SHARED, beside_vision("qwen3_5_moe", QWEN_VISION)),
    "mellum": (MELLUM | {"mlp_layer_types": ["dense", "sparse", "sparse"]}, saved()),
    "gemma": (
        GROUPED | {"head_dim": 26, "hidden_act": "gelu", "tie_word_embeddings": False},
        version_4,
    ),
    "gpt_oss": (GPT_OSS, saved()),
    "gpt_oss-mxfp4": (GPT_OSS, in_mxfp4),
    "ministral3": (MINISTRAL, beside_vision("mistral3", PIXTRAL)),
    "ministral3-fp8": (MINISTRAL, tensor_scaled),
}


def defaults(model_type: str) -> Json:
    """Under both a field's own name and its alias, and with the rotary settings beside the rest."""
    # Qwen's configs drop the size of a window that is switched off.
    config = AutoConfig.for_model(model_type, use_sliding_window=True)
    aliases = {alias: getattr(config, alias) for alias in config.attribute_map}
    return dict(config.to_dict() | aliases | (getattr(config, "rope_parameters", None) or {}))


def greedy_runs(source: Path) -> list[Json]:
    """The runs pass the end of the sliding window, and rounding could change none of the tokens."""
    model = load(source)
    for seed in range(20):
        prompt = random_tokens(30, VOCAB, seed)
        runs = [greedy(model, prompt, 16, penalty) for penalty in (1.0, 1.3)]
        if all(run["margin"] > 2e-3 for run in runs):
            return runs
    raise ValueError(f"no prompt suits {source}")


def write(folder: Path) -> None:
    tokenizer = tiny_tokenizer()
    for seed, (name, (fields, save)) in enumerate(CASES.items()):
        place = folder / name
        place.mkdir()
        save(family_model(name.partition("-")[0], seed, **fields), place)
        tokenizer.save_pretrained(place)
        source = place / "widened" if (place / "widened").exists() else place
        # PyTorch's grouped product cannot take experts of these widths.
        edit_config(source, lambda config: config | {"experts_implementation": "eager"})
        scores = scored(source, {"long": random_tokens(200, VOCAB, seed)})
        write_json(place / "expected.json", {"scored": scores, "greedy": greedy_runs(source)})
    types = {name.partition("-")[0] for name in CASES}
    write_json(folder / "defaults.json", {each: defaults(each) for each in sorted(types)})
