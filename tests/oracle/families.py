"""A tiny random checkpoint for each entry of CASES, at awkward sizes and in the forms that
checkpoints are published in. Each is in a folder of its name, with a tokenizer and an expected.json
that holds `scored` and `greedy`, as in real.py but with no text.

defaults.json has, for each model type, what its config class makes of an empty config.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
from transformers import AutoConfig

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

Save = Callable[[Any, Path], None]


def rope(**parameters: Any) -> Json:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | parameters}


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
        save(random_model(name.partition("-")[0], seed, **fields), place)
        tokenizer.save_pretrained(place)
        source = place / "widened" if save is block_scaled else place
        # PyTorch's grouped product cannot take experts of these widths.
        edit_config(source, lambda config: config | {"experts_implementation": "eager"})
        scores = scored(source, {"long": random_tokens(200, VOCAB, seed)})
        write_json(place / "expected.json", {"scored": scores, "greedy": greedy_runs(source)})
    types = {name.partition("-")[0] for name in CASES}
    write_json(folder / "defaults.json", {each: defaults(each) for each in sorted(types)})
