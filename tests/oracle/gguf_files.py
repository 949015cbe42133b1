"""GGUF files that the `gguf` package writes, each in a folder of its own.

A folder of CASES has a tiny random model, and an expected.json as in families.py. Its values are
those of `transformers` on the same weights, which `gguf` widens if they are quantised. `qwen2` is
split in two, and it and `qwen2-iq3` have every type that is read. `tokenizers` holds `NAME.gguf`
with only a vocabulary, folders with the older files, and in `NAME.json` texts with the ids that
their own library gives.
"""

import io
import json
import shutil
from collections.abc import Iterator
from functools import reduce
from itertools import cycle
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import sentencepiece
import torch
from common import SAMPLE, Json, random_tokens, scored, tiny_tokenizer, write_json
from families import (
    EVEN,
    EXPERTS,
    GPT,
    GPT_OSS,
    GROUPED,
    GROUPS,
    HYBRID,
    LATENT,
    LLAMA,
    MELLUM,
    MINISTRAL,
    SHARED,
    STRETCHED,
    VOCAB,
    YARN,
    edit_config,
    family_model,
    greedy_runs,
    is_centred,
    rope,
)
from transformers import Qwen2Tokenizer

Type = gguf.GGMLQuantizationType
# `gguf` can only read these. Their blocks are random, but for the scales at these bytes.
SCALES = {
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.IQ4_NL: [0],
    Type.IQ4_XS: [0],
    Type.IQ3_S: [0],
    Type.IQ3_XXS: [0],
}
PLAIN = [Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.F16, Type.BF16]
IQ3 = [Type.IQ3_S, Type.IQ3_XXS]
# The types of each matrix in turn. Each IQ3 is both alone in a matrix and stacked with others.
TYPES = {
    "gguf-qwen2": [Type.Q8_0, *(kind for kind in SCALES if kind not in IQ3), *PLAIN],
    "gguf-qwen2-iq3": [*IQ3, Type.Q4_K, Type.IQ3_S, Type.IQ3_XXS, *[Type.IQ3_S] * 2, Type.IQ3_XXS],
}
WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
LLAMA3 = rope(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED)
DEEPSEEK = LATENT | GROUPS | {"experts_implementation": "eager"}
# Each has GGUF's architecture, the model's type and its config.
CASES: dict[str, tuple[str, str, Json]] = {
    "llama": ("llama", "llama", GROUPED | LLAMA3 | {"head_dim": 26, "attention_bias": True}),
    "llama-linear": ("llama", "llama", LLAMA | rope(rope_type="linear", factor=4.0)),
    "qwen2": ("qwen2", "qwen2", WIDE | {"num_hidden_layers": 2, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", "qwen3", GROUPED | rope(**YARN) | {"head_dim": 24}),
    "qwen3moe": (
        "qwen3moe",
        "qwen3_moe",
        EXPERTS | {"norm_topk_prob": True, "experts_implementation": "eager"},
    ),
    "starcoder2": ("starcoder2", "starcoder2", LLAMA),
    "starcoder": ("starcoder", "gpt_bigcode", GPT),
    "gpt2": ("gpt2", "gpt2", GPT),
    "gptneox": ("gptneox", "gpt_neox", EVEN | rope(partial_rotary_factor=0.3)),
    "deepseek2": (
        "deepseek2",
        "deepseek_v2",
        DEEPSEEK | {"topk_method": "group_limited_greedy", "q_lora_rank": None},
    ),
    "deepseek2-v3": (
        "deepseek2",
        "deepseek_v3",
        DEEPSEEK | rope(mscale=0.7, mscale_all_dim=0.7, **YARN),
    ),
    "qwen3next": ("qwen3next", "qwen3_next", HYBRID | SHARED),
    "qwen35": ("qwen35", "qwen3_5_text", HYBRID | {"tie_word_embeddings": True}),
    "qwen35moe": ("qwen35moe", "qwen3_5_moe_text", HYBRID | SHARED),
    "mellum": ("mellum", "mellum", MELLUM),
    "gemma": ("gemma", "gemma", GROUPED | {"head_dim": 26}),
    "mistral3": ("mistral3", "ministral3", MINISTRAL),
    "gpt-oss": ("gpt-oss", "gpt_oss", GPT_OSS),
    "qwen35-merged": ("qwen35", "qwen3_5_text", HYBRID),
    "qwen35-ollama": ("qwen35", "qwen3_5_text", HYBRID),
    "mistral3-ollama": ("mistral3", "ministral3", MINISTRAL),
    "gpt-oss-ollama": ("gpt-oss", "gpt_oss", GPT_OSS),
    "qwen2-iq3": ("qwen2", "qwen2", WIDE | {"num_hidden_layers": 1, "tie_word_embeddings": True}),
}
TEXTS = [
    *SAMPLE.split("\n\n"),
    " two  spaces\t\ttabs\r\n12345 I'LL pay 3.50 €, cafe\u0301 字 🐦",
    "\n" + " " * 11 + "x",
]


def describe(writer: Any, config: Any) -> None:
    def first(*names: str) -> Any:
        return next((value for name in names if (value := getattr(config, name, None))), None)

    settings = getattr(config, "rope_parameters", None) or {}
    for_windows, settings = (
        settings.get("sliding_attention"),
        settings.get("full_attention", settings),
    )
    head = first("head_dim") or config.hidden_size // config.num_attention_heads
    is_latent = hasattr(config, "kv_lora_rank")
    values = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": first("intermediate_size", "n_inner"),
        "head_count": config.num_attention_heads,
        "head_count_kv": 1 if is_latent else first("num_key_value_heads"),
        "key_length": None if is_latent else first("head_dim"),
        "key_length_mla": is_latent and config.qk_nope_head_dim + config.qk_rope_head_dim,
        "value_length_mla": first("v_head_dim"),
        "q_lora_rank": first("q_lora_rank"),
        "kv_lora_rank": first("kv_lora_rank"),
        "layer_norm_rms_eps": first("rms_norm_eps"),
        "layer_norm_eps": first("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"),
        "rope_dimension_count": first("qk_rope_head_dim")
        or int(head * settings.get("partial_rotary_factor", 1)),
        "rope_freq_base": settings.get("rope_theta"),
        "leading_dense_block_count": first("first_k_dense_replace"),
        "expert_count": first("n_routed_experts", "num_experts"),
        "expert_used_count": first("num_experts_per_tok"),
        "expert_shared_count": first("n_shared_experts"),
        "expert_feed_forward_length": first("moe_intermediate_size"),
        "expert_group_count": first("n_group"),
        "expert_group_used_count": first("topk_group"),
        "expert_weights_scale": first("routed_scaling_factor"),
        "expert_weights_norm": is_latent and config.norm_topk_prob,
        "expert_gating_func": config.model_type == "deepseek_v3"
        and gguf.ExpertGatingFuncType.SIGMOID,
    }
    if hasattr(config, "linear_num_key_heads"):
        values |= {
            "ssm_conv_kernel": config.linear_conv_kernel_dim,
            "ssm_state_size": config.linear_key_head_dim,
            "ssm_group_count": config.linear_num_key_heads,
            "ssm_time_step_rank": config.linear_num_value_heads,
            "ssm_inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "expert_shared_feed_forward_length": first("shared_expert_intermediate_size"),
        }
    if config.model_type in ("gpt_oss", "mellum"):
        values["sliding_window"] = config.sliding_window
    if for_windows:
        values["rope_freq_base_swa"] = for_windows["rope_theta"]
        values["sliding_window_pattern"] = ["sliding" in kind for kind in config.layer_types]
    growth = values["attn_temperature_scale"] = settings.get("llama_4_scaling_beta")
    if settings.get("rope_type") in ("linear", "yarn"):
        values |= {
            "rope_scaling_type": gguf.RopeScalingType(settings["rope_type"]),
            "rope_scaling_factor": settings["factor"],
            "rope_scaling_orig_ctx_len": settings.get("original_max_position_embeddings"),
            "rope_scaling_yarn_log_mul": (1 if growth else 0.1) * settings.get("mscale_all_dim", 0),
        }
    for name in filter(values.get, values):
        getattr(writer, f"add_{name}")(values[name])


def recurrent(config: Any, name: str, weight: Any) -> Iterator[tuple[str, Any]]:
    """The same for a weight of Gated DeltaNet. Qwen3.5's value heads take the key heads in turn."""
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys = config.linear_key_head_dim

    def tiled(values: Any) -> Any:
        if config.model_type == "qwen3_next":
            return values
        return (
            values.unflatten(0, (key_heads, heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)
        )

    if "in_proj_qkvz" in name:
        values = heads // key_heads * config.linear_value_head_dim
        parts = weight.unflatten(0, (key_heads, -1)).split([keys, keys, values, values], 1)
        *convolved, gates = (part.flatten(0, 1) for part in parts)
        yield name.replace("qkvz", "qkv"), torch.cat(convolved)
        yield name.replace("qkvz", "z"), gates
    elif "in_proj_qkv" in name or "conv1d" in name:
        shared, own = weight.squeeze().tensor_split([2 * key_heads * keys])
        yield name, torch.cat([shared, tiled(own)])
    elif "out_proj" in name:
        yield name, tiled(weight.T).T
    elif "A_log" in name:
        yield name, tiled(-weight.exp())
    else:
        yield name.replace("dt_bias", "dt_proj.bias"), weight if ".norm." in name else tiled(weight)


def rearranged(architecture: str, model: Any) -> Iterator[tuple[str, Any]]:
    """The weights as GGUF has them, but under the names that `transformers` gives."""
    config = model.config
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if is_centred(config.model_type, name):
            yield name, weight + 1
        elif ".linear_attn." in name:
            yield from recurrent(config, name, weight)
        elif "shared_expert_gate" in name:
            yield name, weight[0]
        elif name.endswith("sinks"):
            yield f"{name}.weight", weight
        elif architecture == "gpt-oss" and ".experts." in name:
            stem, is_bias = name.removesuffix("_bias"), name.endswith("_bias")
            end, rows = (".bias", weight) if is_bias else (".weight", weight.mT)
            halves = (
                [("gate", rows[:, ::2]), ("up", rows[:, 1::2])]
                if "gate_up" in name
                else [("", rows)]
            )
            yield from ((stem.replace("gate_up", half) + end, values) for half, values in halves)
        elif architecture in ("llama", "mistral3") and (".q_proj." in name or ".k_proj." in name):
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            yield name, halves.transpose(1, 2).flatten(0, 2)
        elif "query_key_value" in name:
            heads = weight.unflatten(0, (config.num_attention_heads, 3, -1))
            yield name, heads.transpose(0, 1).flatten(0, 2)
        elif "kv_b_proj" in name:
            heads = weight.unflatten(0, (config.num_attention_heads, -1))
            yield name.replace("kv_b", "k_b"), heads[:, : config.qk_nope_head_dim].mT
            yield name.replace("kv_b", "v_b"), heads[:, config.qk_nope_head_dim :]
        elif name.endswith("experts.gate_up_proj"):
            for half, values in zip(["gate", "up"], weight.chunk(2, 1), strict=True):
                yield name.replace("gate_up", half) + ".weight", values
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", weight
        else:
            is_turned = architecture == "gpt2" and ".c_" in name and weight.dim() == 2
            yield (
                name.replace("correction_bias", "correction.bias"),
                weight.T if is_turned else weight,
            )


def quantised(values: Any, kind: Any, seed: int) -> Any:
    """Blocks of this type, whose weights are about as large as `values`."""
    if kind not in SCALES:
        return gguf.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(
        256, size=(values.size // weights, size), dtype=np.uint8
    )

    def scaled(scale: float, offset: float) -> Any:
        for at, value in zip(SCALES[kind], [scale, offset], strict=False):
            blocks[:, at : at + 2] = np.float16([value]).view(np.uint8)
        return blocks.reshape(len(values), -1)

    # The offsets cancel the mean of the codes.
    offset = 0.0
    if len(SCALES[kind]) > 1:
        offset = (
            -gguf.dequantize(scaled(1, 0), kind).mean() / gguf.dequantize(scaled(0, 1), kind).mean()
        )
    scale = values.std() / gguf.dequantize(scaled(1, offset), kind).std()
    return scaled(scale, scale * offset)


def add_vocabulary(writer: Any, tokenizer: Any, splitting: str, size: int = 0) -> None:
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = tokenizer.added_tokens_decoder
    kinds = [
        gguf.TokenType.CONTROL if at in added else gguf.TokenType.NORMAL
        for at in range(len(tokens))
    ]
    padding = range(len(tokens), size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens + [f"[PAD{at}]" for at in padding])
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges(merges(tokenizer))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tiny_tokenizer().chat_template)


def merges(tokenizer: Any) -> list[str]:
    return [
        " ".join(pair)
        for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    ]


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def merge_projections(writer: Any) -> None:
    """As llama.cpp's converter does for a dense Qwen3.5."""
    tensors = writer.tensors[0]
    for first, second, both in [
        ("attn_qkv", "attn_gate", "attn_qkv_gate"),
        ("ssm_beta", "ssm_alpha", "ssm_beta_alpha"),
    ]:
        for name in [name for name in tensors if f".{first}." in name]:
            parts = [tensors.pop(each).tensor for each in (name, name.replace(first, second))]
            writer.add_tensor(name.replace(first, both), np.concatenate(parts))


def as_ollama_writes(writer: Any) -> None:
    def renamed(table: Json, pairs: list[tuple[str, str]]) -> Json:
        return {
            reduce(lambda name, pair: name.replace(*pair), pairs, key): table[key] for key in table
        }

    keys = [
        ("gpt-oss.", "gptoss."),
        ("scaling.yarn_log_multiplier", "scaling.mscale_all_dim"),
        ("attention.temperature_scale", "rope.scaling_beta"),
    ]
    writer.kv_data[0] = renamed(writer.kv_data[0], keys)
    names = [("ssm_dt.bias", "ssm_dt"), ("attn_sinks.weight", "attn_sinks")]
    if writer.arch == "gpt-oss":
        names += [("attn_output", "attn_out"), ("post_attention_norm", "ffn_norm")]
        writer.kv_data[0]["general.architecture"].value = "gptoss"
        del writer.kv_data[0]["gptoss.rope.scaling.type"]
    elif writer.arch == "qwen35":
        writer.add_head_count_kv(
            [0, writer.kv_data[0].pop("qwen35.attention.head_count_kv").value, 0]
        )
    writer.tensors[0] = renamed(writer.tensors[0], names)
    writer.add_tensor("v.patch_embd.weight", np.zeros((2, 2), np.float32))


def write_model(folder: Path, seed: int, architecture: str, model_type: str, fields: Json) -> None:
    model, is_split = family_model(model_type, seed, **fields), folder.name == "gguf-qwen2"
    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "tiny.gguf", architecture, split_max_tensors=20 * is_split)
    describe(writer, model.config)
    add_vocabulary(writer, tiny_tokenizer(), "gpt-2", VOCAB)
    if folder.name.endswith("-iq3"):
        writer.add_sampling_temp(0.75)
        writer.add_sampling_top_k(20)
        writer.add_sampling_min_p(0.125)
        writer.add_sampling_penalty_repeat(1.25)
    keys = gguf.Keys.Tokenizer
    for key, token in [(keys.FIM_PRE_ID, 3), (keys.FIM_MID_ID, 4), (keys.FIM_SUF_ID, 5)]:
        writer.add_uint32(key, token)
    # `gguf` does not know Mellum yet, whose tensors are named as Qwen3's are.
    like = architecture.replace("mellum", "qwen3moe")
    [known] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == like)
    names = gguf.get_tensor_name_map(known, model.config.num_hidden_layers)
    kinds = cycle(TYPES.get(folder.name, [Type.F32]))
    for index, (name, weight) in enumerate(rearranged(architecture, model)):
        kind = next(kinds) if weight.dim() == 2 else Type.F32
        if architecture == "gpt-oss" and weight.dim() == 3:
            kind = Type.MXFP4
        stored = quantised(weight.contiguous().numpy(), kind, index)
        weight.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored, raw_dtype=kind)
    if fields.get("rope_parameters", {}).get("rope_type") == "llama3":
        rotary, theta = model.model.rotary_emb.inv_freq, model.config.rope_parameters["rope_theta"]
        plain = theta ** -(torch.arange(len(rotary)) / len(rotary))
        writer.add_tensor("rope_freqs.weight", (plain / rotary).numpy())
    if folder.name.endswith("-merged"):
        merge_projections(writer)
    if folder.name.endswith("-ollama"):
        as_ollama_writes(writer)
    finish(writer)

    source = folder / "source"
    model.save_pretrained(source)
    edit_config(source, lambda config: config | {"experts_implementation": "eager"})
    scores = scored(source, {"long": random_tokens(100, VOCAB, seed)})
    write_json(folder / "expected.json", {"scored": scores, "greedy": greedy_runs(source)})
    shutil.rmtree(source)


def write_byte_level(folder: Path) -> None:
    """The same merges, under two ways of splitting text."""
    gpt2 = tiny_tokenizer()
    pairs = [tuple(merge.split(" ")) for merge in merges(gpt2)]
    qwen2 = Qwen2Tokenizer(vocab=gpt2.get_vocab(), merges=pairs)
    for name, kind, tokenizer in [("gpt-2", "GPT2", gpt2), ("qwen2", "Qwen2", qwen2)]:
        writer = gguf.GGUFWriter(folder / f"{name}.gguf", "llama")
        add_vocabulary(writer, tokenizer, name)
        finish(writer)
        (folder / name).mkdir()
        tokenizer.backend_tokenizer.model.save(str(folder / name))
        write_json(folder / name / "tokenizer_config.json", {"tokenizer_class": f"{kind}Tokenizer"})
        texts = [*TEXTS, "a<|endoftext|>b"]
        write_json(folder / f"{name}.json", [[text, tokenizer.encode(text)] for text in texts])


def write_sentencepiece(folder: Path) -> None:
    """With Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SAMPLE.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    (folder / "sentencepiece").mkdir()
    (folder / "sentencepiece/tokenizer.model").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(pieces))
    writer = gguf.GGUFWriter(folder / "sentencepiece.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([pieces.id_to_piece(at) for at in ids])
    writer.add_token_scores([pieces.get_score(at) for at in ids])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if at < 3 else gguf.TokenType.NORMAL for at in ids]
    )
    writer.add_bos_token_id(pieces.bos_id())
    finish(writer)
    write_json(
        folder / "sentencepiece.json", [[text, pieces.encode(text, add_bos=True)] for text in TEXTS]
    )


def write(folder: Path) -> None:
    for seed, (name, case) in enumerate(CASES.items()):
        write_model(folder / f"gguf-{name}", seed, *case)
    (folder / "tokenizers").mkdir()
    write_byte_level(folder / "tokenizers")
    write_sentencepiece(folder / "tokenizers")
