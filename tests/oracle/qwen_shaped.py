"""A checkpoint of random weights, with the config and files of Qwen/Qwen2.5-Coder-0.5B.

The tokenizer has Qwen's size, and its special tokens at their ids. Its other tokens are SmolLM2's
and then fillers, so that text takes about as many tokens as it really would.
"""

import json
from pathlib import Path

import torch
from common import Json, write_json
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from tokenizers import AddedToken
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer

END = 151643
CONFIG: Json = {
    "architectures": ["Qwen2ForCausalLM"],
    "attention_dropout": 0.0,
    "bos_token_id": END,
    "eos_token_id": END,
    "hidden_act": "silu",
    "hidden_size": 896,
    "initializer_range": 0.02,
    "intermediate_size": 4864,
    "max_position_embeddings": 32768,
    "max_window_layers": 24,
    "model_type": "qwen2",
    "num_attention_heads": 14,
    "num_hidden_layers": 24,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-06,
    "rope_theta": 1000000.0,
    "sliding_window": 32768,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "use_cache": True,
    "use_sliding_window": False,
    "vocab_size": 151936,
}
SPECIAL = """<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|>
<|box_start|> <|box_end|> <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|>
<|image_pad|> <|video_pad|>"""
# Added, but not marked as special.
PLAIN = """<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|>
<|repo_name|> <|file_sep|>"""


def write_tokenizer(folder: Path) -> None:
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    source = json.loads(Path(path).read_text())
    added = {token["content"] for token in source["added_tokens"]}
    tokens = [token for token in source["model"]["vocab"] if token not in added]
    tokens += sorted(set(ByteLevel.alphabet()) - set(tokens))
    tokens += [f"Ġfiller{index}" for index in range(len(tokens), END)]
    merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in source["model"]["merges"]]
    # Some servers split text as the class does, and others as tokenizer.json says. They must agree.
    vocabulary = {token: index for index, token in enumerate(tokens)}
    bpe = Qwen2Tokenizer(vocabulary, merges).backend_tokenizer
    bpe.add_special_tokens(SPECIAL.split())
    bpe.add_tokens([AddedToken(text, normalized=False) for text in PLAIN.split()])
    assert bpe.token_to_id("<|fim_prefix|>") == 151659
    bpe.save(str(folder / "tokenizer.json"))
    bpe.model.save(str(folder))
    config = {
        "add_bos_token": False,
        "added_tokens_decoder": {
            index: {"content": token.content, "special": token.special}
            for index, token in sorted(bpe.get_added_tokens_decoder().items())
        },
        "bos_token": None,
        "eos_token": "<|endoftext|>",
        "model_max_length": 32768,
        "pad_token": "<|endoftext|>",
        "tokenizer_class": "Qwen2Tokenizer",
    }
    write_json(folder / "tokenizer_config.json", config)


def write_weights(folder: Path, parameters: int) -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator().manual_seed(0)
    # Each weight is cut from a pool, which is many times quicker than drawing half a billion.
    pool = (0.03 * torch.randn(4_000_037, generator=generator)).bfloat16()
    weights = {}
    for name, weight in model.named_parameters():
        start = int(torch.randint(len(pool), (), generator=generator))
        repeats = (start + weight.numel()) // len(pool) + 1
        values = pool.repeat(repeats)[start : start + weight.numel()].view(weight.shape)
        weights[name] = values + (1 if "norm" in name else 0)
    assert sum(weight.numel() for weight in weights.values()) == parameters
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def write(folder: Path, config: Json = CONFIG, parameters: int = 494_032_768) -> None:
    write_json(folder / "config.json", config)
    generation = {"bos_token_id": END, "eos_token_id": END, "max_new_tokens": 2048}
    write_json(folder / "generation_config.json", generation | {"do_sample": False})
    write_tokenizer(folder)
    write_weights(folder, parameters)
