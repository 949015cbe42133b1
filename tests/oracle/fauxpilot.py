"""Tiny random GPT-J and CodeGen models, as FauxPilot lays them out. For each NAME in MODELS:

NAME/                     the Hugging Face folder
NAME-{fp32,fp16}-{1,2}gpu/   Triton repositories; like FauxPilot's, they set `is_half` and name a
                          container's path
NAME/expected.json        from f32 runs, so compare with `--dtype f32`:
    scored, greedy        as in real.py, with no text
    beams                 a list: `prompt`, `width`, and best first each beam's new `tokens` and
                          their `cum_log_probs`

The end token is too unlikely to enter any beam, so the two libraries define these searches alike.
"""

import itertools
from pathlib import Path
from typing import Any

import torch
from common import Json, generate, greedy, load, random_model, random_tokens, scored, write_json

MODELS: dict[str, tuple[str, Json]] = {
    "codegen-64": ("codegen", {"n_head": 4, "n_embd": 256, "rotary_dim": 32, "vocab_size": 51200}),
    "gptj-80": ("gptj", {"n_head": 2, "n_embd": 160, "rotary_dim": 64, "vocab_size": 307}),
    "gptj-256": ("gptj", {"n_head": 2, "n_embd": 512, "rotary_dim": 64, "vocab_size": 307}),
}

SCALAR = "dims: [ 1 ] reshape: { shape: [ ] }"
OPTIONAL = f"{SCALAR} optional: true"
WORDS = "dims: [ 2, -1 ] optional: true"
INPUTS = [
    ("input_ids", "UINT32", "dims: [ -1 ]"),
    ("start_id", "UINT32", OPTIONAL),
    ("end_id", "UINT32", OPTIONAL),
    ("input_lengths", "UINT32", SCALAR),
    ("request_output_len", "UINT32", "dims: [ -1 ]"),
    ("runtime_top_k", "UINT32", OPTIONAL),
    ("runtime_top_p", "FP32", OPTIONAL),
    ("beam_search_diversity_rate", "FP32", OPTIONAL),
    ("temperature", "FP32", OPTIONAL),
    ("len_penalty", "FP32", OPTIONAL),
    ("repetition_penalty", "FP32", OPTIONAL),
    ("random_seed", "INT32", OPTIONAL),
    ("is_return_log_probs", "BOOL", OPTIONAL),
    ("beam_width", "UINT32", OPTIONAL),
    ("bad_words_list", "INT32", WORDS),
    ("stop_words_list", "INT32", WORDS),
]
OUTPUTS = [
    ("output_ids", "UINT32", "dims: [ -1, -1 ]"),
    ("sequence_length", "UINT32", "dims: [ -1 ]"),
    ("cum_log_probs", "FP32", "dims: [ -1 ]"),
    ("output_log_probs", "FP32", "dims: [ -1, -1 ]"),
]


def triton_config(name: str, config: Any, shards: int) -> str:
    parameters = {
        "tensor_para_size": shards,
        "pipeline_para_size": 1,
        "max_seq_len": config.n_positions,
        "is_half": 1,
        "head_num": config.n_head,
        "size_per_head": config.n_embd // config.n_head,
        "inter_size": config.n_inner,
        "vocab_size": config.vocab_size,
        "start_id": config.bos_token_id,
        "end_id": config.eos_token_id,
        "decoder_layers": config.n_layer,
        "model_name": name,
        "rotary_embedding": config.rotary_dim,
        "model_type": "GPT-J",
        "model_checkpoint_path": f"/model/fastertransformer/1/{shards}-gpu",
        "enable_custom_all_reduce": 0,
    }
    lines = ['name: "fastertransformer"', 'backend: "fastertransformer"']
    lines += [f'default_model_filename: "{name}"', "max_batch_size: 1024"]
    for field, tensors in [("input", INPUTS), ("output", OUTPUTS)]:
        entries = [f'  {{ name: "{n}" data_type: TYPE_{t} {rest} }}' for n, t, rest in tensors]
        lines += [f"{field} [", ",\n".join(entries), "]"]
    lines.append("instance_group [ { count: 1 kind: KIND_CPU } ]")
    for key, value in parameters.items():
        lines += ["parameters {", f'  key: "{key}"', "  value: {"]
        lines += [f'    string_value: "{value}"', "  }", "}"]
    return "\n".join(lines) + "\n"


def query_key_value(attention: Any) -> Any:
    """[inputs, 3, outputs]."""
    if hasattr(attention, "q_proj"):
        parts = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
    else:
        slabs = attention.qkv_proj.weight.chunk(12)
        parts = [torch.cat(slabs[first::3]) for first in (0, 2, 1)]
    return torch.stack([part.T for part in parts], dim=1)


def weight_files(model: Any, shards: int) -> Json:
    body = model.transformer
    files = {"wte": body.wte.weight}
    for kind in ("weight", "bias"):
        files[f"lm_head.{kind}"] = getattr(model.lm_head, kind)
        files[f"final_layernorm.{kind}"] = getattr(body.ln_f, kind)
    for index, layer in enumerate(body.h):
        files[f"layers.{index}.input_layernorm.weight"] = layer.ln_1.weight
        files[f"layers.{index}.input_layernorm.bias"] = layer.ln_1.bias
        files[f"layers.{index}.mlp.dense_4h_to_h.bias"] = layer.mlp.fc_out.bias
        for name, values, axis in [
            ("attention.query_key_value.weight", query_key_value(layer.attn), 2),
            ("attention.dense.weight", layer.attn.out_proj.weight.T, 0),
            ("mlp.dense_h_to_4h.weight", layer.mlp.fc_in.weight.T, 1),
            ("mlp.dense_h_to_4h.bias", layer.mlp.fc_in.bias, 0),
            ("mlp.dense_4h_to_h.weight", layer.mlp.fc_out.weight.T, 0),
        ]:
            for rank, shard in enumerate(values.chunk(shards, axis)):
                files[f"layers.{index}.{name}.{rank}"] = shard
    return files


def write_repositories(folder: Path, name: str, model: Any) -> None:
    dtypes = [("fp32", torch.float32), ("fp16", torch.float16)]
    for (label, dtype), shards in itertools.product(dtypes, (1, 2)):
        entry = folder / f"{name}-{label}-{shards}gpu" / "fastertransformer"
        weights = entry / "1" / f"{shards}-gpu"
        weights.mkdir(parents=True)
        (entry / "config.pbtxt").write_text(triton_config(name, model.config, shards))
        for file, values in weight_files(model, shards).items():
            values.detach().to(dtype).contiguous().numpy().tofile(weights / f"model.{file}.bin")


def beams(model: Any, prompt: list[int], width: int) -> Json:
    settings = {"num_beams": width, "num_return_sequences": width, "length_penalty": 0.0}
    output = generate(model, prompt, 12, **settings)
    return {
        "prompt": prompt,
        "width": width,
        "tokens": output.sequences[:, len(prompt) :].tolist(),
        "cum_log_probs": output.sequences_scores.tolist(),
    }


def write(folder: Path) -> None:
    for seed, (name, (model_type, fields)) in enumerate(MODELS.items()):
        vocab = fields["vocab_size"]
        end = min(50256, vocab - 1)
        model = random_model(
            model_type, seed, n_layer=2, n_inner=202, bos_token_id=end, eos_token_id=end, **fields
        )
        model.lm_head.bias[end] = -32
        model.half().save_pretrained(folder / name)
        model = load(folder / name)
        write_repositories(folder, name, model)

        prompts = [random_tokens(size, end, seed + size) for size in (5, 37, 150)]
        runs = [greedy(model, p, 24, penalty) for p in prompts for penalty in (1.0, 1.3)]
        assert all(run["margin"] > 1e-4 for run in runs), "rounding could change a greedy token"
        expected = {
            "scored": scored(folder / name, {"short": prompts[1], "long": prompts[2]}),
            "greedy": runs,
            "beams": [beams(model, p, width) for p in prompts[:2] for width in (2, 4)],
        }
        write_json(folder / name / "expected.json", expected)
