"""Writes checkpoints with random weights and a tokenizer, with no download."""

import argparse
import inspect
import json
import shutil
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

from .report import Report
from .shapes import Shape, torch_device

# Real code that every Python has. The tokenizer is trained on it, and keystrokes are typed into it.
CODE = inspect.getsource(argparse)
SPECIAL = ["<|endoftext|>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"]


def checkpoint(report: Report, shape: Shape) -> Path:
    """The folder of a model of this shape. It is written unless an earlier run left it."""
    folder = report.models / shape.name
    config = json.dumps(shape.config(), indent=1)
    if (folder / "config.json").is_file() and (folder / "config.json").read_text() == config:
        return folder
    # The folder gets its name last, so a run that is cut off leaves no half-written model there.
    unfinished = report.models / f"{shape.name}-unfinished"
    for old in [folder, unfinished]:
        shutil.rmtree(old, ignore_errors=True)
    unfinished.mkdir(parents=True)
    (unfinished / "config.json").write_text(config)
    write_tokenizer(unfinished, shape.vocabulary)
    write_weights(unfinished, shape, torch_device(report))
    return unfinished.rename(folder)


def write_tokenizer(folder: Path, size: int) -> None:
    """Byte-level BPE, with filler tokens up to the model's size so that every id has a text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=min(size, 4096),
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CODE], trainer)
    whole = json.loads(tokenizer.to_str())
    vocabulary = whole["model"]["vocab"]
    vocabulary.update({f"Ġfiller{index}": index for index in range(len(vocabulary), size)})
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": SPECIAL[0]}))


def write_weights(folder: Path, shape: Shape, device: str) -> None:
    """One file for each layer, so that no more than a layer is in memory."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator(device).manual_seed(1)
    dtype = getattr(torch, shape.config()["dtype"])

    def draw(name: str, size: torch.Size) -> torch.Tensor:
        """Biases and norms count too, and neither attention nor the logits are flat."""
        values = torch.randn(size, generator=generator, device=device)
        if len(size) == 1:
            values = 0.2 * values + (1 if name.endswith("weight") else 0)
        else:
            values *= (2.5 if size[0] == shape.vocabulary else 1.2) * size[1] ** -0.5
        return values.to(dtype).cpu()

    files = {}
    layers = groupby(model.named_parameters(), lambda named: named[0].split(".")[:3])
    for index, (_, parameters) in enumerate(layers):
        weights = {name: draw(name, parameter.shape) for name, parameter in parameters}
        save_file(weights, folder / f"model-{index}.safetensors", {"format": "pt"})
        files.update(dict.fromkeys(weights, f"model-{index}.safetensors"))
    listing = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
